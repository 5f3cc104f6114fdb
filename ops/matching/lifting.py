"""Explains the values of a trace, from its results backwards, by steps that hold at any number of rows.

A value is computed by one of the library's operators if a pattern matches, or else by the ATen operator that made
it if that holds at any size, or else by calling the module inside that returned it.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.utils._pytree import tree_map

from ...runtime.tensors.tree import attributes, leaves
from .copies import needed_copies
from .records import NearMiss
from .regions import fits_in, is_pointwise, keeps_rows, region_above, rows_behind
from .steps import Expression, ProgramStep, Term, Unexplained
from .trace import ModuleTrace, TracedCall, TracedOp, TracedValue, values_in

OperatorPattern = Callable[[TracedValue, "Lifter"], Term | None]
"""Returns None unless its operator computes that value."""
_SIZE_FREE = ("_softmax", "topk", "sum", "unsqueeze")
"""Like pointwise operators, these have no size among their arguments. A router is made of them."""
_OF_POSITIONS = ("arange", "index", "index_select", "select", "cat", "_to_copy", "scalar_tensor")
"""A mask or a rotary table is made of these too. They are taken only there, where they cost little."""


class Lifter:
    def __init__(self, trace: ModuleTrace, patterns: Mapping[str, OperatorPattern]) -> None:
        self.trace, self._patterns = trace, patterns
        self.near_misses: list[NearMiss] = []
        self.provided: dict[TracedValue, Term] = {}
        """What a pattern's step computes beside its main result, such as a cache."""
        self.called: dict[TracedCall, ProgramStep] = {}
        self._outputs = values_in((trace.calls[-1].result, trace.after))
        self.results = {*map(rows_behind, self._outputs)}
        """What the call returns, or leaves in its arguments and its module."""
        self._copies = needed_copies(trace, self._outputs)
        self._terms: dict[TracedValue, Term | Unexplained] = {}
        self._own_steps: dict[TracedOp, ProgramStep] = {}

    def rows(self, value: TracedValue, dtype: torch.dtype | None = None) -> Term:
        """The value's rows, in whatever shape they come, and in this dtype if one is given."""
        if value in self.provided:
            self._terms[value] = self.provided[value]
        elif value not in self._terms:
            try:
                self._terms[value] = self._explain(value)
            except Unexplained as failure:
                self._terms[value] = failure
        if isinstance(term := self._terms[value], Unexplained):
            raise term
        return term if dtype in (None, term.dtype) else term.then(f".to({dtype})", dtype=dtype)

    def has_explained(self, value: TracedValue) -> bool:
        return value in self._terms or value in self.provided

    def is_needed_only_as(self, value: TracedValue, dtype: torch.dtype, besides: Collection[TracedOp] = ()) -> bool:
        """Whether a step may give it in that dtype: it fits, or all its other readers get it cast to one that does."""
        if fits_in(value, dtype):
            return True
        return value not in self._outputs and all(
            self.is_needed_only_as(op.outputs[0], dtype, besides) if keeps_rows(op) else op in besides
            for op in value.users
        )

    def exact(self, value: TracedValue) -> Term:
        """With the traced shape and dtype."""
        term, shape = self.rows(value, value.tensor.dtype), tuple(value.tensor.shape)
        if term.shape == shape:
            return term
        if len(shape) == 2:
            return term.then(".flatten(0, -2)" if len(term.shape) > 1 else "[None]", shape=shape)
        like = self.argument_behind(value, lambda each: each.shape[:-1] == shape[:-1])
        return term.then(f".reshape(*{like}.shape[:-1], {shape[-1]})", shape=shape)

    def exactly(self, nested: Any) -> Any:
        """Arguments or results, with terms for tensors and paths for what the module itself was given."""
        for value in sorted(values_in(nested), key=lambda each: -each.number):
            self.rows(value)  # Latest first, since its step may provide the others.
        return tree_map(self._exact_leaf, nested)

    def argument_behind(self, value: TracedValue, suits: Callable[[torch.Tensor], bool]) -> str:
        """The path of the first such argument among those that the value depends on."""
        behind = region_above([value], lambda each: each.is_fixed).inputs
        for path, leaf in self.trace.before.items():
            if isinstance(leaf, TracedValue) and leaf in behind and not leaf.is_fixed and suits(leaf.tensor):
                return path
        raise Unexplained("its shape is not that of an argument")

    def row_count(self, value: TracedValue) -> str:
        """An expression that can be read before the program runs."""
        count = value.tensor.shape[:-1].numel()
        return f"rows_in({self.argument_behind(value, lambda x: x.dim() > 1 and x.shape[:-1].numel() == count)})"

    def refuse(self, operator: str, module: str, reason: str) -> None:
        self.near_misses.append(NearMiss(operator=operator, module=module, reason=reason))

    def _exact_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, TracedValue):
            return self.exact(leaf)
        if attributes(leaf) and id(leaf) in self.trace.objects:
            return Expression(self.trace.objects[id(leaf)])
        if type(leaf) in (int, float):  # One that was passed on may differ in the next call.
            given = (x for x, y in self.trace.before.items() if type(y) is type(leaf) and y == leaf)
            return next((Expression(path) for path in given if not path.startswith("module")), leaf)
        return leaf

    def _explain(self, value: TracedValue) -> Term:
        if value.path is not None:
            return term_like(value, None, value.path)
        if value.op is None:
            raise Unexplained("it reads a tensor from outside the module and its arguments")
        try:
            if keeps_rows(value.op) and value.op in self._copies:
                return self._by_own_operator(value)
            if keeps_rows(value.op):
                return self.rows(value.op.inputs[0])
            return self._by_pattern(value) or self._by_own_operator(value)
        except Unexplained:
            for call in self.trace.calls[:-1]:
                if value.number in call.ops and value in values_in(call.result):
                    with suppress(Unexplained):
                        return self._by_call(value, call)
            raise

    def _by_pattern(self, value: TracedValue) -> Term | None:
        for pattern in () if value.is_fixed else self._patterns.values():
            try:
                if term := pattern(value, self):
                    return term
            except RecursionError:
                raise
            except (Unexplained, RuntimeError, IndexError):
                continue  # A region may fail on values that it never had, or hold an operator with no fp64 form.
        return None

    def _by_own_operator(self, value: TracedValue) -> Term:
        op: Any = value.op
        is_known = op.name in _SIZE_FREE or (value.is_positional and op.name in _OF_POSITIONS)
        if not (is_pointwise(op) or is_known or keeps_rows(op) or _cuts_columns(op)) or "out" in op.kwargs:
            raise Unexplained(f"one of its calls of `{op.name}` fits no operator of the library")
        args, kwargs = tree_map(lambda x: self.exact(x) if isinstance(x, TracedValue) else x, (op.args, op.kwargs))
        function = f"torch.ops.aten.{op.name.removesuffix('_')}.{op.function._overloadname}"
        step = self._own_steps.setdefault(op, ProgramStep(function, args, kwargs, op.number))
        term = term_like(value, step, f"[{op.outputs.index(value)}]" * (len(op.outputs) > 1))
        # Not in place, it would take the wider type of its inputs.
        is_narrowed = op.written and any(x.tensor.dtype != term.dtype for x in op.inputs)
        return term.then(f".to({term.dtype})") if is_narrowed else term

    def _by_call(self, value: TracedValue, call: TracedCall) -> Term:
        if call not in self.called:
            args, kwargs = self.exactly((call.args, call.kwargs))
            self.called[call] = ProgramStep(call.path, args, kwargs, call.ops[-1], covers=call.ops)
        found = tree_map(lambda x: x is value, call.result)
        return term_like(value, self.called[call], next(path for path, is_it in leaves(found, "") if is_it))


class TolerantLifter(Lifter):
    """Passes over what it cannot explain. Its steps make no program, but show all that the patterns recognise."""

    def exact(self, value: TracedValue) -> Term:
        return self.rows(value)

    def _explain(self, value: TracedValue) -> Term:
        return super()._explain(value) if value.op else term_like(value, None)

    def _by_own_operator(self, value: TracedValue) -> Term:
        inputs = value.op.inputs if value.op else []
        return term_like(value, ProgramStep("", tuple(map(self.rows, inputs)), {}, value.number))


def _cuts_columns(op: TracedOp) -> bool:
    """Whether it cuts the features of a layer's output into parts, or is a slice that leaves nothing out."""
    if op.name == "slice" and op.args[2:] == (0, 2**63 - 1):
        return True
    if op.name not in ("split", "split_with_sizes") or len(op.args) < 3:
        return False
    return op.args[2] in (-1, op.inputs[0].tensor.dim() - 1)


def term_like(value: TracedValue, step: ProgramStep | None, suffix: str = "") -> Term:
    return Term(step, suffix, tuple(value.tensor.shape), value.tensor.dtype)
