"""Hands a model its images with the channels last, which is the order that a GPU's convolutions work in."""

from collections.abc import Callable
from typing import Any

import torch

from .replay import call_on_copies
from .tensors.tree import flatten, objects_among, with_parts


def is_image(value: Any) -> bool:
    """With its channels first."""
    return type(value) is torch.Tensor and value.dim() == 4 and value.is_floating_point() and value.is_contiguous()


def with_channels_last(forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Only for a form of call that was seen to return contiguous tensors, which this then does too."""
    if torch.is_grad_enabled() or not any(map(is_image, (*args, *kwargs.values()))):
        return forward(*args, **kwargs)
    try:
        output = call_on_copies(forward, args, kwargs, _reordered)
    except RuntimeError as error:  # A `view` may suit the other order at some sizes only, such as a batch of one.
        if "view size is not compatible" not in str(error) or objects_among(args, kwargs):
            raise
        return forward(*args, **kwargs)
    parts = flatten(output, outside=(*map(id, objects_among(args, kwargs)),))
    if all(x.is_contiguous() for x in parts if isinstance(x, torch.Tensor)):
        return output
    return with_parts(output, (x.contiguous() if isinstance(x, torch.Tensor) else x for x in parts))


def _reordered(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.channels_last) if is_image(tensor) else tensor
