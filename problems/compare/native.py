"""Runs a reference as it is written, and notes what later runs and the bounds need to know of it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ...runtime.tensors.compare import EXACT, Bound, relative_floor
from ...runtime.tensors.kinds import as_bits, comparable, is_narrow_float, is_wide_float, same_bits
from ...runtime.tensors.memory import storages_of
from ...runtime.tensors.tree import clone_tensors, leaves, tensors
from ..rng.draws import is_random
from ..task import Inputs, Model
from ..tensors.contents import input_tensors, model_state
from ..tensors.dispatch import OperatorMode, name_of
from ..tensors.effects import ArgumentWatch, results_of
from ..tensors.seeds import GeneratorState, generator_state, seed_all
from .bounds import calibrate, make_bound, neighbouring_codes
from .steps import Choices, step_of
from .wide_forms import ArgumentTypes, argument_types

UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "empty_permuted"}
MATMULS = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "convolution", "_convolution", "_grouped_mm"], (0, 1)),
    **dict.fromkeys(["addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"], (1, 2)),
    "convolution_backward": (0, 1, 2),
}
"""The operators that tensor cores can do, and the places of their operands."""
_SCALINGS = {"mul", "div", "exp", "_softmax", "_safe_softmax", "_log_softmax", "logsumexp"}
"""An exponential counts, since kernels take it to base 2, of a scaled argument."""
_MATMULS = {"mm", "bmm", "addmm", "baddbmm", "addbmm", "_addmm_activation"}
_CUDNN_TF32 = {"convolution", "_convolution", "convolution_backward", "cudnn_convolution", "_cudnn_rnn"}

RandomCall = tuple[str, torch.dtype | None]
"""A random operator of the native run, and the floating-point type that it worked in."""


class NativeRun(OperatorMode):
    def __init__(self, *, mark_unwritten: bool = False) -> None:
        """Uninitialised memory holds zeros, or with `mark_unwritten`, NaN or one."""
        super().__init__()
        self._mark_unwritten = mark_unwritten
        self.random_calls: list[RandomCall] = []
        self.choices = Choices()
        self.longest_reduction = 1
        self.uses_matmul = self.uses_cudnn = self.has_wide_matmuls = self.has_uninitialised = False
        self.scales_matmuls = False
        """Whether a product in a wide type is followed by a scale, which a kernel could fold into an operand."""
        self.argument_types: dict[Any, set[ArgumentTypes]] = {}
        """By operator, for those that may have no fp64 form."""

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, step = name_of(op), step_of(op, args, kwargs)
        choice = step and self.choices.before(step, args)
        result = op(*args, **kwargs)
        if step and choice:
            self.choices.after(step, choice, result)
        if name in UNINITIALISED:
            self.has_uninitialised |= initialise(result, marked=self._mark_unwritten)
        elif is_random(op):
            floats = [t.dtype for t in tensors((args, result)).values() if is_wide_float(t.dtype)]
            self.random_calls.append((name, next((dtype for dtype in floats if dtype != torch.float64), None)))
        elif not op.is_view and torch.Tag.pointwise not in op.tags:
            self.longest_reduction = max(self.longest_reduction, _reduction_length(name, args, result))
            self.argument_types.setdefault(op, set()).add(argument_types(args, kwargs))
        self.uses_matmul |= name in _MATMULS
        self.uses_cudnn |= name in _CUDNN_TF32
        # A fused attention keeps its scores in fp32, whatever it is given.
        is_attention = name.startswith("_scaled_dot_product")
        self.has_wide_matmuls |= is_attention or (name in MATMULS and args[0].dtype in (torch.float32, torch.float64))
        is_scaling = is_attention or name.removesuffix("_") in _SCALINGS or kwargs.get("alpha", 1) != 1
        self.scales_matmuls |= self.has_wide_matmuls and is_scaling
        return result


@dataclass(frozen=True)
class CallEffects:
    """All that the caller can see after one call."""

    outputs: dict[str, Any]
    given: dict[str, torch.Tensor]
    """The tensors that it was passed, as it left them."""
    held: dict[str, Any]
    """See `ArgumentWatch.held`."""

    def compared(self, written: "set[str] | frozenset[str]") -> dict[str, torch.Tensor]:
        found = results_of(self.outputs, self.held) | {path: x for path, x in self.given.items() if path in written}
        return {path: comparable(tensor) for path, tensor in found.items()}


@dataclass(frozen=True)
class NativeResult:
    effects: CallEffects
    written: frozenset[str]
    """The inputs that the reference wrote to."""
    state: GeneratorState
    run: NativeRun
    tf32: bool
    half: torch.dtype | None
    """The problem's own type, if that is fp16 or bf16."""

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        return self.effects.compared(self.written)

    def floor(self, dtype: torch.dtype) -> float:
        return relative_floor(dtype, self.run.longest_reduction, self.tf32)

    def uncalibrated_bound(self, tensor: torch.Tensor) -> Bound:
        """For a comparison with one of these outputs, where there is no fp64 run."""
        if not is_wide_float(tensor.dtype):
            return neighbouring_codes(tensor.dtype) if is_narrow_float(tensor.dtype) else EXACT
        return make_bound(tensor.dtype, calibrate(tensor, tensor), self.floor(tensor.dtype))


