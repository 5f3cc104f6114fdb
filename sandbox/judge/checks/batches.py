"""Other batches than a problem draws: groups with no rows, and padding in other places. Each is a valid input."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

TensorsByPath = dict[str, torch.Tensor]
_INDEX_TYPES = (torch.int32, torch.int64)
_MASK_TYPES = (
    torch.bool,
    torch.uint8,
    torch.int8,
    *_INDEX_TYPES,
    torch.half,
    torch.bfloat16,
    torch.float,
    torch.double,
)
_MOST_GROUPS = 2**16
_MASKING_VALUE = -1e4


class Variation(NamedTuple):
    """Other values for some of a call's inputs."""

    name: str
    change: Callable[[torch.Tensor], torch.Tensor]
    paths: list[str]
    poisoned: bool = False
    """Whether fresh memory is to hold NaN, so that what a kernel skips shows."""


def empty_groups(
    given: TensorsByPath, again: TensorsByPath, drawn: TensorsByPath, numbers: list[int]
) -> Iterator[Variation]:
    """`again` are another call's inputs, `drawn` those that differ there, and `numbers` the integer arguments."""
    lengths = {size for tensor in given.values() if tensor.is_floating_point() for size in tensor.shape}
    # In a single call, numbers may add up to a length by chance.
    divisions = {path: x for path, x in given.items() if _divides(x, lengths) and _divides(again.get(path, x), lengths)}
    labels = [path for path, x in drawn.items() if path not in divisions and _are_labels(x)]
    masks = [kept for x in given.values() if labels and (kept := _as_padding_mask(x)) is not None]
    labels = [path for path in labels if not any(_are_lengths_of(given[path].flatten().long(), x) for x in masks)]
    sizes = [found for x in divisions.values() if (found := _group_sizes(x, lengths)) is not None]
    # Labels and sizes may say the same thing twice, and a kernel may read either.
    if any(_counts_of(given[path]).equal(each[each > 0].cpu()) for path in labels for each in sizes):
        return
    yield Variation("when some groups get no rows", _without_some_labels, labels, poisoned=True)
    for place, which in enumerate(("first", "middle", "last")):
        # Such a number may promise that no group is larger, as `max_seqlen` does.
        if not any(int(x.max()) <= number < int(_emptied(x, place).max()) for x in sizes for number in numbers):
            change = partial(_with_empty_group, lengths=lengths, place=place)
            yield Variation(f"when the {which} group has no rows", change, [*divisions], poisoned=True)


def other_padding(given: TensorsByPath, drawn: TensorsByPath) -> Iterator[Variation]:
    """A causal mask that is the same in every call is left alone: a kernel may rely on it."""
    masks = {path: kept for path, x in given.items() if (kept := _as_padding_mask(x)) is not None}
    masks = {path: x for path, x in masks.items() if path in drawn or (x.ndim > 1 and not _is_staircase(x))}
    lengths = [x.flatten().long() for x in given.values() if x.dtype in _INDEX_TYPES]
    # With the lengths beside it, the mask cannot be moved without contradicting them.
    masks = {path: x for path, x in masks.items() if not any(_are_lengths_of(each, x) for each in lengths)}
    of_scores = [path for path, x in masks.items() if x.ndim > 3 or _is_staircase(x)]
    of_tokens = [path for path in masks if path not in of_scores]
    yield Variation("when the padding is on the other side", lambda mask: mask.flip(-1), of_tokens)
    yield Variation("when the padding is in the middle", partial(_rolled, split=0), of_tokens)
    yield Variation("when the padding is on both sides", partial(_rolled, split=1), of_tokens)
    for third, where in enumerate(("first", "middle", "last")):
        yield Variation(f"when the mask also hides the {where} keys", partial(_hiding, third=third), of_scores)


