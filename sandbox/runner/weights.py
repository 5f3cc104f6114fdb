"""Gives a candidate the reference's weights: because that was asked for, or to learn whether its own were the fault."""

import torch

from kernelloop.errors import InvalidCandidate

from ...problems.tensors.contents import model_state
from ...runtime.tensors.kinds import is_wide_float, same_bits


def copy_weights(candidate: object, reference: object) -> None:
    """Through `load_state_dict`, so that a candidate's own hooks can repack them. It may hold further tensors."""
    if not (isinstance(reference, torch.nn.Module) and reference.state_dict()):
        return
    try:
        if not isinstance(candidate, torch.nn.Module):
            raise RuntimeError("The candidate is no nn.Module.")
        if left_over := candidate.load_state_dict(reference.state_dict(), strict=False).unexpected_keys:
            raise RuntimeError(f"The candidate has no {', '.join(left_over[:6])}.")
    except RuntimeError as error:
        raise InvalidCandidate(f"The reference's state_dict cannot be loaded. {error}", "weight_names") from None


def have_same_names(candidate: object, reference: object) -> bool:
    if not (isinstance(candidate, torch.nn.Module) and isinstance(reference, torch.nn.Module)):
        return False
    shapes = {name: getattr(held, "shape", None) for name, held in candidate.state_dict().items()}
    return all(
        name in shapes and shapes[name] == getattr(x, "shape", None) for name, x in reference.state_dict().items()
    )


def adopt_weights(candidate: object, reference: object) -> list[str]:
    """Pairs tensors by name, then by shape and order. Returns the names of those that differed."""
    theirs, ours = _weights(candidate), _weights(reference)
    pairs = {name: ours.pop(name) for name, held in theirs.items() if name in ours and ours[name].shape == held.shape}
    for name, held in theirs.items():
        like = [other for other, tensor in ours.items() if tensor.shape == held.shape and name not in pairs]
        if like:
            pairs[name] = ours.pop(next((other for other in like if same_bits(ours[other], held)), like[0]))
    replaced = []
    with torch.no_grad():
        for name, wanted in pairs.items():
            if not same_bits(theirs[name], wanted.to(theirs[name].dtype)):
                theirs[name].copy_(wanted)
                replaced.append(name)
    return replaced


def _weights(model: object) -> dict[str, torch.Tensor]:
    state = model_state(model).items()
    return {name: held for name, held in state if isinstance(held, torch.Tensor) and is_wide_float(held.dtype)}
