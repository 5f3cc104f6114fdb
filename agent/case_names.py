"""Names the cases of a captured problem by their sizes. The problem itself only numbers them, as in `call=call37`."""

import json
import re
from contextlib import suppress
from functools import cached_property

from kernelloop.errors import KernelloopError

from ..problems.blobs import Blob, content_of
from ..problems.formats.captured.format import recording_of
from ..problems.spec import Problem
from ..sandbox.verdict import Verdict

_NUMBERED = re.compile(r"\bcall=(?:call)?(\d{1,6})\b(, (?=size\d))?")
_MOST_TENSORS, _LONGEST_HEADER = 4, 2**20
_DTYPES = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint"}


class CaseNames:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    @cached_property
    def _names(self) -> dict[str, str]:
        """The name of each case by its sizes.

        Read only when a text has such a case, since the files may be on a server.
        """
        stems = (re.fullmatch(r"call(\d+)(?:_args)?\.safetensors", name) for name in self._problem.files)
        numbers = [found[1] for found in stems if found] if self._problem.format == "captured" else []
        tensors = {number: _saved_tensors(self._problem, number) for number in numbers} | _resized_calls(self._problem)
        sizes = {number: _listed(each) for number, each in tensors.items() if each}
        texts = list(sizes.values())
        # Calls of the same sizes differ in something else, such as their layer.
        return {key: f"{text} (call {key})" if texts.count(text) > 1 else text for key, text in sizes.items()}

    def in_text(self, text: str) -> str:
        def name(found: re.Match[str]) -> str:
            sizes = self._names.get(found[1])
            return found[0] if sizes is None else f"{sizes} resized to " if found[2] else sizes

        return _NUMBERED.sub(name, text)

    def in_verdict(self, verdict: Verdict) -> Verdict:
        """A copy of the verdict with these names, for display. Its coverage keeps the problem's own names."""
        named = {
            "feedback": self.in_text(verdict.feedback),
            "warnings": [x.model_copy(update={"message": self.in_text(x.message)}) for x in verdict.warnings],
            "cases": [x.model_copy(update={"name": self.in_text(x.name)}) for x in verdict.cases],
        }
        return verdict.model_copy(update=named)


def _saved_tensors(problem: Problem, number: str) -> list[str]:
    files = (f"call{number}{part}.safetensors" for part in ("", "_args", "_kwargs"))
    return [tensor for file in files for tensor in _tensors_in(problem, file)]


def _resized_calls(problem: Problem) -> dict[str, list[str]]:
    """The tensors of the calls at the ends of a recorded range, which are made by resizing saved calls."""
    with suppress(KeyError, TypeError, AttributeError):
        calls = (recording_of(problem) or {})["calls"].items()
        return {name.removeprefix("call"): [*map(str, x["tensors"])] for name, x in calls if "tensors" in x}
    return {}


def _listed(tensors: list[str]) -> str:
    more = f" and {len(tensors) - _MOST_TENSORS} more" if tensors[_MOST_TENSORS:] else ""
    return ", ".join(tensors[:_MOST_TENSORS]) + more


def _tensors_in(problem: Problem, file: str) -> list[str]:
    """Describes the tensors of a safetensors file from its JSON header alone. Our files name tensors by their order."""
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError, OSError, KernelloopError):
        start = b""
        for chunk in Blob.of(content_of(problem.files, file)).chunks():
            start += chunk
            if len(start) >= min(8 + int.from_bytes(start[:8], "little"), _LONGEST_HEADER):
                break
        header = json.loads(start[8 : 8 + int.from_bytes(start[:8], "little")])
        tensors = [header[key] for key in sorted(filter(str.isdecimal, header), key=int)]
        return [f"{_dtype(each['dtype'])}{[*map(int, each['shape'])]}" for each in tensors if 0 not in each["shape"]]
    return []


def _dtype(code: str) -> str:
    return re.sub(r"^(BF|[FIU])(?=\d)", lambda found: _DTYPES[found[1]], code[:20]).lower()