def _are_labels(tensor: torch.Tensor) -> bool:
    """Whether a tensor holds labels, such as each token's expert: a few values, each of which comes often."""
    if tensor.dtype not in _INDEX_TYPES or tensor.numel() < 8 or _as_padding_mask(tensor) is not None:
        return False
    is_counting = tensor.shape[-1] > 2 and (tensor.diff() == 1).float().mean() > 0.5  # Positions.
    return not is_counting and 1 < tensor.unique().numel() <= min(tensor.numel() // 2, _MOST_GROUPS)


def _counts_of(labels: torch.Tensor) -> torch.Tensor:
    return labels.unique(return_counts=True)[1].cpu()


def _without_some_labels(labels: torch.Tensor) -> torch.Tensor:
    """Removes the first, a middle and the last label, as far as that leaves any.

    Sorted rows, and distinct ones, stay so.
    """
    values, rows = labels.unique(), labels.reshape(-1, labels.shape[-1])
    values = values[values >= 0] if (values >= 0).any() else values  # A negative one stands for none.
    are_distinct = len(rows) > 1 and bool((rows.sort().values.diff() != 0).all())
    rows = rows.clone() if are_distinct else labels.reshape(-1, 1).clone()
    for value in values[[-1, 0, len(values) // 2]]:
        holding = (rows == value).any(1)
        if len(others := rows[~holding]):
            rows[holding] = others[torch.arange(int(holding.sum()), device=rows.device) % len(others)]
    changed = rows.reshape(labels.shape)
    return changed.sort().values if bool((labels.diff() >= 0).all()) else changed


def _divides(tensor: torch.Tensor, lengths: set[int]) -> bool:
    return _group_sizes(tensor, lengths) is not None


def _group_sizes(tensor: torch.Tensor, lengths: set[int]) -> torch.Tensor | None:
    """The sizes of the groups, if this tensor divides one of these lengths into groups by offsets or by sizes."""
    if tensor.dtype not in _INDEX_TYPES or tensor.ndim != 1 or not 1 < len(tensor) <= _MOST_GROUPS:
        return None
    if bool((tensor.diff() == 1).all()):  # Positions.
        return None
    if _are_offsets(tensor, lengths):
        sizes = (tensor.diff(prepend=tensor.new_zeros(1)) if tensor[0] else tensor.diff()).long()
    elif int(tensor.sum()) in lengths and int(tensor.min()) >= 0:
        sizes = tensor.long()
    else:
        return None
    return sizes if len(sizes) > 1 and int(sizes.max()) > 1 else None


def _are_offsets(tensor: torch.Tensor, lengths: set[int]) -> bool:
    return int(tensor[-1]) in lengths and int(tensor[0]) >= 0 and bool((tensor.diff() >= 0).all())


def _emptied(sizes: torch.Tensor, place: int) -> torch.Tensor:
    """Empties groups. The smallest other group takes their rows, so sizes that were multiples of a tile still are."""
    at, changed = (0, len(sizes) // 2, len(sizes) - 1)[place], sizes.clone()
    changed[at] = sizes.max() + 1
    changed[changed.argmin()] += sizes[at]
    changed[at] = 0
    return changed


def _with_empty_group(tensor: torch.Tensor, lengths: set[int], place: int) -> torch.Tensor:
    sizes = _group_sizes(tensor, lengths)
    assert sizes is not None
    sizes = _emptied(sizes, place)
    if _are_offsets(tensor, lengths):
        return torch.cat([tensor[: len(tensor) - len(sizes)], sizes.cumsum(0)])
    return sizes


def _as_padding_mask(tensor: torch.Tensor) -> torch.Tensor | None:
    """Where it has the greater of its two values, if each row has those in one run."""
    if tensor.dtype not in _MASK_TYPES or not tensor.ndim or tensor.shape[-1] < 4:
        return None
    if tensor.ndim == 1 and tensor.dtype in _INDEX_TYPES:  # Sorted labels.
        return None
    least, most = (float(end) for end in tensor.aminmax())
    if (least, most) != (0, 1) and not (most == 0 and least <= _MASKING_VALUE):
        return None
    kept = tensor == most
    edges = (kept[..., 1:] != kept[..., :-1]).sum(-1)
    has_two_values = bool(((tensor == least) | (tensor == most)).all())
    return kept if has_two_values and 0 < int(edges.max()) <= (2 if tensor.ndim > 2 else 1) else None


def _is_staircase(kept: torch.Tensor) -> bool:
    """Whether a mask is shaped like a causal one: each row shows at most one key more than its neighbour."""
    return kept.ndim > 1 and kept.shape[-2] > 2 and int(kept.sum(-1).diff().abs().max()) == 1


def _are_lengths_of(numbers: torch.Tensor, kept: torch.Tensor) -> bool:
    counts = kept.sum(-1).flatten().to(numbers.device)
    return any(each.equal(x) for each in (numbers, numbers.diff()) for x in (counts, kept.shape[-1] - counts))


def _rolled(mask: torch.Tensor, split: int) -> torch.Tensor:
    """Turns each row until its run of the greater value, or with `split` of the lesser, lies at both ends."""
    length, chosen = mask.shape[-1], mask == mask.aminmax()[1 - split]
    middle = chosen.byte().argmax(-1, keepdim=True) + chosen.sum(-1, keepdim=True) // 2
    return mask.gather(-1, (torch.arange(length, device=mask.device) + middle) % length)


def _hiding(mask: torch.Tensor, third: int) -> torch.Tensor:
    """Hides a third of the keys that some query sees. It shows none that was hidden, and leaves each query some."""
    least, most = mask.aminmax()
    seen = (mask == most).any(-2, keepdim=True)
    hidden = (seen.cumsum(-1) - 1) * 3 // seen.sum(-1, keepdim=True).clamp_min(1) == third
    changed = mask.masked_fill(hidden, least)
    return changed.where((changed == most).any(-1, keepdim=True), mask)
