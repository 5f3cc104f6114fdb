"""Puts something in the place of one instance's `forward`, and takes it out again.

Stand-ins from several packages can lie on one module, so they know each other by their attributes and not by class.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any, Self

import torch

_INSTALLED = "_kernelloop_stand_ins"
"""Lists a module's stand-ins, also those that other code has wrapped since."""
_REPLICATE = "_replicate_for_data_parallel"
OWN_ATTRIBUTES = (_INSTALLED, _REPLICATE)


class StandIn:
    is_stand_in = True

    def __init__(self, model: Any, package: Path | None) -> None:
        self.model, self.package = model, package
        self.previous: Callable[..., Any] | None = None
        """The instance's own `forward` before this one. None if it used its class's."""
        self.is_removed = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the `forward` that the module had."""
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        if isinstance(self.model, torch.nn.Module):
            return type(self.model).forward(self.model, *args, **kwargs)
        return self.model(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature | None:
        """Libraries look at which arguments a `forward` takes."""
        is_module = isinstance(self.model, torch.nn.Module)
        own = type(self.model).forward.__get__(self.model) if is_module else self.model
        with suppress(ValueError, TypeError):
            return inspect.signature(self.previous or own)
        return None

    @property
    def __code__(self) -> CodeType:
        """Some look at this instead, as Dynamo does for an FX graph's."""
        return (self.previous or type(self.model).forward).__code__

    def install(self, *, as_forward: bool = True) -> Self:
        own = vars(self.model)
        own[_INSTALLED] = (*own.get(_INSTALLED, ()), self)
        own[_REPLICATE] = functools.partial(_replica_of, self.model)
        if as_forward:
            self.previous, own["forward"] = own.get("forward"), self
        return self

    def remove(self) -> None:
        """If other code has wrapped it since, that wrapper stays, and this passes its calls on."""
        own, self.is_removed = vars(self.model), True
        own[_INSTALLED] = tuple(each for each in own[_INSTALLED] if each is not self)
        for other in own[_INSTALLED]:
            if other.previous is self:
                other.previous = self.previous
        if own.get("forward") is self:
            _set_forward(self.model, self.previous)
        if not own[_INSTALLED]:
            del own[_INSTALLED], own[_REPLICATE]


def stand_ins_of(module: torch.nn.Module) -> tuple[Any, ...]:
    return vars(module).get(_INSTALLED, ())


def beneath_stand_ins(forward: Any) -> Any:
    while is_stand_in(forward):
        forward = forward.previous
    return forward


def bare_copy(model: Any, shared: dict[int, Any]) -> Any:
    """A copy without stand-ins, and with the `shared` tensors, by id, in place of its own.

    What is on the module itself runs around a stand-in, so its hooks and its own `forward` are left out too.
    """
    if not isinstance(model, torch.nn.Module):
        return model
    top = copy.copy(model)
    for name in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"):
        vars(top)[name] = type(vars(top)[name])()
    vars(top).pop("forward", None)
    ours = [vars(x)[name] for x in model.modules() for name in OWN_ATTRIBUTES if name in vars(x)]
    ours += [each for module in model.modules() for each in stand_ins_of(module)]
    bare = copy.deepcopy(top, dict.fromkeys(map(id, ours)) | shared)
    for module in bare.modules():
        _strip(module)
    return bare


def _replica_of(module: torch.nn.Module) -> torch.nn.Module:
    """`DataParallel` copies attributes, and a stand-in would stay bound to the original and its weights."""
    return _strip(getattr(type(module), _REPLICATE)(module))


def _strip(module: torch.nn.Module) -> torch.nn.Module:
    _set_forward(module, beneath_stand_ins(vars(module).get("forward")))
    for name in OWN_ATTRIBUTES:
        vars(module).pop(name, None)
    return module


def _set_forward(module: torch.nn.Module, forward: Any) -> None:
    if forward is None:
        vars(module).pop("forward", None)
    else:
        vars(module)["forward"] = forward


def is_stand_in(value: Any) -> bool:
    """Of any package, each of which has its own classes."""
    return getattr(type(value), "is_stand_in", False)
