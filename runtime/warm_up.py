"""Outlines of calls, from which a package makes calls of its own to compile and capture ahead of the first request.

An outline is JSON. It has types, sizes and strides, and nothing of a tensor's contents.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from .generators import at_states, torch_generators
from .guards.calls import leaf_form
from .manifest import WarmUpCall
from .tensors.kinds import dtype_name, is_strided
from .tensors.tree import attributes


class NoOutline(Exception):
    """The call trains, or holds what cannot be made again, or a text that may be private."""


def outline_of_call(args: Any, kwargs: dict[str, Any]) -> WarmUpCall:
    if torch.is_grad_enabled():
        raise NoOutline("a made-up step would leave gradients")
    autocast = {x: dtype_name(torch.get_autocast_dtype(x)) for x in ("cpu", "cuda") if torch.is_autocast_enabled(x)}
    return {"arguments": _outline([[*args], kwargs], 0), "autocast": autocast}


def make_call(forward: Callable[..., Any], call: WarmUpCall, device: torch.device) -> None:
    """On made-up tensors. It leaves torch's generators as they were."""
    with ExitStack() as stack:
        stack.enter_context(at_states(torch_generators(device.index)))
        stack.enter_context(torch.no_grad())
        for kind, dtype in call["autocast"].items():
            stack.enter_context(torch.autocast(kind, getattr(torch, dtype)))
        args, kwargs = _made(call["arguments"], device)
        forward(*args, **kwargs)


def _outline(value: Any, depth: int) -> Any:
    def items(held: dict[Any, Any]) -> list[Any]:
        return [[_outline(key, depth + 1), _outline(item, depth + 1)] for key, item in held.items()]

    def fields() -> list[Any]:
        """Their names are code, and so never private."""
        return [[name, _outline(item, depth + 1)] for name, item in vars(value).items()]

    if type(value) in (type(None), bool, int, float) or (type(value) is str and leaf_form(value) == repr(value)):
        return value
    if type(value) is torch.Tensor and is_strided(value):
        # An index of 0 or 1 is nearly always valid, and a mask of ones hides nothing.
        fill = (
            None if value.is_floating_point() or value.is_complex() else int(value.numel() and bool((value > 0).any()))
        )
        facts = [dtype_name(value.dtype), [*value.shape], [*value.stride()], value.is_cuda, fill]
        return {"tensor": facts, "attributes": fields()}
    if type(value) in (tuple, list) and depth < 12:
        runs = itertools.groupby(_outline(item, depth + 1) for item in value)
        return {type(value).__name__: [[len([*run]), item] for item, run in runs]}
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    if isinstance(value, torch.device):
        return {"is_cuda": value.type == "cuda"}
    if isinstance(value, type):
        return {"class": [value.__module__, value.__qualname__]}
    if isinstance(value, dict) and depth < 12:
        return {"mapping": _outline(type(value), depth), "items": items(value)}
    if hasattr(value, "__dict__") and attributes(value) and not isinstance(value, torch.nn.Module) and depth < 12:
        return {"object": _outline(type(value), depth), "attributes": fields()}
    raise NoOutline(type(value).__name__)


def _made(outline: Any, device: torch.device) -> Any:
    def items(name: str) -> dict[Any, Any]:
        return {_made(key, device): _made(item, device) for key, item in outline[name]}

    match outline:
        case {"tensor": [dtype, shape, strides, is_cuda, fill]}:
            count = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
            where = device if is_cuda else "cpu"
            values = torch.rand(count, device=where) if fill is None else torch.full((count,), fill, device=where)
            made = values.to(getattr(torch, dtype)).as_strided(shape, strides).detach()
        case {"object": kind}:
            made = object.__new__(_made(kind, device))
        case {"tuple": runs} | {"list": runs}:
            return (tuple if "tuple" in outline else list)(_made(x, device) for count, x in runs for _ in range(count))
        case {"mapping": kind}:
            return items("items") if (kind := _made(kind, device)) is dict else kind(**items("items"))
        case {"dtype": name}:
            return getattr(torch, name)
        case {"is_cuda": is_cuda}:
            return device if is_cuda else torch.device("cpu")
        case {"class": [module, name]}:
            return functools.reduce(getattr, name.split("."), sys.modules[module])
        case _:
            return outline
    vars(made).update(items("attributes"))
    return made
