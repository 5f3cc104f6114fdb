"""Turns compiler output into short feedback, at the lines of the candidate's own file."""

import collections
import difflib
import re
from dataclasses import dataclass, field

from ...problems.bundles import files_in, first_lines, is_bundle
from ..verdict import Diagnostic
from .request import BuildRequest

_STEPS_A_SEARCH = 30_000
_SHOWN = 5
_PLACE = r"(?P<file>[^\s:(][^:(]*?)(?::(?P<line>\d+)(?::\d+)?|\((?P<paren>\d+)\))"
_ERROR = re.compile(rf"{_PLACE}: (?:fatal |catastrophic )?error(?: #[\w-]+)?: (?P<message>.*)")
_UNPLACED = re.compile(
    r"(nvcc|ptxas)( .*; | +)(fatal|error) *:.*|(\S+: )?(fatal )?error: .*|ValueError: .*|/bin/sh: .*"
    r"|.*(multiple definition of|cannot find -l|undefined reference to).*"
)
_CONTEXT = re.compile(rf"(?:In file included from| +from) {_PLACE}[,:]")
_REQUIRED = re.compile(rf"{_PLACE}: +required from here")
_NOTE = re.compile(rf"{_PLACE}: note: in expansion of macro.*")
_INSTANTIATED = re.compile(r".*\bat line (?P<line>\d+)(?: of (?P<file>.+?))? *$")
_DETAIL = re.compile(r" {10,}(argument types are|function \"|operand types are).*|`\w+` is declared with.*")
_HINTS = {
    r"getCurrentCUDAStream|getDefaultCUDAStream|getCurrentCUDABlasHandle|getCurrentDeviceProperties": (
        "at::cuda's streams and handles need `#include <ATen/cuda/CUDAContext.h>`."
    ),
    r"CUDAGuard": "CUDAGuard needs `#include <c10/cuda/CUDAGuard.h>`.",
    r"Unsupported gpu architecture|not defined for option 'gpu-|Unknown CUDA arch": (
        "That flag is for a GPU that this toolkit does not know. Remove it: the right one is added for you."
    ),
    r"not supported on \.target|requires \.target": (
        "The instruction needs another GPU, or this one's own features: add a flag such as `-arch=sm_90a`."
    ),
    r"(multiple |re)definition of .*(PyInit|pybind11_)": (
        "The module is defined twice. Keep `functions=[...]` or PYBIND11_MODULE."
    ),
    r"(cutlass|cute)/\S+: No such file": "The judging machine's owner adds CUTLASS with kernelloop's extra `cutlass`.",
    r"No such file or directory|cannot find -l": (
        "That file is not on the judging machine. Check its name, or do without the library."
    ),
    r"DeprecatedTypeProperties": "Pass `x.scalar_type()` to the dispatch macro, not `x.type()`.",
    r"(conversion|operator|constructor).*(__half|__nv_bfloat16)": (
        "torch turns off half operators and conversions. Use intrinsics such as `__half2float` and `__hadd`."
    ),
}


@dataclass
class CompilerError:
    message: str
    places: list[tuple[str, int]]
    """Where it is, then the macros, templates and includes that led there."""
    details: list[str] = field(default_factory=list)


def parse_errors(log: str) -> list[CompilerError]:
    errors: list[CompilerError] = []
    leading: list[tuple[str, int]] = []
    current: CompilerError | None = None
    for text in log.splitlines():
        text = text[:2000]
        if found := _ERROR.fullmatch(text):
            current = CompilerError(found["message"], [_place(found), *reversed(leading)])
            errors.append(current)
            leading = []
        elif found := _REQUIRED.fullmatch(text) or _CONTEXT.fullmatch(text):
            leading.append(_place(found))
        elif _UNPLACED.fullmatch(text) and not text.startswith((" ", "collect2")):
            current = CompilerError(text.removeprefix("error: "), [])
            errors.append(current)
        elif re.match(r"\S.*: warning", text):
            current, leading = None, []
        elif current and (found := _NOTE.fullmatch(text)):
            current.places.append(_place(found))
        elif current and current.places and (found := _INSTANTIATED.fullmatch(text)):
            current.places.append((found["file"] or current.places[0][0], int(found["line"])))
        elif current and _DETAIL.fullmatch(text):
            current.details.append(text.strip())
    return errors


def explain(log: str, request: BuildRequest, candidate_source: str) -> tuple[str, list[Diagnostic]]:
    """The feedback for a failed build, and its errors."""
    errors = parse_errors(log)
    if not errors:
        tail = "\n".join(line[:300] for line in log.strip().splitlines()[-12:])
        return f"The extension {request.name} did not build:\n{tail}", []
    lines = _LineFinder(request, candidate_source)
    described: dict[Diagnostic, str] = {}
    for error in errors[:50]:
        diagnostic, text = _describe(error, lines)
        described.setdefault(diagnostic, text)
    parts = [f"The extension {request.name} did not compile.", *list(described.values())[:_SHOWN]]
    if len(described) > _SHOWN:
        parts.append("There are more errors, which may follow from these.")
    shown = "\n".join(error.message for error in errors[:_SHOWN])
    parts += [hint for pattern, hint in _HINTS.items() if re.search(pattern, shown)]
    return "\n".join(parts), list(described)[:20]


