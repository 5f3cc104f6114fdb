"""Gives a candidate the reference's weights, to learn whether its own were the fault."""

import torch

from ...problems.tensors.kinds import is_wide_float, same_bits
from ...problems.tensors.tree import model_state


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
