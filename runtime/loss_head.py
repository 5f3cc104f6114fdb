"""A loss head that never holds all the logits.

The last linear layer returns logits that are not computed yet. If the model hands them to `cross_entropy`, the loss and
its gradients are made from a few rows at a time. Any other use of them computes them whole, as the plain layer does.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_map_only

from .chunked_loss import Epilogue, LossSettings, chunked_cross_entropy, gradients_through, with_epilogue
from .gradients import require_unchanged
from .stand_in import StandIn

_METADATA = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "layout", "is_cuda", "requires_grad"}
_METADATA |= {"is_floating_point", "is_complex", "__len__"}
_CASTS, _RESHAPES = {"float", "to", "contiguous"}, {"view", "reshape", "flatten", "__getitem__"}
_SCALINGS = {"mul": "mul", "__mul__": "mul", "__rmul__": "mul", "div": "div", "__truediv__": "div"}
_FUSED_DTYPES = (torch.bfloat16, torch.float32, torch.float64)
"""In fp16, gradients are in range only after the loss has been scaled."""


@dataclass
class HeadCall:
    """One call of the model, while it is underway."""

    chunk_function: Callable[..., Any]
    is_open: bool = True
    fused_logits: list[int] = field(default_factory=list)
    """How many each fused loss stood for."""
    aliases: list[torch.Tensor] = field(default_factory=list)
    """Those `copies` that still share a weight's memory. They are copied last, when the chunks' memory is free."""


@dataclass(frozen=True)
class _Source:
    """All that some logits follow from."""

    call: HeadCall
    hidden: torch.Tensor
    weights: tuple[torch.Tensor, torch.Tensor | None]
    copies: tuple[torch.Tensor, torch.Tensor | None]
    """The weights as they were, in the type of the product. The caller may read logits after an optimizer's step."""
    epilogue: Epilogue = ()

    def logits(self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        dtype = self.copies[0].dtype
        with torch.autocast(hidden.device.type, enabled=False):
            product = F.linear(hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
            return with_epilogue(product, self.epilogue)

    def cross_entropy(self, target: Any, weight: Any = None, **given: Any) -> torch.Tensor | None:
        """None for a loss that is not fused."""
        is_plain = weight is None and given.pop("size_average", None) is None and given.pop("reduce", None) is None
        has_indices = type(target) is torch.Tensor and target.dtype == torch.int64
        if not (is_plain and has_indices and self.hidden.dim() == 2 and target.shape == self.hidden.shape[:1]):
            return None
        if given.get("reduction", "mean") not in ("mean", "sum") or not target.numel():
            return None
        self.call.fused_logits.append(len(target) * self.shape[-1])
        settings = LossSettings(self.epilogue, **given)
        loss = chunked_cross_entropy(self.hidden, self.weights, self.copies, target, settings, self.call.chunk_function)
        return loss if torch.is_autocast_enabled(self.hidden.device.type) else loss.to(self.dtype)

    @property
    def dtype(self) -> torch.dtype:
        return next((value for name, value in reversed(self.epilogue) if name == "to"), self.copies[0].dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.hidden.shape[:-1], self.copies[0].shape[0])


class LazyLogits(torch.Tensor):
    """It has a place in autograd's graph, so that code which never asks torch for its values still gets gradients."""

    source: _Source
    outline: torch.Tensor
    """On the meta device, with the strides that plain logits would have."""
    view_of: "tuple[LazyLogits, Callable[[torch.Tensor], torch.Tensor]] | None" = None
    """The logits whose memory it would share, and how it is made from them."""
    computed: Any = None
    seen_by_node: list[torch.Tensor]
    """Its node in autograd's graph holds this list too, and so sees a write to the values."""

    def values_now(self) -> torch.Tensor:
        if self.computed is None:
            # A checkpoint around the first reader must not count what is saved here, since it is never made again.
            with torch.inference_mode(False), torch.enable_grad(), saved_tensors_hooks(_with_version, _unchanged):
                if self.view_of is None:
                    self.computed = _logits(self.source, is_lazy=False)
                else:
                    self.computed = self.view_of[1](self.view_of[0].values_now())
                self.seen_by_node.append(self.computed.detach())
        return self.computed

    def has_values(self) -> bool:
        """Those may have been written to, also through another view."""
        return self.computed is not None or (self.view_of is not None and self.view_of[0].has_values())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if (func.__self__.__name__ if name == "__get__" else name) in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        is_lazy = args and isinstance(args[0], cls) and not args[0].has_values() and torch.is_grad_enabled()
        if is_lazy and (found := args[0]._without_values(func, name, args[1:], kwargs)) is not None:
            return found
        args, kwargs = tree_map_only(cls, cls.values_now, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # pyright: ignore
        args, kwargs = tree_map_only(cls, lambda x: x.values_now().detach(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def _without_values(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """None where the values are needed. After the model's call only a cast does without, since views share them."""
        source = self.source
        if name == "contiguous" and not (args or kwargs or self.outline.is_contiguous()):
            return _logits(source, is_lazy=True)
        if name in _CASTS and not kwargs and all(isinstance(each, torch.dtype) for each in args):
            dtype = torch.float32 if name == "float" else next(iter(args), source.dtype)
            return self if dtype == source.dtype else self._then("to", dtype) if dtype.is_floating_point else None
        if not source.call.is_open:
            return None
        if func is F.cross_entropy:
            return source.cross_entropy(*args, **kwargs)
        if name == "tanh" and not (args or kwargs):
            return self._then("tanh", None)
        if name in _SCALINGS and not kwargs and type(args[0]) in (int, float):
            return self._then(_SCALINGS[name], args[0])
        return self._reshaped(func, args) if name in _RESHAPES and not kwargs else None

    def _then(self, name: str, value: Any) -> torch.Tensor:
        return _logits(replace(self.source, epilogue=(*self.source.epilogue, (name, value))), is_lazy=True)

    def _reshaped(self, func: Any, args: tuple[Any, ...]) -> torch.Tensor | None:
        """If it only rearranges whole rows, the same is done to the rows of the layer's input."""
        given = args[0] if isinstance(args[0] if args else None, tuple | list) else args
        if not all(isinstance(each, int | slice) or each is Ellipsis for each in given):
            return None
        hidden, whole = self.source.hidden, self.outline
        if (shape := (part := func(whole, *args)).shape)[-1:] != whole.shape[-1:] or part.stride(-1) != 1:
            return None
        rows = hidden[args[0]] if func.__name__ == "__getitem__" else hidden.reshape(*shape[:-1], hidden.shape[-1])
        if rows.shape != (*shape[:-1], hidden.shape[-1]):
            return None
        lazy = _logits(replace(self.source, hidden=rows), is_lazy=True)
        if part.untyped_storage()._cdata == whole.untyped_storage()._cdata:
            lazy.outline, lazy.view_of = part, (self, lambda values: func(values, *args))
        return lazy


def _with_version(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return tensor, tensor._version


def _unchanged(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
    require_unchanged([saved[0]], [saved[1]])
    return saved[0]


def _logits(source: _Source, *, is_lazy: bool) -> Any:
    return _Logits.apply(source, is_lazy, source.hidden, *source.weights)


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: _Source, is_lazy: bool, *tensors: Any) -> torch.Tensor:
        ctx.logits, ctx.values = source.logits, []
        ctx.save_for_backward(*tensors)
        if not is_lazy:
            return source.logits(source.hidden, *source.copies)
        lazy = torch.Tensor._make_wrapper_subclass(
            LazyLogits, source.shape, dtype=source.dtype, device=source.hidden.device
        )
        lazy.source, lazy.outline = source, torch.empty(source.shape, device="meta")
        lazy.seen_by_node = ctx.values
        return lazy

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        if any(each._version for each in ctx.values):
            raise RuntimeError("Logits were changed in place, and given to an autograd.Function. Clone them first.")
        return None, None, *gradients_through(ctx.logits, ctx.saved_tensors, upstream[0])


class LossHead(StandIn):
    """Stands at an `nn.Linear`. It acts only inside `fusing`, which the guards of the whole model's call decide."""

    def __init__(self, model: torch.nn.Module, package: Path | None) -> None:
        super().__init__(model, package)
        self._current = threading.local()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_current": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _current=threading.local())

    @contextmanager
    def fusing(self, chunk_function: Callable[..., Any]) -> Iterator[HeadCall]:
        self._current.call = call = HeadCall(chunk_function)
        try:
            yield call
        finally:
            self._current.call, call.is_open = None, False
            for alias in call.aliases:
                alias.data = alias.clone()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (call := getattr(self._current, "call", None)) is None or len(args) != 1:
            return self.reference(*args, **kwargs)
        hidden, weights = args[0], (self.model.weight, self.model.bias)
        autocasts = torch.is_autocast_enabled(hidden.device.type) and hidden.dtype != torch.float64
        dtype = torch.get_autocast_dtype(hidden.device.type) if autocasts else hidden.dtype
        is_plain = type(hidden) is torch.Tensor and all(type(x) is torch.nn.Parameter for x in weights if x is not None)
        if not (
            is_plain and torch.is_grad_enabled() and dtype in _FUSED_DTYPES and (autocasts or dtype == weights[0].dtype)
        ):
            return self.reference(hidden)
        copies: Any = tuple(None if each is None else each.data.to(dtype) for each in weights)
        call.aliases += [x for x, own in zip(copies, weights, strict=True) if own is not None and own.dtype == dtype]
        # The caller may write to the hidden state before it reads the logits.
        return _logits(_Source(call, hidden.clone(), weights, copies), is_lazy=True)
