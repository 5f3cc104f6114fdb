"""The form of a call of a whole model: which arguments it has and of what types, but not their sizes or contents."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..tensors.kinds import dtype_name
from .calls import leaf_form
from .modules import trainable_among

_DEVICES = ("cpu", "cuda")


def positional_names(signature: inspect.Signature | None) -> list[str]:
    """Those that a keyword can give too."""
    parameters = [*signature.parameters.values()] if signature else []
    if any(each.kind is each.POSITIONAL_ONLY for each in parameters):
        return []
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def named_arguments(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {names[at] if at < len(names) else f"argument {at + 1}": x for at, x in enumerate(args)} | kwargs


def call_form(model: torch.nn.Module, named: dict[str, Any]) -> dict[str, str]:
    """In words, by argument. It also has the state of autograd and autocast, where either is on."""
    trainable, autocast, _ = form_key(model.parameters(), named)
    form = {name: _text(_key_of(value)) for name, value in named.items() if value is not None}
    if trainable is not None:
        form["the gradient mode"] = f"on, with the trainable weights {leaf_form(f'{trainable} ')[-12:]}"
    if autocast:
        form["autocast"] = ", ".join(f"{dtype_name(dtype)} on {device}" for device, dtype in autocast)
    return form


def form_key(parameters: Iterable[torch.Tensor], named: dict[str, Any]) -> tuple[str | None, Any, Any]:
    """Quicker than the form. Calls with equal keys have equal forms."""
    trainable = trainable_among(parameters) if torch.is_grad_enabled() else ""
    autocast = (*((x, torch.get_autocast_dtype(x)) for x in _DEVICES if torch.is_autocast_enabled(x)),)
    return trainable if "1" in trainable else None, autocast, (*named, *map(_key_of, named.values()))


def _key_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        kind = torch.Tensor if type(value) is torch.nn.Parameter else type(value)
        # As with a number, whether a count comes as an integer or a float makes no other form.
        return (
            kind,
            value.dtype if value.dim() else None,
            value.dim(),
            "cuda" if value.is_cuda else value.device.type,  # To name a device's type is slow.
            value.requires_grad and torch.is_grad_enabled(),
        )
    if value is None or type(value) is bool:
        return repr(value)
    if isinstance(value, dict):
        return dict, *((repr(key), _key_of(item)) for key, item in value.items())
    if isinstance(value, tuple | list):
        return list, *dict.fromkeys(("", _key_of(item)) for item in value)
    return leaf_form(value) if isinstance(value, str) else f"of the type {type(value).__name__}"


def _text(key: Any) -> str:
    if isinstance(key, str):
        return key
    if key[0] in (dict, list):
        return f"a {key[0].__name__} of ({'; '.join(f'{name} {_text(item)}'.strip() for name, item in key[1:])})"
    kind, dtype, dimensions, device, requires_grad = key
    notes = " that requires a gradient" if requires_grad else ""
    of = f" of {dtype_name(dtype)}" if dtype else ""
    return f"a {dimensions}-dimensional {kind.__name__}{of} on {device}{notes}"
