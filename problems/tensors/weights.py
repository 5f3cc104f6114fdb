"""Changes a model's weights alike in two processes, whatever each model calls them."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules import module as module_hooks

from ...runtime.guards.hooks import hooks_of, is_reparametrization
from ...runtime.tensors.kinds import as_bits, is_wide_float
from ...runtime.tensors.memory import writable
from ..findings import Weight
from .contents import model_state

_SAMPLE = 4096
_LARGEST_PIECE = 2**24


def weights_of(model: object) -> dict[str, torch.Tensor]:
    """What training or a checkpoint would change: parameters, and its other tensors but masks and indices."""
    if not isinstance(model, torch.nn.Module):
        return {}
    plain = {
        f"{path}.{name}".lstrip("."): held
        for path, module in model.named_modules()
        for name, held in vars(module).items()
        if isinstance(held, torch.Tensor) and not any(map(is_reparametrization, hooks_of(module)))
    }
    others = {x: held for x, held in (dict(model.named_buffers()) | plain).items() if _could_be_learned(held)}
    found = dict(model.named_parameters()) | others
    return {name: held for name, held in found.items() if held.numel() and held.layout == torch.strided}


def list_weights(model: object) -> list[Weight]:
    return [
        Weight(name=name, digest=_digest(held), constant=_constant_of(held)) for name, held in weights_of(model).items()
    ]


def counterparts(model: object, wanted: Sequence[Weight]) -> dict[str, Weight]:
    """This model's tensors that equal those weights, by name. Of several alike, its own weights come first."""
    by_digest, missing = {weight.digest: weight for weight in wanted}, Counter(weight.digest for weight in wanted)
    own, found, seen = weights_of(model), {}, set()
    for name, held in (own | model_state(model)).items():
        if isinstance(held, torch.Tensor) and held.layout == torch.strided and held.data_ptr() not in seen:
            digest = _digest(held)
            if digest in by_digest and (name in own or missing[digest] > 0):
                found[name] = by_digest[digest]
                missing[digest] -= 1
                seen.add(held.data_ptr())
    return found


def change_weights(model: object, wanted: Sequence[Weight]) -> dict[str, Weight]:
    """In place, and through `.data`, which leaves no trace. Returns what it changed."""
    found, state = counterparts(model, wanted), model_state(model)
    for name in found:
        _disturb(state[name])
    return found


@contextmanager
def other_initial_values(constants: Sequence[float], *, uniform: bool) -> Iterator[None]:
    """Weights that start as one of these constants start otherwise, before a constructor can use them."""

    def on_parameter(_module: Any, _name: str, parameter: torch.Tensor | None) -> None:
        if parameter is not None:
            vary_constants([parameter], constants, uniform=uniform)

    def on_module(_module: Any, _name: str, child: torch.nn.Module | None) -> None:
        vary_constants(list(weights_of(child).values()), constants, uniform=uniform)

    with (
        module_hooks.register_module_parameter_registration_hook(on_parameter),
        module_hooks.register_module_module_registration_hook(on_module),
    ):
        yield


def vary_constants(weights: Sequence[torch.Tensor], constants: Sequence[float], *, uniform: bool) -> None:
    """A `uniform` change is the same however a model has joined or split its weights, but a norm can hide it."""
    for weight in weights:
        if not isinstance(weight, torch.nn.UninitializedParameter) and _constant_of(weight) in constants:
            _disturb(weight, uniform=uniform)


def _disturb(weight: torch.Tensor, *, uniform: bool = False) -> None:
    data = writable(weight.data)
    if not is_wide_float(data.dtype):
        bits = as_bits(data)
        bits.copy_(bits.flatten().roll(1).reshape(bits.shape))
        return
    first = 0
    for piece in _pieces(data):
        # Not from a generator: the device of a weight differs between its constructor and its calls.
        steps = torch.arange(first, first + piece.numel(), device=piece.device).reshape(piece.shape)
        shift = 0.5 if uniform else (steps % 251).float().mul_(2.4).cos_().mul_(0.5)
        piece.copy_(torch.where(piece == 0, shift, piece * (1 + shift)))
        first += piece.numel()


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """In order. Changing an element takes some 30 bytes, and one weight can have a billion."""
    if tensor.numel() <= _LARGEST_PIECE:
        yield tensor
    else:
        for part in tensor.chunk(2) if len(tensor) > 1 else tensor:
            yield from _pieces(part)


def _constant_of(weight: torch.Tensor) -> float | None:
    if not (weight.is_floating_point() and is_wide_float(weight.dtype)) or weight.is_meta or not weight.numel():
        return None
    least, most = weight.detach().aminmax()
    # One number is always constant. Drawn at random, it is no starting value that a kernel could assume.
    is_round = weight.numel() > 1 or float(least).as_integer_ratio()[1] <= 4 if least.isfinite() else False
    return float(least) if is_round and least == most else None


def _digest(weight: torch.Tensor) -> str:
    bits = as_bits(weight).reshape(-1)
    sample = bits[:: bits.numel() // _SAMPLE + 1].cpu().numpy().tobytes()
    return hashlib.sha256(f"{weight.dtype} {weight.numel()}".encode() + sample).hexdigest()[:16]


def _could_be_learned(held: torch.Tensor) -> bool:
    """A mask has two values, or infinite ones. Wide integers are indices and counts."""
    if held.layout != torch.strided or held.is_meta or not (held.element_size() == 1 or is_wide_float(held.dtype)):
        return False
    step = max(held.numel() // _SAMPLE, 1) | 1
    values = as_bits(held).reshape(-1)[::step].unique().numel()
    return (
        values > 2 if held.element_size() == 1 else (values != 2 or held.numel() == 2) and bool(held.isfinite().all())
    )
