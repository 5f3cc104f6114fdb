"""Makes an instance of a kernel that uses the very tensors of the caller's module, so that they cannot drift apart."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from .guards.modules import modules_of
from .loading import Kernel, placed, seeded
from .manifest import CallGuard
from .stand_in import bare_copy
from .tensors.kinds import is_wide_float, same_bits
from .tensors.memory import copies_of, same_view, writable

Slot = tuple[dict[str, Any], str]
"""Where a parameter, buffer or plain tensor is kept: a dict, and its key there."""
Tie = tuple[Slot, Slot]
"""The kernel's slot, and the module's."""


@dataclass(frozen=True)
class BoundKernel:
    forward: Callable[..., Any]
    state_ties: list[Tie]
    """Of all but parameters. A call may replace such a tensor, and the other side must then follow."""
    has_own_weights: bool
    """Its constructor changed a weight of the module that it was given, so it works from a copy."""


def bind(kernel: Kernel, model: Any, guard: CallGuard, training: str, device: Any, *, frozen: bool) -> BoundKernel:
    """`training` is the verified module's. The kernel runs in that mode, whatever the caller's is."""
    kernel.module()
    with torch.inference_mode(False), torch.no_grad():
        if kernel.is_captured:
            twin, (made, has_own_weights) = model, _from_module(kernel, model, training)
        else:
            with seeded(0):
                twin = placed(kernel.new_reference(guard["init"]), device, guard["precision"])
            with seeded(0):
                made, has_own_weights = kernel.new_candidate(guard["init"]), False
        made = placed(made, device, guard["precision"])
        ties = _tie(made, twin, model, poison=not frozen)
    is_plain = isinstance(made, torch.nn.Module) and type(made).__call__ is torch.nn.Module.__call__
    forward = made.forward if is_plain and not made._forward_hooks | made._forward_pre_hooks else made
    state_ties = [tie for tie in ties if not isinstance(tensor_in(tie[1]), torch.nn.Parameter)]
    return BoundKernel(forward, state_ties, has_own_weights)


def slots_of(model: Any) -> dict[str, Slot]:
    return {
        f"{path}.{key}".lstrip("."): (holder, key)
        for path, module in modules_of(model).items()
        for holder in (module._parameters, module._buffers, vars(module))
        for key, value in holder.items()
        if isinstance(value, torch.Tensor)
    }


def tensor_in(slot: Slot) -> torch.Tensor:
    return slot[0][slot[1]]


def tensors_of(model: Any) -> list[torch.Tensor]:
    return list({id(x): x for x in map(tensor_in, slots_of(model).values())}.values())


def follow(pairs: Iterable[Tie]) -> None:
    """Puts the tensor of each first slot into the second."""
    for source, (holder, key) in pairs:
        holder[key] = tensor_in(source)


def _from_module(kernel: Kernel, model: Any, training: str) -> tuple[Any, bool]:
    """The constructor first gets copies. It is trusted with the real tensors that it leaves as they were."""

    def construct(given: dict[int, Any]) -> Any:
        module = bare_copy(model, given)
        for inner, mode in zip(modules_of(module).values(), training, strict=True):
            inner.training = mode == "1"
        made = kernel.new_candidate({}, module)
        if isinstance(made, torch.nn.Module):
            made.training = training.startswith("1")
        return made

    originals = tensors_of(model)
    copies = copies_of(originals)
    views = [each.detach() for each in copies]
    construct(dict(zip(map(id, originals), copies, strict=True)))
    untouched = {
        id(original): original
        for original, copy, view in zip(originals, copies, views, strict=True)
        if same_view(copy, view) and copy.requires_grad == original.requires_grad and same_bits(copy, original)
    }
    changed = [each for each in originals if id(each) not in untouched]
    del copies, views
    return construct(untouched | dict(zip(map(id, changed), copies_of(changed), strict=True))), bool(changed)


def _tie(made: Any, twin: Any, model: Any, *, poison: bool) -> list[Tie]:
    """`twin` is a reference whose weights the kernel's were made equal to. It shows which is which, whatever the names.

    With `poison`, what the kernel held before is filled with NaN, so that a view that it kept fails the first call.
    """
    free, wanted, ties = slots_of(made), slots_of(model), []
    given = {name: tensor_in(slot) for name, slot in slots_of(twin).items() if name in wanted}
    own = {id(each) for each in tensors_of(model)}
    for name, tensor in given.items():
        alike = [other for other, slot in free.items() if tensor_in(slot) is tensor]
        alike = alike or [x for x, slot in free.items() if id(tensor_in(slot)) not in own and _equal(slot, tensor)]
        if alike:
            chosen = next((other for other in alike if name in (other, other.removeprefix("module."))), alike[0])
            ties.append((free.pop(chosen), wanted[name]))
    for slot in free.values():  # A second copy of a weight counted as that weight in the verdict.
        if isinstance(tensor_in(slot), torch.nn.Parameter) and id(tensor_in(slot)) not in own:
            ties += [(slot, wanted[name]) for name, tensor in given.items() if _equal(slot, tensor)][:1]
    replaced = [tensor_in(ours) for ours, _ in ties]
    follow((theirs, ours) for ours, theirs in ties)
    in_use = {x.untyped_storage().data_ptr() for x in tensors_of(model) if x.layout == torch.strided}
    for old in replaced * poison:
        if old.layout == torch.strided and is_wide_float(old.dtype) and old.untyped_storage().data_ptr() not in in_use:
            writable(old.data).fill_(torch.nan)
    return ties


def _equal(slot: Slot, other: torch.Tensor) -> bool:
    return same_bits(tensor_in(slot), other)
