"""Tries a kernel beside the reference on the first call of each kind, since these weights are not the judged ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .agreement import difference, has_checker, is_by_distribution, output_fault
from .binding import BoundKernel, Slot, tensor_in, tensors_of
from .generators import at_states, states_of
from .gradients import gradients_of
from .loading import Kernel
from .tensors.kinds import same_bits
from .tensors.memory import writable
from .tensors.tree import clone_tensors, flatten, leaves, map_tensors

Orders = dict[int, tuple[int, ...]]
"""For some tensors of a result, by their place in it: the dimensions from the outermost in memory to the innermost."""


class Effects(NamedTuple):
    """All that a caller could see of one call."""

    output: Any
    others: dict[str, Any]
    """By path: the arguments and the module's state as it left them, and the gradients."""
    generators: list[torch.Tensor]


@dataclass
class FirstCall:
    kernel: Kernel
    model: Any
    bound: BoundKernel
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    index: int | None
    generators: list[torch.Generator]
    """Empty unless the call draws: other threads may be using them."""

    def __post_init__(self) -> None:
        self._state = [(x := tensor_in(theirs), x.detach().clone()) for _, theirs in self.bound.state_ties]

    def effects_of(self, output: Any, args: Any, kwargs: Any, *, by_kernel: bool) -> Effects:
        others = dict([*leaves(tuple(args), "input", self.index), *leaves(kwargs, "input", self.index)])
        for at, ((ours, theirs), (held, before)) in enumerate(zip(self.bound.state_ties, self._state, strict=True)):
            others[name := f"the module's {theirs[1]} ({at})"] = now = tensor_in(ours if by_kernel else theirs)
            # A module may keep its last result, which is the same again if the inputs are.
            others[f"whether it renews {name}"] = now is not held or not same_bits(now, before)
        if self.kernel.manifest["stateful"]:
            others |= {f"the module's {name}": weight for name, weight in self.model.named_parameters()}
        return Effects(output, others, states_of(self.generators))

    def rehearse(self, function: Callable[..., Any], *, by_kernel: bool, with_gradients: bool) -> Effects:
        """A call on copies that leaves the module, the random stream and any checkpoint around it as they were."""
        args, kwargs = clone_tensors((self.args, self.kwargs), index=self.index)
        with self._state_kept(), at_states(self.generators), _private_autograd(self.model):
            if not with_gradients:
                return _copied(self.effects_of(function(*args, **kwargs), args, kwargs, by_kernel=by_kernel))
            sources = {path: x for path, x in leaves((args, kwargs), "input") if torch.is_tensor(x) and x.requires_grad}
            sources |= {x: y for x, y in getattr(self.model, "named_parameters", tuple)() if y.requires_grad}
            effects = self.effects_of(function(*args, **kwargs), args, kwargs, by_kernel=by_kernel)
            found = zip(sources, gradients_of(effects.output, [*sources.values()]), strict=True)
            return _copied(effects._replace(others=effects.others | {f"the gradient of {x}": y for x, y in found}))

    def disagreement(self, untouched_args: Any, got: Effects, expected: Effects) -> str | None:
        if wrong := output_fault(self.kernel, untouched_args, got.output, expected.output):
            return wrong
        if has_checker(self.kernel):  # It replaces every comparison, as in the verdict.
            return None
        by_distribution = is_by_distribution(self.kernel)
        if not by_distribution and not all(map(torch.equal, got.generators, expected.generators)):
            return "it leaves the random generators in another state"
        return difference(got.others, expected.others, self.kernel.manifest["bounds"], by_distribution=by_distribution)

    def changes_arguments(self, effects: Effects) -> bool:
        before = dict([*leaves(self.args, "input", self.index), *leaves(self.kwargs, "input", self.index)])
        after = {path: leaf for path, leaf in effects.others.items() if path.startswith("input")}
        pairs = ((x, after[path]) for path, x in before.items())
        return before.keys() != after.keys() or not all(
            same_bits(x, y) if torch.is_tensor(x) and torch.is_tensor(y) else repr(x) == repr(y) for x, y in pairs
        )

    @contextmanager
    def _state_kept(self) -> Iterator[None]:
        slots: list[Slot] = [slot for tie in self.bound.state_ties for slot in tie]
        held = [tensor_in(slot) for slot in slots]
        written = tensors_of(self.model) if self.kernel.manifest["stateful"] else held[1::2]
        saved = [each.detach().clone() for each in written]
        try:
            yield
        finally:
            for (holder, key), tensor in zip(slots, held, strict=True):
                holder[key] = tensor
            for tensor, before in zip(written, saved, strict=True):
                if not same_bits(tensor, before):
                    writable(tensor.data).copy_(writable(before, like=tensor))


@contextmanager
def _private_autograd(model: Any) -> Iterator[None]:
    """Checkpointing counts what is saved, and a weight's hooks would see our gradients.

    Autograd's own thread is left out too, since it may be waiting for our lock.
    """
    hooks = [(table, dict(table)) for each in tensors_of(model) if (table := each._backward_hooks)]
    for table, _ in hooks:
        table.clear()
    try:
        with (
            torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x),
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield
    finally:
        for table, saved in hooks:
            table.update(saved)


def _copied(effects: Effects) -> Effects:
    """The state is about to be put back, and the kernel may reuse its outputs."""
    output = map_tensors(lambda x: x.detach().clone(), effects.output)
    others = {path: x.detach().clone() if torch.is_tensor(x) else x for path, x in effects.others.items()}
    return Effects(output, others, effects.generators)


def orders_to_restore(got: Any, expected: Any) -> Orders:
    """A verdict lets strides differ, but the caller may go on to `.view` the result."""
    orders = {}
    for place, (ours, theirs) in enumerate(zip(_tensors_in(got), _tensors_in(expected), strict=False)):
        if ours.layout == theirs.layout == torch.strided and ours.dim() == theirs.dim():
            order = order_of(theirs)
            if theirs.permute(order).is_contiguous():
                orders[place] = order
    is_needed = any(not _tensors_in(got)[at].permute(order).is_contiguous() for at, order in orders.items())
    return orders if is_needed else {}


def order_of(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(range(tensor.dim())) if tensor.is_contiguous() else tuple(tensor.dim_order())


def in_orders(output: Any, orders: Orders) -> Any:
    found = _tensors_in(output)
    laid_out = {
        id(found[at]): found[at].permute(order).contiguous().movedim(tuple(range(len(order))), order)
        for at, order in orders.items()
    }
    return map_tensors(lambda x: laid_out.get(id(x), x), output)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [part for part in flatten(value) if isinstance(part, torch.Tensor)]
