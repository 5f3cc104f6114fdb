"""Where tensors lie in memory: their strides and alignment, and which of them overlap."""

from collections.abc import Sequence

import torch

MemoryPlace = tuple[int, int, list[int], bool]
"""The number of a block of memory, the offset and the strides in it, and the conjugate bit."""

_ALIGNMENT = 512


def places_of(tensors: Sequence[torch.Tensor]) -> list[MemoryPlace]:
    """Memory before the first view of a block is left out, as far as that keeps the alignment."""
    starts: dict[object, int] = {}
    keys = [(x.untyped_storage()._cdata, x.dtype) for x in tensors]
    for key, x in zip(keys, tensors, strict=True):
        start = int(x.storage_offset()) // _ALIGNMENT * _ALIGNMENT
        starts[key] = min(start, starts.get(key, start))
    numbers = {key: number for number, key in enumerate(starts)}
    return [
        (numbers[key], int(x.storage_offset()) - starts[key], [*x.stride()], x.is_conj())
        for key, x in zip(keys, tensors, strict=True)
    ]


def laid_out(values: Sequence[torch.Tensor], places: Sequence[MemoryPlace], device: torch.device) -> list[torch.Tensor]:
    """New tensors with these values. Where two overlap, the later one's stand."""
    sizes: dict[int, int] = {}
    for x, (block, offset, strides, _) in zip(values, places, strict=True):
        end = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(x.shape, strides, strict=True))
        sizes[block] = max(sizes.get(block, 0), end * x.element_size())
    blocks = {
        block: torch.zeros(size, dtype=torch.uint8, device=device).untyped_storage() for block, size in sizes.items()
    }
    tensors = []
    for x, (block, offset, strides, conjugated) in zip(values, places, strict=True):
        tensor = torch.empty(0, dtype=x.dtype, device=device).set_(blocks[block], offset, x.shape, strides)  # pyright: ignore
        tensors.append(tensor := tensor.conj() if conjugated else tensor)
        unexpanded = tuple(slice(None) if stride else slice(1) for stride in strides)
        tensor[unexpanded].copy_(x[unexpanded])
    return tensors