def _describe(error: CompilerError, lines: "_LineFinder") -> tuple[Diagnostic, str]:
    message = "; ".join([error.message, *error.details[:3]])[:400]
    own = [(file, line) for file, line in error.places if lines.text(file, line) is not None]
    for file, line in own:
        if number := lines.find(file, line):
            quoted = lines.candidate[number - 1].strip()[:200]
            return Diagnostic(line=number, message=message), f"line {number}: {message}\n    {quoted}"
    if not own:
        return Diagnostic(line=None, message=message), message
    file, line = own[0]
    text = (lines.text(file, line) or "").strip()[:200]
    if bound := re.match(r'm\.def\("(\w+)"', text):
        message += f". Each name in `functions` must be declared once in `cpp_sources`: check `{bound[1]}`."
        number = lines.mention(rf"""functions.*["']{bound[1]}["']""") or lines.mention(rf"""["']{bound[1]}["']""")
        return Diagnostic(line=number, message=message), f"line {number}: {message}" if number else message
    return Diagnostic(line=None, message=message), f"{file}, line {line}: {message}\n    {text}"


class _LineFinder:
    """Aligns a built file with the candidate by text, so it does not matter how Python put the string together."""

    def __init__(self, request: BuildRequest, candidate_source: str) -> None:
        self.candidate = candidate_source.split("\n")
        self._skeletons = [_skeleton(line) for line in self.candidate]
        self._files = {name: text.split("\n") for name, text in request.files.items()}
        self._anchors: dict[str, dict[int, int]] = {}
        own, starts = (
            (files_in(candidate_source), first_lines(candidate_source)) if is_bundle(candidate_source) else ({}, {})
        )
        self._starts = {text: starts[name] for name, text in own.items()}
        """Of a candidate's files, by their text."""

    def text(self, file: str, line: int) -> str | None:
        lines = self._files.get(file.removeprefix("./"))
        return lines[min(max(line, 1), len(lines)) - 1] if lines else None

    def mention(self, pattern: str) -> int | None:
        return next((number for number, text in enumerate(self.candidate, 1) if re.search(pattern, text)), None)

    def find(self, file: str, line: int) -> int | None:
        file = file.removeprefix("./")
        if start := self._starts.get("\n".join(self._files[file])):
            return min(start + max(line, 1), len(self.candidate))
        built = [_skeleton(text) for text in self._files[file]]
        index = min(max(line, 1), len(built)) - 1
        while index and not built[index]:
            index -= 1
        if file not in self._anchors:
            self._anchors[file] = _align(built, self._skeletons)
        anchors = self._anchors[file]
        if index in anchors:
            return anchors[index] + 1
        # The line has a placeholder, an escape or Python around it. Prefer a likeness near where its neighbours are.
        neighbour = min(anchors, key=lambda other: abs(other - index), default=None)
        expected = 0 if neighbour is None else anchors[neighbour] + index - neighbour
        near = sorted(range(len(self._skeletons)), key=lambda other: abs(other - expected))[:2000]
        needed = 0.9 if built[index].startswith('m.def("') else 0.6
        scores = {other: _likeness(built[index], self._skeletons[other]) for other in near}
        if neighbour is not None and abs(neighbour - index) <= 2 and expected in scores and needed < 0.9:
            scores[expected] += 0.25
        best = max(scores, key=lambda other: scores[other])
        return best + 1 if scores[best] >= needed else None


def _place(found: re.Match[str]) -> tuple[str, int]:
    return found["file"], int((found["line"] or found["paren"])[:9])


def _skeleton(line: str) -> str:
    """A line without what differs between a string literal and its value: escapes, doubled braces, indentation."""
    line = re.sub(r"""^\s*[rf]{0,2}(["'])(.*)\1[\s,+]*$""", r"\2", line[:2000])
    return re.sub(r"([{}%])\1+", r"\1", re.sub(r"\\+[nt]|[\s\\]", "", line))


def _align(built: list[str], candidate: list[str]) -> dict[int, int]:
    """Matches runs of equal lines, longest first and in any order, since pieces may be joined in any order."""
    # A search takes a step for each pair of equal lines, so lines that repeat too often anchor nothing.
    counts, lines = collections.Counter(candidate), max(len(built), 1)
    most_repeats = max(_STEPS_A_SEARCH // lines, 2)
    matcher = difflib.SequenceMatcher(lambda line: counts[line] > most_repeats, built, candidate, autojunk=False)
    anchors: dict[int, int] = {}
    gaps = [(0, len(built))]
    for _ in range(min(200, 20 * _STEPS_A_SEARCH // lines + 1)):
        if not gaps:
            break
        low, high = gaps.pop(0)
        start, other, size = matcher.find_longest_match(low, high, 0, len(candidate))
        if not size:
            continue
        # A lone brace matches anywhere, and says nothing of where we are.
        if sum(map(len, built[start : start + size])) > 8:
            anchors |= {start + offset: other + offset for offset in range(size)}
        gaps += [(low, start), (start + size, high)]
    return anchors


def _likeness(built: str, spelled: str) -> float:
    if len(built) > 8 and built in spelled:
        return 0.95
    matcher = difflib.SequenceMatcher(None, built[:300], spelled[:300], autojunk=False)
    return matcher.ratio() if matcher.real_quick_ratio() > 0.3 and matcher.quick_ratio() > 0.3 else 0.0
