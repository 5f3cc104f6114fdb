"""New inputs like an example's. Whatever may have made the example valid is kept."""

import itertools
from collections.abc import Callable

import torch

from .places import laid_out, places_of

Redraw = Callable[[], torch.Tensor]

_ROWS_FOR_CHANNELS = 16
"""With this many rows, each position of the last dimension keeps a distribution of its own."""
_QUANTILES = 256
_MASKING_VALUE = -1e4


class Resampler:
    """Independent draws from the example's own distribution, so they never leave its range."""

    def __init__(self, example: torch.Tensor) -> None:
        self.shape = example.shape
        channels = example.size(-1) if example.numel() >= _ROWS_FOR_CHANNELS * example.size(-1) else 1
        ordered = example.reshape(-1, channels).sort(0).values
        picks = torch.linspace(0, len(ordered) - 1, _QUANTILES + 1, dtype=torch.float64, device=example.device)
        self._quantiles = ordered if len(ordered) <= _QUANTILES else ordered[picks.round().long()]

    def __call__(self, shape: torch.Size | None = None) -> torch.Tensor:
        """By default in the example's shape. Further channels are like the first ones."""
        quantiles, shape = self._quantiles, shape or self.shape
        if len(quantiles) < 2:
            return quantiles.expand(shape)
        if quantiles.size(1) not in (1, shape[-1]):
            quantiles = quantiles[:, torch.arange(shape[-1], device=quantiles.device) % quantiles.size(1)]
        channels = quantiles.size(1)
        below = torch.randint(len(quantiles) - 1, (shape.numel() // channels, channels), device=quantiles.device)
        between = torch.rand_like(below, dtype=quantiles.dtype)
        return quantiles.gather(0, below).lerp(quantiles[1:].gather(0, below), between).reshape(shape)


def resampler_of(example: torch.Tensor) -> Resampler | None:
    """None unless its elements may be drawn one by one: it is no index, mask, probability or the like."""
    draw = None if example.is_meta else _redrawer(example.detach())
    return draw if isinstance(draw, Resampler) else None


def redrawer(examples: list[torch.Tensor], keep_integers: bool = False) -> Callable[[], list[torch.Tensor]]:
    """A function that draws the tensors of one call anew, from torch's generator."""
    if any(x.is_meta for x in examples):  # A build's trial call needs only their shapes.
        return lambda: examples
    integers = [x for x in examples if x.dim() == 1 and not (x.is_floating_point() or x.is_complex())]
    tied = {id(x) for pair in itertools.permutations(integers, 2) if _are_offsets_of(*pair) for x in pair}
    tied |= {id(x) for x in examples if keep_integers and not x.is_floating_point()}
    redraws, places = [x.detach if id(x) in tied else _redrawer(x) for x in examples], places_of(examples)
    device = examples[0].device if examples else torch.device("cpu")
    return lambda: laid_out([redraw().to(x.dtype) for redraw, x in zip(redraws, examples, strict=True)], places, device)


def _redrawer(example: torch.Tensor) -> Redraw:
    if example.numel() < 2:
        return lambda: example
    if example.dtype == torch.float4_e2m1fn_x2:
        packed = _rearranged(example.view(torch.uint8))
        return lambda: packed().view(example.dtype)
    if example.is_complex():
        parts = _redrawer(torch.view_as_real(example.resolve_conj()))
        return lambda: torch.view_as_complex(parts().contiguous())
    if not example.is_floating_point():
        return _rearranged(example)
    values = example.detach().to(torch.float64 if example.dtype == torch.float64 else torch.float32)
    masked = ~values.isfinite() | (values <= _MASKING_VALUE)
    if (masked | (values == values.round())).all():
        return _rearranged(values)
    if masked.any() and values[masked].nan_to_num().unique().numel() <= 2:
        others = Resampler(values[~masked])
        return lambda: values.masked_scatter(~masked, others())
    return _continuous(values)


def _rearranged(example: torch.Tensor) -> Redraw:
    """Indices, masks and lengths: whole slices change places, so ranges, sums and distinct values hold."""
    free = list(range(example.dim()))
    if _is_square(example) and example.unique().numel() <= 2:
        free = free[:-2]  # An attention mask: its pattern is the point.
    elif _is_sorted(example) or _is_sorted(example.flip(-1)):
        free = free[:-1]  # Offsets, positions, or padding at one end.
    if not free:
        return lambda: example
    dim = max(free, key=example.size)
    return lambda: example.index_select(dim, torch.randperm(example.size(dim), device=example.device))


def _continuous(example: torch.Tensor) -> Redraw:
    if _is_square(example) and torch.allclose(example, example.mT):
        return lambda: _rescaled_symmetric(example)
    draw = Resampler(example)
    if _is_square(example) and (example.equal(example.tril()) or example.equal(example.triu())):
        return lambda: example * (0.75 + 0.5 * torch.rand_like(example))
    if example.size(-1) > 1 and (example >= 0).all() and (example.sum(-1) - 1).abs().max() < 1e-2:
        return lambda: torch.nn.functional.normalize(draw() + 1e-20, p=1, dim=-1, eps=0)
    if example.numel() >= 5 and example.size(-1) > 1 and _is_sorted(example):
        return lambda: draw().sort(-1).values
    return draw


def _rescaled_symmetric(example: torch.Tensor) -> torch.Tensor:
    """D S D is as symmetric and as definite as S."""
    scale = 0.75 + 0.5 * torch.rand_like(example[..., :1])
    return example * (scale * scale.mT)


def _is_square(tensor: torch.Tensor) -> bool:
    return tensor.dim() >= 2 and tensor.size(-1) == tensor.size(-2) > 1


def _is_sorted(tensor: torch.Tensor) -> bool:
    return bool((tensor[..., 1:] >= tensor[..., :-1]).all())


def _are_offsets_of(offsets: torch.Tensor, lengths: torch.Tensor) -> bool:
    steps = offsets.long().diff()
    return len(offsets) > 1 and len(lengths) - len(steps) in (0, 1) and steps.equal(lengths[: len(steps)].long())
