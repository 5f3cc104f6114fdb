"""Makes a model's calls in a higher precision: fp32 for a model in half precision, and fp64 for any other."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from ...problems.compare.native import RandomCall
from ...problems.compare.precise import WIDER, WidenedRun
from ...problems.compare.wide_attention import WideAttention
from ...problems.tensors.dispatch import name_of, named_arguments
from ...runtime.guards.snapshot import holders_in, tensors_in
from ...runtime.tensors.kinds import is_strided, same_bits
from ...runtime.tensors.memory import writable
from ...runtime.tensors.tree import flatten, map_tensors
from .backward import BackwardPass, trainable_weights
from .state import SavedState

_HALF = (torch.bfloat16, torch.float16)
_ATTENTION = F.scaled_dot_product_attention


def half_type_of(model: torch.nn.Module) -> torch.dtype | None:
    return next((each.dtype for each in model.parameters() if each.dtype in _HALF), None)


class _NativeAttention(TorchFunctionMode):
    """A GPU has another attention kernel for each type, and each draws another mask for dropout."""

    def __init__(self, truth: "_Truth") -> None:
        super().__init__()
        self._truth = truth

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.multi_head_attention_forward:  # No mode sees the calls that it makes.
            with patch.object(F, "scaled_dot_product_attention", self._attention):
                return func(*args, **(kwargs or {}))
        return (self._attention if func is _ATTENTION else func)(*args, **(kwargs or {}))

    def _attention(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        drops = kwargs.get("dropout_p") or any(args[4:5])
        return self._truth.natively(_ATTENTION, args, kwargs) if drops else _ATTENTION(*args, **kwargs)


class _Truth(WidenedRun):
    """An operator that has no wider form runs in the model's own type."""

    def __init__(self, random_calls: list[RandomCall], model: torch.nn.Module) -> None:
        half = half_type_of(model)
        super().__init__(random_calls, dict.fromkeys(_HALF, torch.float32) if half else WIDER)
        self._narrow, self.is_in_backward = half or torch.float32, False
        self._is_native = self.creates_graph = False

    def natively(self, function: Callable[..., Any], args: Any, kwargs: Any) -> torch.Tensor:
        """In the model's own type, in the backward pass too."""
        self._is_native = True
        try:
            args, kwargs = map_tensors(lambda x: x.to(self._narrow) if x.dtype == self._wide else x, (args, kwargs))
            return self.widen(function(*args, **kwargs))
        finally:
            self._is_native = False

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_attention = self.is_in_backward and name_of(op).startswith("_scaled_dot_product")
        if self._is_native or (is_attention and named_arguments(op, args, kwargs).get("dropout_p")):
            return op(*args, **kwargs)
        # Autograd insists on giving each gradient its tensor's type. What a checkpoint makes again is widened.
        is_autograds = self.is_in_backward and (self.creates_graph or not torch.is_grad_enabled())
        if is_autograds and op is torch.ops.aten._to_copy.default:
            return op(*args, **kwargs)
        if op is torch.ops.aten.full.default and kwargs.get("dtype") is None and type(args[1]) is float:
            kwargs = kwargs | {"dtype": torch.get_default_dtype()}  # It may be the least number of the wide type.
        try:
            return super().run(op, args, kwargs)
        except (RuntimeError, NotImplementedError) as error:
            if op._schema.is_mutable or isinstance(error, torch.OutOfMemoryError):
                raise
        args = map_tensors(lambda x: x.to(self._narrow) if x.dtype == self._wide else x, args)
        return map_tensors(self.widen, op(*args, **kwargs))


