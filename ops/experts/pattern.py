"""Finds routed experts: a module that takes tokens, their experts' numbers and their shares, and holds stacked weights.

Its trace depends on the routing, so it is called again on random tokens for every expert, and compared with
the reference.
"""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ..activations import ACTIVATIONS
from ..dispatch import FEW_ROWS
from ..matching.branches import is_rare_branch
from ..matching.lifting import Lifter
from ..matching.regions import KERNEL_DTYPES, is_pointwise, rows_behind
from ..matching.steps import Expression, ProgramStep, Recognised, Term
from ..matching.trace import ModuleTrace, TracedCall, TracedValue, trace_call, values_in
from .reference import ExpertWeights, experts

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
"""Of the norm of each token's output. SiLU and GELU differ by a tenth."""


def match(value: TracedValue, lifter: Lifter) -> Term | None:
    for call in lifter.trace.calls:
        is_result = isinstance(call.result, TracedValue) and rows_behind(call.result) is value
        if is_result and value.number in call.ops and (routed := _routed_arguments(call)):
            return _step_for(value, call, routed, lifter)
    return None


def _routed_arguments(call: TracedCall) -> list[TracedValue] | None:
    """The tokens, the chosen experts and their shares."""
    given = values_in((call.args, call.kwargs))
    if len(given) != 3 or not any(each.dim() == 3 for each in call.module.parameters()):
        return None
    for x, chosen, shares in itertools.permutations(given):
        is_routing = chosen.tensor.dtype in (torch.int32, torch.int64) and chosen.tensor.shape == shares.tensor.shape
        is_like_result = x.tensor.dim() == 2 and x.tensor.shape == call.result.tensor.shape
        if is_routing and is_like_result and chosen.tensor.dim() == 2 and x.tensor.dtype in KERNEL_DTYPES:
            return [x, chosen, shares]
    return None


def _step_for(value: TracedValue, call: TracedCall, routed: list[TracedValue], lifter: Lifter) -> Term | None:
    module = type(call.module).__name__
    if not (found := _fitted(call, routed)):
        return lifter.refuse(
            "experts", module, "its experts are not all gated MLPs with stacked weights, without biases or limits"
        )
    x, (chosen, shares) = lifter.exact(routed[0]), map(lifter.exact, routed[1:])
    recognised = [Recognised("routed_experts", call.path, module)]
    step = ProgramStep("experts", (x, chosen, shares, *found), {}, value.number, recognised, x.shape[0] <= FEW_ROWS)
    step.covers = call.ops
    step.requires = f"{lifter.row_count(routed[0])} <= {FEW_ROWS}"
    return Term(step, "", x.shape, x.dtype)


def _fitted(call: TracedCall, routed: list[TracedValue]) -> tuple[ExpertWeights, str | None] | None:
    """The weights as expressions, and the activation."""
    x, chosen, shares = (each.tensor[:4] for each in routed)
    stacks = {f"{call.path}.{name}": weight for name, weight in call.module.named_parameters()}
    if len(stacks) not in (2, 3) or any(each.dim() != 3 or each.dtype != x.dtype for each in stacks.values()):
        return None
    # Activations differ only where their input is about 1.
    spread = 1.5 / (min(float(each[0].detach().float().std()) for each in stacks.values()) * x.shape[1] ** 0.5 + 1e-30)
    generator = torch.Generator().manual_seed(0)
    forms = [(paths, weights, name) for paths, weights in _readings(stacks, x.shape[1]) for name in ACTIVATIONS]
    if not (forms and chosen.numel() and _ignores_other_numbers(call, routed)):
        return None
    count, slots = len(next(iter(stacks.values()))), torch.arange(chosen.numel(), device=chosen.device)
    for first in range(0, count, chosen.numel()):
        tokens = (torch.randn(x.shape, generator=generator, device="cpu") * spread).to(x)
        numbers = ((first + slots) % count).view(chosen.shape).to(chosen)
        factors = (torch.rand(shares.shape, generator=generator, device="cpu") + 0.25).to(shares)
        probe = _probe(call, call.module, dict(zip(routed, (tokens, numbers, factors), strict=True)))
        if _has_rare_branch(probe):
            return None
        wanted = probe.calls[-1].result.tensor.float()
        with torch.no_grad():
            got = (experts(tokens.float(), numbers, factors, *form[1:]) for form in forms)
            errors = [float(((each - wanted).norm(dim=1) / wanted.norm(dim=1)).max()) for each in got]
        close = [(error, form) for error, form in zip(errors, forms, strict=True) if error < _TOLERANCES[x.dtype]]
        forms = [form for _, form in sorted(close, key=lambda pair: pair[0])]
        if not forms:
            return None
    return forms[0][0], forms[0][2]


