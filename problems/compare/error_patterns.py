"""Puts into words where an output is wrong, since the place usually names the bug."""

import torch

from ..findings import OutputError
from .elements import Target, count_true, wrong_elements

_PICTURE = (32, 64)
_LARGEST_STUDIED = 2**28
_TILES = [2**power for power in range(1, 13)]


def with_pattern(error: OutputError, got: torch.Tensor, target: Target) -> OutputError:
    wrong = wrong_elements(got, target)
    notes = [_place(wrong)]
    if got.numel() <= _LARGEST_STUDIED and got.is_floating_point():
        given, wanted = (x.float() if x.element_size() == 1 else x for x in (got, target.truth))
        notes += [_transposed(got, target), _values(given[wrong].double(), wanted[wrong].double(), got.dtype)]
    pattern = " ".join(note for note in notes if note) or None
    return error.model_copy(update={"pattern": pattern, "picture": _picture(wrong)})


def error_text(error: OutputError) -> str:
    total = torch.Size(error.shape).numel()
    return (
        f"{error.output} is wrong in {error.wrong:,} of {total:,} elements. The worst is at {error.index}: "
        f"got {error.value_texts[0]}, expected {error.value_texts[1]}"
        + (f" (error {error.error:.3g}, bound {error.bound:.3g})." if error.bound else ".")
        + (f" {error.pattern}" if error.pattern else "")
    )


def _place(wrong: torch.Tensor) -> str | None:
    notes = []
    for axis, length in enumerate(wrong.shape):
        others = tuple(other for other in range(wrong.ndim) if other != axis)
        hit = wrong.any(dim=others) if others else wrong
        first, last = int(hit.byte().argmax()), length - 1 - int(hit.flip(0).byte().argmax())
        count, span = count_true(hit), last - first + 1
        where = f" of dimension {axis}" if others else ""
        if count < span and (periodic := _in_every_tile(hit, count, where)):
            notes.append(periodic)
        elif span == length:
            if count == 2 < length - 2:
                notes.append(f"the first and last index{where}")
        elif span > 0.9 * length and count < span:
            continue
        elif count == 1:
            notes.append(f"index {first}{where}")
        elif count > 0.4 * span and last == length - 1:
            notes.append(f"the tail: the last {span:,} of {length:,} indices{where}")
        elif count > 0.4 * span:
            notes.append(f"indices {first:,} to {last:,} of {length:,}{where}")
    return f"The errors lie only at {'; '.join(notes)}." if notes else None


def _in_every_tile(hit: torch.Tensor, count: int, where: str) -> str | None:
    """Errors that recur at the same few places of each tile, as when some lanes or threads are left out."""
    for tile in _TILES if len(hit) <= _LARGEST_STUDIED else []:
        if (tiles := len(hit) // tile) < 4:
            break
        padded = torch.cat([hit, hit.new_zeros(-len(hit) % tile)])
        offsets = padded.reshape(-1, tile).any(dim=0).nonzero().flatten().tolist()
        in_one_piece = offsets[-1] - offsets[0] + 1 == len(offsets)
        if in_one_piece and len(offsets) < tile and count >= 0.9 * tiles * len(offsets):
            places = f"offset {offsets[0]}" if len(offsets) == 1 else f"offsets {offsets[0]} to {offsets[-1]}"
            return f"{places} in every {tile} indices{where}"
    return None


def _transposed(got: torch.Tensor, target: Target) -> str | None:
    if got.ndim < 2 or min(got.shape[-2:]) < 2:
        return None
    flipped = got.reshape(*got.shape[:-2], got.shape[-1], got.shape[-2]).mT
    return None if wrong_elements(flipped, target).any() else "The values are right, but transposed."


def _values(got: torch.Tensor, truth: torch.Tensor, dtype: torch.dtype) -> str | None:
    if (got.isfinite() != truth.isfinite()).all():
        if truth.isfinite().all():
            return "They are NaN or inf where the reference is finite: look for overflow, or a read past an input."
        return "The reference has NaN or inf there."
    if (got == 0).all():
        return "They are all zero."
    if (got == 0).float().mean() > 0.9:
        return "Nearly all of them are zero."
    if got.numel() < 8:
        return None
    difference, ratio = got - truth, got / truth
    if ((ratio - ratio.median()).abs() < 0.05 * abs(ratio.median() - 1)).float().mean() > 0.9:
        return f"They are {ratio.median():.5g} times the expected values."
    if difference.std() < 0.02 * difference.mean().abs():
        return f"They are off by a constant, {difference.mean():.4g}."
    if dtype in (torch.float32, torch.float64) and difference.norm() < 0.02 * truth.norm():
        return "The errors are small: look for fp16, bf16 or TF32 inside, a rough approximation, or a missing epsilon."
    return None


def _picture(wrong: torch.Tensor) -> list[list[float]] | None:
    if wrong.numel() > _LARGEST_STUDIED:
        return None
    grid = wrong.reshape(-1, wrong.shape[-1] if wrong.ndim else 1).float()
    cells = (min(grid.shape[0], _PICTURE[0]), min(grid.shape[1], _PICTURE[1]))
    shares = torch.nn.functional.adaptive_avg_pool2d(grid[None], cells)[0].tolist()
    return [[max(round(share, 3), 0.001) if share else 0.0 for share in row] for row in shares]
