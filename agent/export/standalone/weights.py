"""Makes the kernel's model use the very tensors of the caller's module, so that the two cannot drift apart."""

from typing import Any

import torch

Slot = tuple[dict[str, Any], str]
"""Where a parameter, buffer or plain tensor is kept: a dict, and its key there."""

_PLAIN = (int, float, str)


def modules_of(model: Any) -> dict[str, torch.nn.Module]:
    return dict(model.named_modules()) if isinstance(model, torch.nn.Module) else {}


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


def same_configuration(model: Any, verified: Any) -> bool:
    """Whether `model` has the weights' shapes and the plain settings, such as `eps`, of the one that was verified."""
    slots, modules = slots_of(model), modules_of(model)
    shapes_agree = all(
        name in slots and tensor_in(slots[name]).shape == tensor_in(slot).shape
        for name, slot in slots_of(verified).items()
    )
    return shapes_agree and all(
        path in modules and getattr(modules[path], name, value) == value
        for path, module in modules_of(verified).items()
        for name, value in vars(module).items()
        if name != "training" and name[0] != "_" and isinstance(value, _PLAIN)
    )


def tie(kernel: Any, twin: Any, model: Any) -> list[tuple[Slot, Slot]]:
    """`twin` is a reference whose weights the kernel's were made equal to. It shows which is which, whatever the names.

    Returns the pairs of slots, the kernel's first.
    """
    free, wanted = slots_of(kernel), slots_of(model)
    pairs = []
    for name, slot in slots_of(twin).items():
        equal = [other for other, held in free.items() if _equal(tensor_in(held), tensor_in(slot))]
        if equal:
            chosen = next((other for other in equal if name in (other, other.removeprefix("module."))), equal[0])
            pairs.append((free.pop(chosen), wanted[name]))
    for (holder, key), slot in pairs:
        holder[key] = tensor_in(slot)
    return pairs


def _equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and one.dtype == other.dtype and torch.equal(one, other.to(one.device))
