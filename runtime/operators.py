"""The drop-in as a `torch.library` operator, so that `torch.compile` and `torch.export` keep the kernel.

The operator takes the inputs and the weights. When it runs, it makes the same choice between kernel and reference as
an eager call. A call that it cannot stand for, such as one that changes a cache, is traced through the reference.
"""

import hashlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .first_call import in_orders, order_of
from .guards.matching import Refusal
from .guards.modules import describe_module
from .guards.snapshot import Snapshot
from .stand_in import bare_copy
from .turns import LOCK

_TENSOR, _UNFIT = "<tensor>", "<unfit>"
_NAMESPACE = f"kernelloop_{hashlib.sha256(ascii((__name__, __file__)).encode()).hexdigest()[:12]}"
_NOT_AN_OPERATOR = Refusal(
    "torch.compile traces the reference for a call that takes an object, changes anything or needs gradients",
    "transformers compiles by itself for a static cache, unless generate gets disable_compile=True",
)
drop_ins: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
"""By their `number`."""


@dataclass
class _Site:
    """One way of calling one drop-in. The `call` has `_TENSOR` in place of each tensor."""

    drop_in: Any
    call: Any
    result: str = ""
    """Its layout, such as `(TN)` for a tensor and None. Empty until it is known to suit an operator."""
    orders: Any = None


_sites: dict[str, _Site] = {}


def traced(drop_in: Any, args: Any, kwargs: Any) -> Any:
    inputs: list[torch.Tensor] = []
    call, weights = _outline((args, kwargs), inputs), _weights_of(drop_in.model)
    needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in inputs + weights)
    if not needs_gradients and (site := _site_for(drop_in.number, call)):
        outputs = _operator(site, inputs, weights)
        if layout := _result_of(site):
            return _laid_out(layout, outputs)
    _note_traced(drop_in.number)
    return drop_in.reference(*args, **kwargs)


def _weights_of(model: Any) -> list[torch.Tensor]:
    return [*model.parameters(), *model.buffers()] if isinstance(model, torch.nn.Module) else []