def _probe(call: TracedCall, module: torch.nn.Module, given: dict[TracedValue, torch.Tensor]) -> ModuleTrace:
    args, kwargs = tree_map_only(TracedValue, given.__getitem__, (call.args, call.kwargs))
    return trace_call(module, args, kwargs, None)


def _has_rare_branch(probe: ModuleTrace) -> bool:
    return any(
        is_rare_branch(op, tree_map_only(TracedValue, lambda each: each.tensor, [*op.args, *op.kwargs.values()]))
        for op in filter(is_pointwise, probe.ops)
    )


def _ignores_other_numbers(call: TracedCall, routed: list[TracedValue]) -> bool:
    """Whether the number after the last expert's, and any traced one that names none, adds nothing or is an error.

    An index out of range ends a process on a GPU. So it asks a copy on the CPU, all of whose experts are the first.
    """
    stacks = [*call.module.parameters()]
    small = {id(w): torch.nn.Parameter(w.detach()[:1].cpu().expand(w.shape), requires_grad=False) for w in stacks}
    twin = copy.deepcopy(call.module, small).cpu()
    x, chosen, shares = (torch.ones_like(each.tensor[:1], device="cpu") for each in routed)

    def probe(number: int) -> ModuleTrace:
        return _probe(call, twin, dict(zip(routed, (x, torch.full_like(chosen, number), shares), strict=True)))

    count = len(stacks[0])
    if not all(each.tensor.is_cpu for op in probe(count - 1).ops for each in (*op.inputs, *op.outputs)):
        return False
    for number in {count, *(each for each in routed[1].tensor.unique().tolist() if not 0 <= each < count)}:
        with _nan_in_new_memory(), suppress(LookupError, RuntimeError, ValueError, AssertionError):
            if probe(number).calls[-1].result.tensor.nan_to_num().any():
                return False
    return True


@contextmanager
def _nan_in_new_memory() -> Iterator[None]:
    """A grouped product does not write the rows of a number that names no expert."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def _readings(stacks: dict[str, Any], width: int) -> Iterator[tuple[ExpertWeights, ExpertWeights]]:
    """Each way to take them as gate, up and down: as expressions, and as tensors."""
    for is_transposed, order in itertools.product((False, True), itertools.permutations(stacks)):
        *first, down = [(f"{path}.mT", stacks[path].mT) if is_transposed else (path, stacks[path]) for path in order]
        inner = down[1].shape[2]
        pairs = [first]
        if len(first) == 1:
            (path, both), halves = first[0], [(0, inner), (inner, 2 * inner)]
            parts = [(f"{path}[:, {start}:{end}]", both[:, start:end]) for start, end in halves]
            pairs = [parts, parts[::-1]] if both.shape[1] == 2 * inner else []
        for gate, up in pairs:
            is_dense = (
                all(1 in each.stride()[1:] for _, each in (gate, up, down)) and gate[1].stride() == up[1].stride()
            )
            if is_dense and gate[1].shape == up[1].shape == (len(down[1]), inner, width) and down[1].shape[1] == width:
                paths: Any = [Expression(each[0]) for each in (gate, up, down)]
                yield ExpertWeights(*paths), ExpertWeights(gate[1], up[1], down[1])
