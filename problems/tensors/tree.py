"""Nested values: tensors and plain values inside tuples, lists and dicts."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ..task import Inputs


def leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, such as `output[0]['mean']`."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{path}[{key!r}]")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    else:
        yield path, value


def tensors(value: Any, path: str = "") -> dict[str, torch.Tensor]:
    return {name: leaf for name, leaf in leaves(value, path) if isinstance(leaf, torch.Tensor)}


def input_tensors(inputs: Inputs) -> dict[str, torch.Tensor]:
    return tensors(inputs.args, "input") | tensors(inputs.kwargs, "input")


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_tensors(change, item) for item in value]
        if hasattr(value, "_fields"):
            return type(value)(*items)
        return items if isinstance(value, list) else tuple(items)
    return value


def span(tensor: torch.Tensor) -> int:
    """How many elements of its storage a tensor reaches over."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def flat_span(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided((span(tensor),), (1,))


def clone_tensors(value: Any, convert: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach) -> Any:
    """A copy that keeps strides, and keeps a tensor that appears twice as one."""
    copies: dict[int, torch.Tensor] = {}

    def clone(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in copies:
            flat = convert(flat_span(tensor))
            flat = flat.clone() if flat.dtype == tensor.dtype else flat
            copies[id(tensor)] = flat.as_strided(tensor.shape, tensor.stride()).requires_grad_(tensor.requires_grad)
        return copies[id(tensor)]

    return map_tensors(clone, value)


def byte_count(value: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors(value).values())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{dtype_name(value.dtype)}{list(value.shape)}"
    return repr(value)[:80]
