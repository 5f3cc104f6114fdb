"""Decides whether a source means the same with our lean headers as with torch's, and what to add so that it does."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from ..source.headers import includes
from ..source.tokens import Token, flatten, included_path, tokenize, words_of
from ..toolchain.compilers import NATIVE
from .vocabulary import Vocabulary

_WITH_PYTHON = {"torch/extension.h", "torch/torch.h"}
_WITH_TYPES = {"torch/types.h", *_WITH_PYTHON}
_REAL_AND_LIGHT = {"torch/types.h", "torch/cuda.h", "torch/version.h"}
_BOUND = re.compile(r'\.def\(\s*"\w*",\s*(?:torch::wrap_pybind_function\(|&)?(\w+)\s*[,)]')
_BY_NAME = {"ATen/TensorIndexing.h": {"indexing", "index_put_", "TensorIndex"}, "ATen/ExpandUtils.h": {"infer_size"}}
_BY_NAME_WITH_PYTHON = {
    "ATen/Parallel.h": {"parallel_for", "parallel_reduce", "get_num_threads", "get_thread_num", "set_num_threads"},
    "iostream": {"cout", "cerr"},
    "chrono": {"chrono"},
    "thread": {"thread"},
}


class NeedsFullHeaders(Exception):
    """The message says what the lean headers lack, or might."""


class LeanSource:
    def __init__(self, text: str, headers: Mapping[str, str], torch: Path, stock: Vocabulary) -> None:
        """`headers` are the other files that it might include."""
        self._text = text
        self._tokens = tokenize(text)
        self._everything = [*self._tokens, *(token for header in headers.values() for token in tokenize(header))]
        self._torch, self._stock = torch, stock
        self._included = {path for token in self._everything if (path := included_path(token))}
        self._defined = {token.parts[0].text for token in self._everything if token.text == "#define" and token.parts}
        self.words = words_of(self._everything)
        self._called = _free_calls(self._everything)

    def _check_includes(self) -> None:
        for path in sorted(self._included - _REAL_AND_LIGHT):
            ours = (NATIVE / "lean" / path).is_file() if re.fullmatch(r"\w+/\w+\.h", path) else False
            if path.startswith(("torch/", "pybind11/", "Python.h")) and not ours:
                raise NeedsFullHeaders(f"it includes {path}")
        leading = []
        for token in self._tokens:
            if token.text not in ("#include", "#pragma", "#define") or (
                token.text == "#pragma" and words_of([token]) != {"once"}
            ):
                break
            leading.append(included_path(token))
        if not _WITH_TYPES.intersection(leading):
            raise NeedsFullHeaders("it does not start by including torch/extension.h")
        # A macro rewrites the headers that follow it, and we read fewer of those, or read them earlier.
        places = [index for index, token in enumerate(self._tokens) if included_path(token) in _WITH_TYPES]
        for index, token in enumerate(self._tokens[: places[-1]]):
            macro = token.parts[0].text if token.text in ("#define", "#undef") and token.parts else None
            # torch's first header reads CUDA's, and after that their switches do nothing.
            if macro and self._alters_headers(macro) and not (macro.startswith("__CUDA_NO_") and index > places[0]):
                raise NeedsFullHeaders(f"the macro {macro} is set before torch's headers, which use it")

    def _alters_headers(self, macro: str) -> bool:
        configures = re.match(r"_|(TORCH|AT|C10|CUDA|PYBIND11|CPU)_|NDEBUG$", macro)
        return macro in self._stock.words or bool(configures)

    def prelude(self, words: set[str]) -> str:
        """Includes for the operators and the rarer parts of ATen that the code names. Raises `NeedsFullHeaders`."""
        self._check_includes()
        if taken := set(_BOUND.findall(self._text)) & self._stock.globals:
            raise NeedsFullHeaders(f"a system header also declares {min(taken)}")
        if extras := self._called & words & _functions_h_extras(self._torch):
            raise NeedsFullHeaders(f"ATen/Functions.h has overloads of {min(extras)}")
        operators = _operators(self._torch)
        stems = {re.sub(r"(_symint)?(_outf?)?$", "", word) for word in self._called & words}
        own = sorted({name for stem in stems for name in (stem, stem.removesuffix("_")) if name in operators})
        tables = _BY_NAME | (_BY_NAME_WITH_PYTHON if self._included & _WITH_PYTHON else {})
        extra = [header for header, names in tables.items() if words & names]
        if re.search(r"\.\s*index\s*\(", self._text):
            extra.append("ATen/TensorIndexing.h")
        if any(_takes_lists(self._torch, name) for name in own):
            extra.append("ATen/core/IListRef.h")
        return includes(["torch/types.h", *extra, *(f"ATen/ops/{name}.h" for name in own)])

    def macro_checks(self, words: set[str]) -> tuple[str, str]:
        """Text for the start and the end of a unit. It stops the build if a macro of stock's is named and missing."""
        macros = (words & self._stock.macros) | (words & self._called & self._stock.call_macros)
        conditions = [token for token in self._everything if token.text.startswith(("#if", "#elif"))]
        tested = words_of(conditions) & (self._stock.macros | self._stock.call_macros)
        defaulted = tested & self._defined & words
        return _require(defaulted), _require((macros | tested) - self._defined)


def _require(macros: set[str]) -> str:
    # The first is defined in one of nvcc's two passes only. The rest are the compiler's own.
    named = sorted(macro for macro in macros if not macro.startswith("__"))
    return "".join(f"\n#ifndef {macro}\n#error kernelloop lacks {macro}\n#endif\n" for macro in named)


def _free_calls(tokens: Sequence[Token]) -> set[str]:
    """Names that are called, or qualified, other than as members."""
    flat = list(flatten(tokens))
    return {
        name.text
        for before, name, after in zip(flat, flat[1:], flat[2:], strict=False)
        if (after.text == "(" and before.text not in (".", "->")) or (before.text == "::" and after.text != "::")
    }


@cache
def _operators(torch: Path) -> frozenset[str]:
    text = (torch / "include/ATen/Functions.h").read_text()
    return frozenset(re.findall(r"^#include <ATen/ops/(\w+)\.h>", text, re.MULTILINE))


@cache
def _functions_h_extras(torch: Path) -> frozenset[str]:
    """Overloads that no operator's own header has. Without them, `at::var(x, 1)` would take 1 for `unbiased`."""
    text = (torch / "include/ATen/Functions.h").read_text()
    return frozenset(re.findall(r"^inline [^(\n]* (\w+)\(const Tensor& self", text, re.MULTILINE))


@cache
def _takes_lists(torch: Path, operator: str) -> bool:
    return bool(re.search(r"I\w*ListRef|c10::List", (torch / f"include/ATen/ops/{operator}.h").read_text()))
