"""Runs a reference to say what a call should give, and whether another's outputs are that."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..spec import Tolerance
from ..task import Inputs, Model
from ..tensors.gpu_memory import unused_cache_bytes
from ..tensors.seeds import GeneratorState, generator_state, seed_all
from ..tensors.tree import byte_count, clone_tensors, input_tensors, leaves, map_tensors
from .bounds import PRECISION_NAMES, Bound, Calibration, calibrate, make_bound, relative_floor
from .elements import EXACT, Target, count_true, wrong_elements
from .precise import NativeRun, Nudge, PreciseRun, RandomCall, widen, widened_copy

_MODULE_INTERNALS = {"_modules", "_parameters", "_buffers", "_flat_weights"}
_ROOM_TO_COMPARE = 2**31
_FLIP_TRIALS = 64
_FRUITLESS_TRIALS = 20
_FP64_MEMORY_FACTOR = 8
"""The fp64 run is taken to need this many times the bytes of the native inputs and outputs."""


@dataclass(frozen=True)
class Rules:
    tolerances: dict[str, Tolerance]
    allow_tf32: bool | None
    memory_bytes: int
    """For the fp64 run on the CPU, where running out cannot be caught."""


@dataclass(frozen=True)
class NativeResult:
    outputs: dict[str, Any]
    returned: Any
    """The outputs, nested as they came."""
    written: dict[str, torch.Tensor]
    """The inputs that the reference wrote to, as it left them."""
    state: GeneratorState
    random_calls: list[RandomCall]
    longest_reduction: int
    tf32: bool

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {path: leaf for path, leaf in self.outputs.items() if isinstance(leaf, torch.Tensor)} | self.written

    def uncalibrated_bound(self, tensor: torch.Tensor) -> Bound:
        """For a comparison with one of these outputs, where there is no fp64 run."""
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return EXACT
        floor = relative_floor(tensor.dtype, self.longest_reduction, self.tf32)
        return make_bound(tensor.dtype, calibrate(tensor, tensor), floor)


@dataclass
class Oracle:
    model: Model
    device: torch.device
    rules: Rules
    fp64_refusal: str | None = None
    """Why the last call had no fp64 run to go by."""
    _wide_model: Model | None = None
    _seen: dict[tuple[str, str], Calibration] = field(default_factory=dict)

    def prepare_fp64(self) -> None:
        """Before the first native call, so that a stateful model and its fp64 twin start alike."""
        if self._wide_model is None and not self.fp64_refusal:
            self._wide_model = self._guarded(lambda: widened_copy(self.model))

    def run_native(self, inputs: Inputs, seed: int) -> NativeResult:
        own = clone_tensors(inputs)
        seed_all(seed, self.device)
        with torch.no_grad(), NativeRun() as run:
            returned = self.model(*own.args, **own.kwargs)
        state = generator_state(self.device)
        before = input_tensors(inputs)
        written = {path: after for path, after in input_tensors(own).items() if not same_bits(after, before[path])}
        # An output may be the model's own buffer, which its next call overwrites.
        returned = map_tensors(_snapshot(self.model), returned)
        outputs = dict(leaves(returned, "output"))
        allowed = self.rules.allow_tf32
        by_default = allowed is None and run.uses_cudnn and self.device.type == "cuda"
        tf32 = by_default or (bool(allowed) and (run.uses_cudnn or run.uses_matmul))
        return NativeResult(outputs, returned, written, state, run.random_calls, run.longest_reduction, tf32)

    def targets(self, inputs: Inputs, seed: int, native: NativeResult, group: str) -> dict[str, Target]:
        """Calls of one `group` have like outputs, and share what is learnt of their scale."""
        precise = self.run_precise(inputs, seed, native) or {}
        if self.device.type == "cuda" and precise and _free_bytes() < _ROOM_TO_COMPARE:
            precise, self.fp64_refusal = {}, "it does not fit in memory"
        targets = {}
        for path, rough in native.tensors.items():
            truth = precise.pop(path, rough)
            if truth.shape != rough.shape:
                truth = rough
            if not (rough.is_floating_point() or rough.is_complex()):
                targets[path] = Target(rough, truth, EXACT)
                continue
            calibration = calibrate(rough, truth)
            if not calibration.agrees:
                self.fp64_refusal = f"in fp64 the reference gives quite another {path}"
                truth, calibration = rough, calibrate(rough, rough)
            calibration = self._seen[group, path] = calibration.joined(self._seen.get((group, path), calibration))
            swamped = calibration.swamped and PRECISION_NAMES.get(rough.dtype) not in self.rules.tolerances
            targets[path] = Target(rough, truth, self._bound(rough.dtype, calibration, native), swamped)
        return targets

    def _bound(self, dtype: torch.dtype, calibration: Calibration, native: NativeResult) -> Bound:
        if fixed := self.rules.tolerances.get(PRECISION_NAMES.get(dtype, "")):
            return Bound(fixed.atol, fixed.rtol)
        return make_bound(dtype, calibration, relative_floor(dtype, native.longest_reduction, native.tf32))

    def flips_explain(
        self, got: dict[str, torch.Tensor], targets: dict[str, Target], inputs: Inputs, seed: int, native: NativeResult
    ) -> bool:
        """Whether each wrong element is one that the reference gives too, when a near tie goes the other way."""
        unexplained = {path: wrong_elements(tensor, targets[path]) for path, tensor in got.items()}
        floats = [t.dtype for t in (input_tensors(inputs) | native.tensors).values() if t.is_floating_point()]
        size = max(relative_floor(dtype, native.longest_reduction, native.tf32) for dtype in floats or [torch.float32])
        left, last_progress = sum(map(count_true, unexplained.values())), 0
        if left > max(sum(mask.numel() for mask in unexplained.values()) // 2, _FLIP_TRIALS):
            return False
        for trial in range(_FLIP_TRIALS):
            nudge = Nudge(size / 2, trial, self.device)
            nudged = self.run_precise(inputs, seed, native, nudge)
            if nudged is None or not nudge.used or trial - last_progress >= _FRUITLESS_TRIALS:
                return False
            for path, mask in unexplained.items():
                if path in nudged and nudged[path].shape == mask.shape:
                    mask &= wrong_elements(got[path], Target(nudged[path], nudged[path], targets[path].bound))
            if (now := sum(map(count_true, unexplained.values()))) == 0:
                return True
            if now < left:
                left, last_progress = now, trial
        return False

    def run_precise(
        self, inputs: Inputs, seed: int, native: NativeResult, nudge: Nudge | None = None
    ) -> dict[str, torch.Tensor] | None:
        needed = _FP64_MEMORY_FACTOR * (byte_count(inputs) + byte_count(native.outputs))
        if self.device.type == "cpu" and needed > self.rules.memory_bytes:
            self.fp64_refusal = "it does not fit in memory"
            return None
        if (model := self._wide_model) is None:
            return None

        def run() -> dict[str, torch.Tensor]:
            wide = clone_tensors(inputs, widen)
            seed_all(seed, self.device)
            with torch.no_grad(), PreciseRun(native.random_calls, nudge):
                returned = model(*wide.args, **wide.kwargs)
            if generator_state(self.device) != native.state:
                raise RuntimeError("its random draws cannot be replayed")
            found = dict(leaves(map_tensors(_snapshot(model), returned), "output")) | input_tensors(wide)
            return {path: found[path] for path in native.tensors}

        return self._guarded(run)

    def _guarded(self, step: Callable[[], Any]) -> Any:
        try:
            return step()
        except torch.OutOfMemoryError:
            self.fp64_refusal = "it does not fit in memory"
        except Exception as error:
            self.fp64_refusal = (str(error).splitlines() or [type(error).__name__])[0][:200]
        return None


def _free_bytes() -> int:
    return torch.cuda.mem_get_info()[0] + unused_cache_bytes()


def same_bits(left: torch.Tensor, right: torch.Tensor) -> bool:
    if (left.shape, left.dtype) != (right.shape, right.dtype):
        return False
    if left.is_complex():
        left, right = torch.view_as_real(left.resolve_conj()), torch.view_as_real(right.resolve_conj())
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[left.element_size()]
    return torch.equal(left.detach().view(bits), right.detach().view(bits).to(left.device))


def model_state(model: object) -> dict[str, Any]:
    """Every tensor and plain value that a model holds, by name."""
    state = {}
    for prefix, module in model.named_modules() if isinstance(model, torch.nn.Module) else []:
        attributes = {name: value for name, value in vars(module).items() if name not in _MODULE_INTERNALS}
        for name, value in (module._parameters | module._buffers | attributes).items():
            state |= leaves(value, f"{prefix}.{name}".lstrip("."))
    return {name: leaf for name, leaf in state.items() if isinstance(leaf, torch.Tensor | int | float | None)}


def _snapshot(model: Model) -> Callable[[torch.Tensor], torch.Tensor]:
    held = {leaf.untyped_storage().data_ptr() for leaf in model_state(model).values() if isinstance(leaf, torch.Tensor)}
    return lambda tensor: tensor.detach().to(tensor.device, copy=tensor.untyped_storage().data_ptr() in held)