class WideCalls:
    """Weights are widened one operator at a time, so the truth needs no second copy of the model.

    With `all_weights` they are widened where they lie, for code that looks at their type.
    """

    def __init__(self, model: torch.nn.Module, random_calls: list[RandomCall], *, all_weights: bool) -> None:
        self._model, self._mode, self._all_weights = model, _Truth(random_calls, model), all_weights
        draws_on_a_gpu = random_calls and any(each.is_cuda for each in model.parameters())
        self._attention = _NativeAttention(self._mode) if draws_on_a_gpu else nullcontext()
        self._narrow: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._training: dict[torch.Tensor, torch.Tensor] = {}
        """The weights that are wide until the next backward pass has ended, each with its own values."""

    @contextmanager
    def applied(self, attention: WideAttention) -> Iterator[None]:
        """Afterwards the model is as it was."""
        saved = SavedState(holders_in(self._model), values=False)
        # A checkpoint around a call repeats it on the caller's narrow tensors, and would complain of their type.
        lenient = patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda _: None)
        try:
            with _without_tf32(), attention.applied(), lenient:
                yield
        finally:
            self._narrow_training()
            for tensor, narrow in self._narrow.values():
                tensor.data = narrow
            saved.restore()

    def __call__(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A cache stays wide until the run ends. The caller gets its own tensors back in their own type."""
        if torch.is_grad_enabled() or isinstance(forward, BackwardPass):
            self._widen_training()
        if isinstance(forward, BackwardPass):
            return self._backward(forward, args, kwargs)
        held = [x for x in tensors_in(holders_in(self._model)) if self._all_weights or type(x) is torch.Tensor]
        own = [
            x for x in flatten([*args, *kwargs.values()], depth=1) if torch.is_tensor(x) and id(x) not in self._narrow
        ]
        # A leaf that changes its type gets a new place in autograd's graph, where the caller would not find it.
        given = (x for x in flatten((args, kwargs)) if torch.is_tensor(x) and not (x.requires_grad and x.is_leaf))
        self._widen_in_place([*held, *given])
        with self._mode, self._attention:
            output = forward(*args, **kwargs)
        kept = map_tensors(torch.clone, output) if any(x is y for x in flatten(output) for y in own) else output
        for tensor, narrow in (
            self._narrow.pop(id(x)) for x in {id(x): x for x in own}.values() if id(x) in self._narrow
        ):
            if not same_bits(written := tensor.data.to(narrow.dtype), narrow):
                writable(narrow).copy_(writable(written, like=narrow))
            tensor.data = narrow
        return kept

    def _backward(self, own: BackwardPass, args: Any, kwargs: Any) -> Any:
        """The optimizer then gets the weights in their own type, as on the other side."""
        self._mode.is_in_backward, self._mode.creates_graph = True, own.creates_graph(args, kwargs)
        try:
            with self._mode, self._attention, torch.no_grad():
                return own(*args, **kwargs)
        finally:
            self._mode.is_in_backward = False
            if own.accumulates or not self._mode.creates_graph:  # Otherwise the loss is still being made.
                self._narrow_training()

    def _widen_training(self) -> None:
        for weight in trainable_weights(self._model).values():
            if weight not in self._training:
                self._training[weight] = self._narrow.pop(id(weight), (weight, weight.data))[1]
                _set_data(weight, self._mode.widen(self._training[weight]))

    def _narrow_training(self) -> None:
        while self._training:
            _set_data(*self._training.popitem())

    def _widen_in_place(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor in self._training:
                continue
            if is_strided(tensor) and (wide := self._mode.widen(data := tensor.data)) is not data:
                self._narrow[id(tensor)], tensor.data = (tensor, data), wide


def _set_data(weight: torch.Tensor, data: torch.Tensor) -> None:
    gradient, weight.grad, weight.data = weight.grad, None, data
    weight.grad = gradient if gradient is None else gradient.to(data.dtype)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """torch has old switches and new ones, and raises when a model reads an old one that disagrees with the new."""
    cudnn: Any = torch.backends.cudnn
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul, cudnn.conv, cudnn.rnn]  # pyright: ignore
    with ExitStack() as undo:
        for each in backends:
            undo.callback(setattr, each, "fp32_precision", each.fp32_precision)
        with suppress(RuntimeError):  # The workload has used the new ones itself.
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        for each in backends:
            each.fp32_precision = "ieee"
        yield