def call_under(mode: OperatorMode, model: Model, own: Inputs, seed: int, device: torch.device) -> CallEffects:
    """Calls the model under an operator mode, and returns all that the caller can see. The model may change `own`."""
    watch = ArgumentWatch(own)
    seed_all(seed, device)
    with torch.no_grad(), mode:
        returned = model(*own.args, **own.kwargs)
    # A result may be the model's own buffer, which its next call overwrites.
    state = {place for x in tensors(model_state(model)).values() for place in storages_of(x)}

    def kept(found: dict[str, Any]) -> dict[str, Any]:
        return {
            path: (x.detach().clone() if storages_of(x) & state else x.detach()) if isinstance(x, torch.Tensor) else x
            for path, x in found.items()
        }

    return CallEffects(kept(dict(leaves(returned, "output"))), kept(watch.given), kept(watch.held()))


def run_native(model: Model, inputs: Inputs, seed: int, device: torch.device, allow_tf32: bool | None) -> NativeResult:
    effects = call_under(run := NativeRun(), model, clone_tensors(inputs), seed, device)
    state, before = generator_state(device), input_tensors(inputs)
    written = frozenset(path for path, after in effects.given.items() if not same_bits(after, before[path]))
    effects = CallEffects(
        effects.outputs, {path: effects.given[path] for path in effects.given if path in written}, effects.held
    )
    by_default = allow_tf32 is None and run.uses_cudnn and device.type == "cuda"
    tf32 = by_default or (bool(allow_tf32) and (run.uses_cudnn or run.uses_matmul))
    half = None
    if run.has_wide_matmuls:
        dtypes = {x.dtype for x in (before | tensors(model_state(model))).values()}
        half = next((dtype for dtype in (torch.bfloat16, torch.float16) if dtype in dtypes), None)
    return NativeResult(effects, written, state, run, tf32, half)


def initialise(tensor: torch.Tensor, *, marked: bool) -> bool:
    """Returns whether there was anything to fill."""
    if tensor.layout != torch.strided or not tensor.numel():
        return False
    if is_wide_float(tensor.dtype):
        tensor.fill_(math.nan if marked else 0)
    else:
        as_bits(tensor).fill_(int(marked))
    return True


def _reduction_length(name: str, args: tuple[Any, ...], result: Any) -> int:
    """About how many terms go into one output, at the most."""
    given = [t for t in tensors(args).values() if t.is_floating_point() and t.ndim]
    sizes = [t.numel() for t in tensors(result).values() if t.numel()]
    if not given or not sizes or "like" in name or name.startswith(("new_", "_to_copy", "copy", "clone")):
        return 1
    return max(given[0].numel() // min(sizes), *(max(t.shape) for t in given))
