"""Divides a .cu file into a unit for g++ and a unit for nvcc. Both keep the file's own line numbers."""

import itertools
import re
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from . import headers
from .declarations import UNNAMED, Declaration, DeclarationKind, Macros, check_conditionals, parse
from .effort import Unsplittable, in_proportion_to, spend
from .launches import Edit, launch_edits
from .outline import Outline
from .tokens import Token, closing, flatten, included_path, tokenize, words_of

_NEVER_SPLIT = re.compile(r"__managed__|__CUDACC\w*|__NVCC\w*|__CUDA_ARCH_LIST__|__COUNTER__|__INCLUDE_LEVEL__")
_MOST_CHARACTERS, _MOST_DECLARATIONS = 500_000, 1500
_DEVICE_WORDS = {"__device__", "__shared__", "__constant__", "__global__"}
_DEVICE_NAMESPACES = {"nvcuda", "wmma", "cooperative_groups", "cub", "cute", "cutlass", "thrust"}
_DEVICE_KINDS = (DeclarationKind.KERNEL, DeclarationKind.DEVICE_FUNCTION, DeclarationKind.DEVICE_VARIABLE)


@dataclass(frozen=True)
class Unit:
    text: str
    words: set[str]
    """Those of its code, and of the macros that its code uses."""
    dropped_headers: list[str]
    dropped_names: set[str]
    """Declared in the file, and not in this unit."""


