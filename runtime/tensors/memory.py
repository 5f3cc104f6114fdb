"""Tensors as views of blocks of memory, so that a copy keeps their strides, offsets and overlaps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .kinds import DTYPES, dense_parts, dtype_name, from_parts, sparse_form

Conversion = Callable[[torch.Tensor], torch.Tensor]


class View(NamedTuple):
    block: int
    dtype: str | None
    """None for that of the block."""
    offset: int
    shape: list[int]
    stride: list[int]
    conjugated: bool
    negated: bool


class Form(NamedTuple):
    """One tensor, apart from its memory. It survives JSON."""

    views: list[View]
    sparse: tuple[str, list[int], bool] | None
    requires_grad: bool
    is_parameter: bool


def span(tensor: torch.Tensor) -> int:
    """How many elements of its storage a tensor reaches over."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def writable(tensor: torch.Tensor, like: torch.Tensor | None = None) -> torch.Tensor:
    """Less the repeats of each dimension that is expanded in `like`, or in itself. torch refuses to write to those."""
    strides = (tensor if like is None else like).stride()
    return tensor[tuple(slice(None) if stride else slice(1) for stride in strides)]


def same_view(one: torch.Tensor, other: torch.Tensor) -> bool:
    def place(tensor: torch.Tensor) -> list[tuple[Any, ...]]:
        return [
            (part.data_ptr(), part.dtype, part.shape, part.stride(), part.is_conj()) for part in dense_parts(tensor)
        ]

    return place(one) == place(other)


def storages_of(tensor: torch.Tensor) -> set[int]:
    return {part.untyped_storage().data_ptr() for part in dense_parts(tensor)}


def take_apart(tensors: Sequence[torch.Tensor], *, typed: bool = False) -> tuple[list[torch.Tensor], list[Form]]:
    """A block runs from the start of a storage to the end of its last view: bytes, or if `typed`, its elements."""
    groups: dict[object, tuple[int, list[torch.Tensor]]] = {}

    def view_of(part: torch.Tensor) -> View:
        block, members = groups.setdefault((part.untyped_storage()._cdata, typed and part.dtype), (len(groups), []))
        members.append(part)
        dtype = None if typed else dtype_name(part.dtype)
        return View(
            block, dtype, int(part.storage_offset()), [*part.shape], [*part.stride()], part.is_conj(), part.is_neg()
        )

    forms = [
        Form([*map(view_of, dense_parts(x))], sparse_form(x), x.requires_grad, isinstance(x, torch.nn.Parameter))
        for x in tensors
    ]
    return [_block_of(members, typed) for _, members in groups.values()], forms


def put_together(blocks: Sequence[torch.Tensor], forms: Sequence[Form]) -> list[torch.Tensor]:
    """Each block must begin its own storage."""
    made = []
    for views, sparse, requires_grad, is_parameter in forms:
        tensor = from_parts([_view_in(blocks, View(*view)) for view in views], sparse, check=False)
        made.append(torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad))
    return made


def copies_of(tensors: Sequence[torch.Tensor], convert: Conversion | None = None) -> list[torch.Tensor]:
    blocks, forms = take_apart(tensors, typed=convert is not None)
    converted = [convert(block) if convert else block for block in blocks]
    return put_together([new.clone() if new is old else new for new, old in zip(converted, blocks, strict=True)], forms)


def _block_of(members: list[torch.Tensor], typed: bool) -> torch.Tensor:
    first = members[0]
    dtype = first.dtype if typed else torch.uint8
    end = max(part.numel() and (int(part.storage_offset()) + span(part)) * part.element_size() for part in members)
    return _on_storage_of(first, dtype, 0, [end // dtype.itemsize], [1])


def _view_in(blocks: Sequence[torch.Tensor], view: View) -> torch.Tensor:
    block = blocks[view.block]
    tensor = _on_storage_of(
        block, DTYPES[view.dtype] if view.dtype else block.dtype, view.offset, view.shape, view.stride
    )
    tensor = tensor.conj() if view.conjugated else tensor
    return torch._neg_view(tensor) if view.negated else tensor


def _on_storage_of(
    holder: torch.Tensor, dtype: torch.dtype, offset: int, shape: list[int], stride: list[int]
) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device=holder.device)
    return tensor.set_(holder.untyped_storage(), offset, shape, stride)  # pyright: ignore