def _outline(value: Any, tensors: list[torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return _TENSOR
    if type(value) in (tuple, list):
        return type(value)([_outline(item, tensors) for item in value])
    if type(value) is dict:
        return {key: _outline(item, tensors) for key, item in value.items()}
    return value if value is None or type(value) in (bool, int, float, str) else _UNFIT


def _filled(outline: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if type(outline) in (tuple, list):
        return type(outline)([_filled(item, tensors) for item in outline])
    if type(outline) is dict:
        return {key: _filled(item, tensors) for key, item in outline.items()}
    return next(tensors) if outline == _TENSOR else outline


def _layout_of(result: Any) -> str:
    """As text, which is all that dynamo takes for a constant."""
    if result is None or isinstance(result, torch.Tensor):
        return "N" if result is None else "T"
    opening, closing = {tuple: "()", list: "[]"}[type(result)]
    return opening + "".join(map(_layout_of, result)) + closing


def _laid_out(layout: str, tensors: list[torch.Tensor]) -> Any:
    open_lists: list[list[Any]] = [[]]
    remaining = iter(tensors)
    for mark in layout:
        if mark in "([":
            open_lists.append([])
        elif mark in ")]":
            items = open_lists.pop()
            open_lists[-1].append(tuple(items) if mark == ")" else items)
        else:
            open_lists[-1].append(next(remaining) if mark == "T" else None)
    return open_lists[0][0]


@torch.compiler.assume_constant_result
def _site_for(number: int, call: Any) -> str:
    """The same in each process, so that compiled code can be kept. It covers all that a graph could rely on."""
    if _UNFIT in tree_leaves(call) or _refusal_of(number):
        return ""
    site = hashlib.sha256(repr((number, describe_module(drop_ins[number].model), call)).encode()).hexdigest()[:20]
    _sites.setdefault(site, _Site(weakref.proxy(drop_ins[number]), call))
    return site


@torch.compiler.assume_constant_result
def _note_traced(number: int) -> bool:
    """It runs while the call is traced, and leaves nothing in the graph."""
    drop_ins[number].pass_on(_refusal_of(number) or _NOT_AN_OPERATOR)
    return True


def _refusal_of(number: int) -> Refusal | None:
    """`torch.export` has taken the weights' data away. The operator still refuses such a module when it runs."""
    drop_in = drop_ins[number]
    with LOCK:
        if any(isinstance(x, FakeTensor) for x in _weights_of(drop_in.model)):
            return drop_in.foreign_code()
        return match if isinstance(match := drop_in.knowledge().match, Refusal) else None


@torch.compiler.assume_constant_result
def _result_of(site: str) -> str:
    return _sites[site].result


def _run(site: str, inputs: list[torch.Tensor], weights: list[torch.Tensor]) -> list[torch.Tensor]:
    if (found := _sites.get(site)) is None:
        raise RuntimeError("This graph was traced in another process. Trace it here, or after restore(model).")
    if not found.result:
        return []
    args, kwargs = _filled(found.call, iter(inputs))
    with torch.no_grad():
        if [x.data_ptr() for x in weights] == [x.data_ptr() for x in _weights_of(found.drop_in.model)]:
            result = found.drop_in.serve(args, kwargs)
        else:  # The graph has been given weights of its own.
            result = _with_weights(found.drop_in.model, weights)(*args, **kwargs)
    outputs = [leaf for leaf in tree_leaves(result) if leaf is not None]
    given = {x.untyped_storage().data_ptr() for x in inputs}
    own = [x.clone() if x.storage_offset() or x.untyped_storage().data_ptr() in given else x for x in outputs]
    return in_orders(own, found.orders)


def _outputs_like(site: str, inputs: list[torch.Tensor], weights: list[torch.Tensor]) -> list[torch.Tensor]:
    """Runs the reference on the tracer's tensors, which hold no data."""
    found = _sites[site]
    args, kwargs = _filled(found.call, iter(inputs))
    try:
        model = _with_weights(found.drop_in.model, weights)
        before = Snapshot(model)
        with _RefuseWrites(inputs + weights) as watch:
            result = model(*args, **kwargs)
        layout, outputs = _layout_of(result), [leaf for leaf in tree_leaves(result) if leaf is not None]
    except Exception:
        return []
    places = [_place(x) for x in outputs]
    if not before.holds() or len({*places} - watch.places) < len(places):
        return []
    found.result, found.orders = layout, {at: order_of(x) for at, x in enumerate(outputs)}
    return [
        torch.empty_permuted(x.shape, found.orders[at], dtype=x.dtype, device=x.device) for at, x in enumerate(outputs)
    ]


def _with_weights(model: Any, weights: list[torch.Tensor]) -> Any:
    return bare_copy(model, dict(zip(map(id, _weights_of(model)), weights, strict=True)))


def _place(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


class _RefuseWrites(TorchDispatchMode):
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self.places = {*map(_place, tensors)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | (kwargs or {})
        written = [given.get(x.name) for x in func._schema.arguments if x.alias_info and x.alias_info.is_write]
        # This one writes to its running statistics without declaring it.
        written += [given.get("running_mean")] if given.get("training") else []
        if any(isinstance(x, torch.Tensor) and _place(x) in self.places for x in tree_leaves(written)):
            raise RuntimeError("it writes to an input or a weight")
        return func(*args, **(kwargs or {}))


# The kernel may draw random numbers, so two calls with the same inputs must stay two.
_library = torch.library.Library(_NAMESPACE, "FRAGMENT")
_library.define(
    "forward(str site, Tensor[] inputs, Tensor[] weights) -> Tensor[]", tags=[torch.Tag.nondeterministic_seeded]
)
_library.impl("forward", _run, "CompositeExplicitAutograd")
torch.library.register_fake(f"{_NAMESPACE}::forward", _outputs_like, lib=_library)
_operator = getattr(torch.ops, _NAMESPACE).forward.default