class Split:
    """The device unit depends on the host one: only compiled host code shows which kernel templates it needs."""

    def __init__(self, source: str) -> None:
        if len(source) > _MOST_CHARACTERS:
            raise Unsplittable("it is too long")
        self._source = source
        self._declarers: dict[bool, dict[str, list[int]]] = {}
        with in_proportion_to(source):
            self._read(tokenize(source))
            self._in_host = self._reach_host(self._reach_device(set()))
            self.host = self._unit(self._in_host, self._host_edits, headers.host_needs)

    def _read(self, tokens: Sequence[Token]) -> None:
        headers.check_switches(tokens)
        check_conditionals(tokens)
        self._macros = Macros(tokens)
        self._all = list(itertools.islice(parse(tokens, self._macros), _MOST_DECLARATIONS + 1))
        if len(self._all) > _MOST_DECLARATIONS:
            raise Unsplittable("it has too many declarations")
        self._words = [self._macros.expand(words_of(found.tokens)) for found in self._all]
        self._refuse_the_unknown(tokens)
        self._kernels = self._names(DeclarationKind.KERNEL)
        self._functions = {found.names[0].text for found in self._all if _is_plain_function(found)} - self._kernels

    def in_function_body(self, line: int) -> bool:
        """Whether a line is in a function's body. We copy bodies whole, so an error there cannot be ours."""
        bodies = (found.tokens[found.body :] for found in self._all if found.is_function and found.body is not None)
        ends = [found.start() for found in re.finditer("\n", self._source)]
        return any(bisect(ends, body[0].start) < line <= bisect(ends, body[-1].start) + 1 for body in bodies)

    @property
    def has_kernel_templates(self) -> bool:
        return any(found.kind is DeclarationKind.KERNEL and found.is_template for found in self._all)

    def device(self, host_symbols: Iterable[str] = ()) -> Unit:
        """`host_symbols` are the demangled names in the host unit's object file."""
        with in_proportion_to(self._source):
            instances = sorted({instance for symbol in host_symbols if (instance := self._instance(symbol))})
            return self._device(
                "".join(f"\nvoid* kernelloop_instance_{n} = (void*){x};" for n, x in enumerate(instances))
            )

    def guessed_device(self) -> Unit | None:
        """With the instances that the host code seems to use. It may lack some, or fail to compile."""
        with suppress(Unsplittable), in_proportion_to(self._source):
            return self._device(Outline(self._source, self._all, self._macros).text())
        return None

    def _device(self, tail: str) -> Unit:
        for index in sorted(self._in_host):
            if self._all[index].kind is DeclarationKind.DEVICE_VARIABLE:
                tail += "".join(self._address_function(self._all[index], name) for name in self._all[index].names)
        extra = words_of(tokenize(tail))
        chosen = self._reach_device(extra) | self._orphans_for_device()
        words = extra.union(*(self._used_words(index, on_device=True) for index in chosen))
        unit = self._unit(chosen, self._device_edits, cache(lambda path: headers.device_needs(path, words)))
        return Unit(f"{unit.text}\n{tail}\n", words, unit.dropped_headers, unit.dropped_names)

    def kernel_symbols(self, symbols: Iterable[str]) -> set[str]:
        return {symbol for symbol in symbols if self._kernel_in(symbol)}

    def _refuse_the_unknown(self, tokens: Sequence[Token]) -> None:
        for token in flatten(tokens):
            if token.kind == "word" and _NEVER_SPLIT.fullmatch(token.text):
                raise Unsplittable(f"it uses {token.text}")
        for found, words in zip(self._all, self._words, strict=True):
            if found.kind is DeclarationKind.DIRECTIVE:
                if found.tokens[0].text == "#include" and (found.scope or not included_path(found.tokens[0])):
                    raise Unsplittable("it has an #include inside a namespace, or by way of a macro")
            elif any(token.text == "#include" for token in found.tokens):
                raise Unsplittable("it has an #include inside a declaration")
            elif found.kind is DeclarationKind.HOST and words & _DEVICE_WORDS:
                raise Unsplittable(f"host code has {min(words & _DEVICE_WORDS)} in it, as a device lambda does")
            elif found.kind is DeclarationKind.SHARED and words & {"__global__", "<<<"} and "__device__" in words:
                raise Unsplittable("a class or a __host__ __device__ function declares or launches a kernel")
        if both := self._names(DeclarationKind.KERNEL) & self._names(DeclarationKind.HOST):
            raise Unsplittable(f"{min(both)} names both a kernel and host code")

    def _names(self, kind: DeclarationKind) -> set[str]:
        return {found.names[0].text for found in self._all if found.kind is kind and found.names}

    # Each unit holds its roots, and whatever they name. Names are not resolved, so this errs towards too much.

    def _reach_device(self, extra_words: set[str]) -> set[int]:
        roots = {
            index
            for index, found in enumerate(self._all)
            if found.kind in _DEVICE_KINDS
            or (found.kind is DeclarationKind.SHARED and "__device__" in self._words[index])
            or (_is_using_directive(found) and not headers.uses_torch(self._words[index]))
        }
        return self._reach(roots, extra_words, on_device=True)

    def _reach_host(self, in_device: set[int]) -> set[int]:
        roots = {
            index
            for index, found in enumerate(self._all)
            if found.kind is DeclarationKind.HOST
            or (
                found.kind is DeclarationKind.SHARED
                and (index not in in_device or _is_using_directive(found) or "operator" in found.declares())
                and not self._needs_nvcc(index)
            )
        }
        return self._reach(roots, set(), on_device=False)

    def _orphans_for_device(self) -> set[int]:
        """The shared declarations that g++ does not get, and what they need.

        nvcc gets them, so that all code is checked.
        """
        orphans = {
            i for i, found in enumerate(self._all) if found.kind is DeclarationKind.SHARED and i not in self._in_host
        }
        return self._reach(orphans, set(), on_device=True)

    def _needs_nvcc(self, index: int) -> bool:
        reached = self._reach({index}, set(), on_device=False)
        return any(self._words[other] & _DEVICE_NAMESPACES or "cuda" in self._words[other] for other in reached) and (
            not headers.uses_torch(self._words[index])
        )

    def _reach(self, roots: set[int], extra_words: set[str], on_device: bool) -> set[int]:
        by_name, followed = self._declarers_of(on_device), set(extra_words)
        reached: set[int] = set()
        pending = [*roots, *(index for word in extra_words for index in by_name.get(word, ()))]
        while pending:
            spend(1)
            if (index := pending.pop()) not in reached:
                reached.add(index)
                spend(len(words := self._used_words(index, on_device)))
                pending += [other for word in words - followed for other in by_name.get(word, ())]
                followed |= words
        return reached

    def _declarers_of(self, on_device: bool) -> dict[str, list[int]]:
        if on_device not in self._declarers:
            by_name = self._declarers[on_device] = {}
            for index, found in enumerate(self._all):
                for name in found.declares() if self._may_enter(index, on_device) else ():
                    by_name.setdefault(name, []).append(index)
        return self._declarers[on_device]

    def _may_enter(self, index: int, on_device: bool) -> bool:
        found = self._all[index]
        if not on_device:
            return found.kind is not DeclarationKind.DEVICE_FUNCTION
        if found.kind is not DeclarationKind.HOST:
            return True
        # As a prototype, so that device code which calls it gets nvcc's own refusal, and no other overload.
        head = self._macros.expand(words_of(found.head))
        return found.is_function and len(found.names) == 1 and not head & {"at", "c10", "torch", "std", "Tensor"}

    def _used_words(self, index: int, on_device: bool) -> set[str]:
        found = self._all[index]
        if found.kind is (DeclarationKind.HOST if on_device else DeclarationKind.KERNEL):
            return self._macros.expand(words_of(found.head))
        if not on_device and found.kind is DeclarationKind.SHARED and not found.is_function:
            bodies = {token for body in self._device_member_bodies(found) for token in body}
            return self._macros.expand(words_of(token for token in found.tokens if token not in bodies))
        return self._words[index]

    def _unit(
        self, chosen: set[int], edits_of: Callable[[Declaration], Iterable[Edit]], needs: Callable[[str], bool]
    ) -> Unit:
        edits, dropped_headers, dropped_names = [], [], set()
        for index, found in enumerate(self._all):
            first = found.tokens[0]
            if (path := included_path(first)) and not needs(path):
                dropped_headers.append(path)
                edits.append(self._replace(first, first, ""))
            elif found.kind is DeclarationKind.SCOPE and [token.text for token in found.tokens] == ["namespace", "{"]:
                edits.append(self._replace(first, first, f"inline namespace {UNNAMED}"))
            elif found.kind is DeclarationKind.DIRECTIVE or index in chosen:
                edits += edits_of(found)
            elif found.kind is not DeclarationKind.SCOPE:
                dropped_names |= found.declares()
                edits += self._erase(found.tokens)
        pieces, position = [], 0
        for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
            if edit.start < position:
                raise Unsplittable("a launch has a form that we do not know")
            pieces += [self._source[position : edit.start], edit.text]
            position = edit.end
        words = set().union(*(self._used_words(index, on_device=False) for index in chosen))
        return Unit("".join([*pieces, self._source[position:]]), words, dropped_headers, dropped_names)

    def _host_edits(self, found: Declaration) -> Iterator[Edit]:
        first, last = found.tokens[0], found.tokens[-1]
        if found.kind is DeclarationKind.KERNEL:
            yield from self._without(found, {"static", "inline", "__inline__", "__forceinline__"})
            if found.body is not None:
                yield from self._erase(
                    found.tokens[found.body :], "{ __builtin_trap(); }" if found.is_template else ";"
                )
        elif found.kind is DeclarationKind.DEVICE_VARIABLE:
            # The runtime knows a device variable by the address of its shadow, which is private to nvcc's object.
            if first.text in ("template", "extern"):
                raise Unsplittable("host code uses a device variable that is a template or extern")
            yield from (self._replace(name, name, f"{name.text}_kernelloop_type") for name in found.names)
            yield Edit(last.end, last.end, "".join(self._proxy(found, name) for name in found.names))
        else:
            if _has_external_definition(found, self._macros):
                yield Edit(first.start, first.start, "inline ")  # nvcc's object has the same function.
            erased: set[Token] = set()
            for body in self._device_member_bodies(found):
                erased.update(body)
                yield from self._erase(body, "{ ::kernelloop::device_only(); }")
            kept = [token for token in found.tokens if token not in erased]
            yield from launch_edits(self._source, kept, self._kernels, self._functions)

    def _device_edits(self, found: Declaration) -> Iterator[Edit]:
        if found.kind is DeclarationKind.KERNEL:
            yield from self._without(found, {"static"})
        elif found.kind is DeclarationKind.HOST and found.body is not None:
            yield from self._erase(found.tokens[found.body :], ";")

    def _device_member_bodies(self, found: Declaration, depth: int = 0) -> Iterator[Sequence[Token]]:
        if found.kind is not DeclarationKind.SHARED or found.is_function or found.body is None or depth > 20:
            return
        inner = found.tokens[found.body + 1 : closing(found.tokens, found.body)]
        if "__device__" not in self._macros.expand(words_of(inner)):
            return
        labels = {i for i, token in enumerate(inner[:-1]) if token.text in ("public", "private", "protected")}
        labels = {i + offset for i in labels if inner[i + 1].text == ":" for offset in (0, 1)}
        for member in parse([token for i, token in enumerate(inner) if i not in labels], self._macros):
            if member.kind is DeclarationKind.DEVICE_FUNCTION and member.body is not None:
                yield member.tokens[member.body :]
            yield from self._device_member_bodies(member, depth + 1)

    def _accessor(self, found: Declaration, name: Token) -> str:
        return "_".join(["kernelloop_address", *found.scope, name.text])

    def _proxy(self, found: Declaration, name: Token) -> str:
        accessor, shape = self._accessor(found, name), f"decltype({name.text}_kernelloop_type)"
        return f' extern "C" void* {accessor}(); static {shape}& {name.text} = *({shape}*){accessor}();'

    def _address_function(self, found: Declaration, name: Token) -> str:
        qualified = "::".join([*found.scope, name.text])
        return f'\nextern "C" void* {self._accessor(found, name)}() {{ return (void*)&::{qualified}; }}'

    def _kernel_in(self, symbol: str) -> re.Match[str] | None:
        """The kernel's own name in a demangled symbol such as `void ns::scale<float>(float*)`."""
        found = re.match(r"(?:void |[\w:]*enable_if<.*?>::type )?(?P<name>(?:\w+::)*(?P<last>\w+))(?=[<(]|$)", symbol)
        return found if found and found["last"] in self._kernels and not re.search(r"\)::|\[clone", symbol) else None

    def _instance(self, symbol: str) -> str | None:
        """An expression that makes nvcc instantiate this kernel, just as a launch does."""
        found = self._kernel_in(symbol)
        if not found or not symbol.startswith("<", found.end()):
            return None
        if "{lambda" in symbol or "(anonymous" in symbol:
            raise Unsplittable("a kernel template is given a lambda or a local type")
        tokens = tokenize(symbol)
        parameters = max(i for i, t in enumerate(tokens) if t.text == "(" and closing(tokens, i) == len(tokens) - 1)
        address = f"&::{symbol[found.start('name') : tokens[parameters].start]}"
        overloads = [other for other in self._all if found["last"] in other.declares() and other.body is not None]
        if sum(other.is_template for other in overloads) == 1:
            return address
        return f"static_cast<void (*){symbol[tokens[parameters].start :]}>({address})"

    def _without(self, found: Declaration, specifiers: set[str]) -> Iterator[Edit]:
        before_name = (token for token in found.head if found.names and token.start < found.names[0].start)
        return (self._replace(token, token, " " * len(token.text)) for token in before_name if token.text in specifiers)

    def _replace(self, first: Token, last: Token, text: str) -> Edit:
        return Edit(first.start, last.end, text + "\n" * self._source.count("\n", first.start, last.end))

    def _erase(self, tokens: Sequence[Token], text: str = "") -> Iterator[Edit]:
        """Edits that remove these tokens.

        Directives stay: a macro defined in a kernel's body is visible to the rest of the file.
        """
        run: list[Token] = []
        for token in tokens:
            if token.kind != "directive" or token.text == "#pragma":
                run.append(token)
            elif run:
                yield self._replace(run[0], run[-1], text)
                run, text = [], ""
        if run:
            yield self._replace(run[0], run[-1], text)


def _has_external_definition(found: Declaration, macros: Macros) -> bool:
    if found.kind is not DeclarationKind.SHARED or not found.is_function or found.body is None:
        return False
    linkage = {"static", "inline", "__inline__", "__forceinline__", "constexpr", "consteval", "template", "extern"}
    return not macros.expand(words_of(found.head)) & linkage


def _is_using_directive(found: Declaration) -> bool:
    return [token.text for token in found.tokens[:2]] == ["using", "namespace"]


def _is_plain_function(found: Declaration) -> bool:
    return found.is_function and found.kind is not DeclarationKind.KERNEL and bool(found.names)
