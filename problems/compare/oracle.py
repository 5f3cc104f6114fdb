"""Runs a reference to find what a call should give, and decides whether a candidate's results match."""

import copy
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...runtime.tensors.compare import EXACT, Bound
from ...runtime.tensors.kinds import as_bits, is_narrow_float, is_wide_float
from ...runtime.tensors.tree import clone_tensors
from ..findings import OutputError
from ..spec import Tolerance
from ..task import Inputs, Model
from ..tensors.contents import byte_count
from ..tensors.gpu_memory import unused_cache_bytes
from ..tensors.seeds import generator_state
from .alternatives import steps_explain
from .bounds import PRECISION_NAMES, Calibration, calibrate, make_bound, median_bound
from .elements import Target, count_true, wrong_elements
from .native import NativeResult, NativeRun, call_under, run_native
from .perturbations import Leeway, Perturbation, PerturbedRun
from .precise import PreciseRun, RoundedRun, widen, widened_copy
from .replays import PastCall, Replays
from .sensitivity import Results, excused_by_rounding, nearby_first_weight, nearby_inputs, tips_as_far
from .wide_attention import WideAttention

_ROOM_TO_COMPARE = 2**31
_NO_ROOM = "it does not fit in memory"
_FP64_MEMORY_FACTOR = 8
"""The fp64 run is taken to need this many times the bytes of the native inputs and outputs."""
_MOST_NEIGHBOURS = 1 / 8
"""Without an fp64 run, this share of an fp8 result may be one step off. bf16's rounding moves about half as many."""


@dataclass(frozen=True)
class Rules:
    tolerances: dict[str, Tolerance]
    allow_tf32: bool | None
    memory_bytes: int
    """For the fp64 run on the CPU, where running out cannot be caught."""


class _Twins(torch.nn.Module):
    """A model and its fp64 copies, in the same state."""

    def __init__(self, native: Model, wide: Model, rounding: Model) -> None:
        super().__init__()
        self.native, self.wide, self.rounding = native, wide, rounding


class Oracle:
    def __init__(self, model: Model, device: torch.device, rules: Rules, origin: Model | None = None) -> None:
        """A stateful model comes with its `origin`: a copy that is never called."""
        self.model, self.device, self.rules = model, device, rules
        self.fp64_refusal: str | None = None
        """Why some call had no fp64 run to go by."""
        self.weaker_truth: str | None = None
        """In what way the truth of the latest `targets` is less than a run in fp64."""
        self.strayed = 0.0
        """In the latest `targets`, the largest share of a result that rounding alone puts far from the truth."""
        self._stateful = origin is not None
        self._replays = Replays(origin)
        self._wide_model: Model | None = None
        self._rounding_model: Model | None = None
        self._seen: dict[tuple[str, str], Calibration] = {}
        self._has_truth = False
        self._narrow_operators: dict[str, torch.dtype] = {}
        self._attention = WideAttention()
        """That of the latest call."""

    @property
    def lacked_memory(self) -> bool:
        """Whether some call's fp64 run was left out for lack of memory."""
        return self.fp64_refusal == _NO_ROOM

    def prepare_fp64(self) -> None:
        """Makes the fp64 copy.

        Call it before the first native call, so that a stateful model and its copy start alike.
        """
        if self._wide_model is None and not self.fp64_refusal:
            self._wide_model = self._guarded(lambda: widened_copy(self.model))

    def weights_changed(self) -> None:
        self._wide_model = self._rounding_model = None
        self._replays.restart(self.model)
        if self._stateful:
            self.prepare_fp64()

    def run_native(self, inputs: Inputs, seed: int) -> NativeResult:
        self._replays.before_call(self.model)
        return run_native(self.model, inputs, seed, self.device, self.rules.allow_tf32)

    def run_precise(self, inputs: Inputs, seed: int, native: NativeResult) -> Results | None:
        needed = _FP64_MEMORY_FACTOR * (byte_count(inputs) + byte_count(native.effects.outputs))
        if self.device.type == "cpu" and needed > self.rules.memory_bytes:
            self.fp64_refusal = _NO_ROOM
            return None
        self.prepare_fp64()
        if (model := self._wide_model) is None:
            return None
        if self._rounding_model is None and (native.half or not self._stateful):
            self._rounding_model = self._guarded(lambda: copy.deepcopy(model)) if self._stateful else model
        mode = PreciseRun(native)
        self._narrow_operators, self._attention = mode.narrow_operators, WideAttention(native.half)
        return self._guarded(lambda: self._run_wide(model, mode, inputs, seed, native))

    def remember(self, inputs: Inputs, seed: int, native: NativeResult) -> None:
        """Makes this the call that `steps_explain` and `unwritten` are about."""
        self._replays.add(PastCall(inputs, seed, Leeway(native)))

    def targets(self, inputs: Inputs, seed: int, native: NativeResult, group: str) -> dict[str, Target]:
        """The truth and the bound for each result.

        Calls of one `group` have similar results, and share what is learnt of their scale.
        """
        self.remember(inputs, seed, native)
        precise = self.run_precise(inputs, seed, native) or {}
        if self.device.type == "cuda" and precise and _free_bytes() < _ROOM_TO_COMPARE:
            precise, self.fp64_refusal = {}, _NO_ROOM
        self._has_truth, self.strayed = bool(precise), 0.0
        self.weaker_truth = _narrow_note(self._narrow_operators) if precise else self._native_note()
        by_tensor_cores = self._run_rounded(self._rounding_model, inputs, seed, native) if precise else {}
        targets = {}
        for path, rough in native.tensors.items():
            truth = precise.pop(path, rough)
            if truth.shape != rough.shape:
                truth = rough
            if not is_wide_float(rough.dtype):
                targets[path] = Target(rough, truth, EXACT)
                continue
            calibration = calibrate(rough, truth)
            self.strayed = max(self.strayed, calibration.flipped)
            if not calibration.agrees:
                self.fp64_refusal = f"in fp64 the reference gives quite another {path}"
                self.weaker_truth = self._native_note()
                truth, calibration = rough, calibrate(rough, rough)
            calibration = self._seen[group, path] = calibration.joined(self._seen.get((group, path), calibration))
            is_calibrated = PRECISION_NAMES.get(rough.dtype) not in self.rules.tolerances
            swamped = calibration.swamped and is_calibrated
            rounded = by_tensor_cores.pop(path, None)
            if rounded is not None and rounded.shape == rough.shape and truth is not rough:
                other = calibrate(rounded.to(rough.dtype), truth)
                self.strayed = max(self.strayed, other.flipped)
                error, median = (
                    max(calibration.error, other.error * other.agrees),
                    max(calibration.median, other.median),
                )
                calibration = self._seen[group, path] = replace(calibration, error=error, median=median)
            narrower = median_bound(rough.dtype, calibration, native.floor(rough.dtype)) if is_calibrated else None
            targets[path] = Target(rough, truth, self._bound(rough.dtype, calibration, native), swamped, narrower)
        return targets

    def bound_of_part(self, path: str, rough: torch.Tensor, truth: torch.Tensor, native: NativeResult) -> Bound:
        """For some elements of a result, from their native and true values. A few far-off ones do not widen it."""
        dtype = native.tensors[path].dtype
        calibration = calibrate(rough := rough.to(dtype.to_real()), truth)
        if calibration.swamped or not calibration.agrees:
            calibration = calibrate(rough, rough)
        elif median_bound(dtype, calibration, native.floor(dtype)):
            # Gaussian rounding noise stays within eight of its medians.
            calibration = replace(calibration, error=min(calibration.error, 8 * calibration.median))
        return self._bound(dtype, calibration, native)

    def explains(self, got: Results, targets: dict[str, Target], *, thorough: bool) -> bool:
        """Whether the reference could give these results too, which are not within their targets."""
        if self._zeros_explain(got, targets) or self.steps_explain(got, targets, thorough=thorough):
            return True
        calibrated = {
            path: tensor
            for path, tensor in got.items()
            if is_wide_float(tensor.dtype)
            and targets[path].truth is not targets[path].native
            and PRECISION_NAMES.get(tensor.dtype) not in self.rules.tolerances
        }
        has_steps = bool(self._replays.latest.leeway.native.run.choices)
        excused = calibrated and excused_by_rounding(calibrated, targets, self._run_nearby, has_steps=has_steps)
        if not excused:
            return False
        got = got | {path: targets[path].truth.to(got[path].dtype).where(x, got[path]) for path, x in excused.items()}
        rest = {path: tensor for path, tensor in got.items() if wrong_elements(tensor, targets[path]).any()}
        return not rest or self.steps_explain(rest, targets, thorough=thorough)

    def tips_as_far(self, errors: list[OutputError]) -> bool:
        """Whether the latest call is so near a tie that the reference's own rounding makes such errors."""
        return self._has_truth and tips_as_far(errors, self._run_nearby)

    def steps_explain(self, got: Results, targets: dict[str, Target], *, thorough: bool) -> bool:
        """Whether steps that went the other way explain the results in `got`, which are outside their targets."""
        leeway = self._replays.latest.leeway
        if not self._has_truth:
            return all(_is_mostly_equal(tensor, leeway.native, path) for path, tensor in got.items())
        if not (choices := leeway.native.run.choices):
            return False
        leeway.answer = {path: tensor.clone() for path, tensor in got.items()}

        def perturbed(perturbation: Perturbation) -> Results | None:
            def step(model: Model, call: PastCall) -> Results:
                mode = PerturbedRun(call.leeway, perturbation, call.seed)
                return self._run_wide(model, mode, call.inputs, call.seed, call.leeway.native)

            assert self._wide_model is not None
            try:
                return self._replays.run(perturbation, self._wide_model, widened_copy, step)
            except torch.OutOfMemoryError:
                raise
            except Exception:
                return {}  # With these choices the reference fails, or draws other numbers.

        return steps_explain(got, targets, perturbed, rankings=bool(choices.ranked_dims), thorough=thorough)

    def unwritten(self) -> Results:
        """Which elements of each result come from memory that the reference never wrote."""
        native = self._replays.latest.leeway.native
        if not native.run.has_uninitialised:
            return {}

        def step(model: Model, call: PastCall) -> Results:
            effects = call_under(
                NativeRun(mark_unwritten=True), model, clone_tensors(call.inputs), call.seed, self.device
            )
            return effects.compared(call.leeway.native.written)

        found = {}
        with suppress(RuntimeError, ValueError, IndexError, AssertionError):
            for path, marked in self._replays.run("unwritten", self.model, copy.deepcopy, step).items():
                if (plain := native.tensors.get(path)) is not None and plain.shape == marked.shape:
                    is_float = is_wide_float(plain.dtype)
                    found[path] = marked.isnan() & ~plain.isnan() if is_float else as_bits(marked) != as_bits(plain)
        return {path: mask for path, mask in found.items() if mask.any()}

    def _run_rounded(self, model: Model | None, inputs: Inputs, seed: int, native: NativeResult) -> Results:
        if model is not None and (native.half or self._narrow_operators):
            # A fused attention would hide its second product. A GPU has none for fp64.
            with suppress(Exception), sdpa_kernel(SDPBackend.MATH) if self.device.type == "cpu" else nullcontext():
                return self._run_wide(model, RoundedRun(native), inputs, seed, native)
        return {}

    def _run_nearby(self, number: int) -> tuple[Results, list[Results]] | None:
        """The latest call again, on inputs that differ in their last bit. None if the reference fails on those."""
        found: list[Results] = []

        def step(twins: Model, call: PastCall) -> Results:
            assert isinstance(twins, _Twins)
            seed, moves = call.seed, call.seed + 1000 * number
            inputs = nearby_inputs(call.inputs, moves)
            with nearby_first_weight(twins.native, [twins.wide, twins.rounding], moves - 1):
                native = run_native(twins.native, inputs, seed, self.device, self.rules.allow_tf32)
                truth = self._run_wide(twins.wide, PreciseRun(native), inputs, seed, native)
                found[:] = [native.tensors, self._run_rounded(twins.rounding, inputs, seed, native)]
            return truth

        def copies_of(origin: Model) -> Model:
            return _Twins(copy.deepcopy(origin), widened_copy(origin), widened_copy(origin))

        assert self._wide_model is not None
        stateless = _Twins(self.model, self._wide_model, self._wide_model)
        try:
            return self._replays.run(("nearby", number), stateless, copies_of, step), found
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception:
            return None

    def _native_note(self) -> str:
        return f"It was compared with the native reference, as the fp64 run failed: {self.fp64_refusal}."

    def _zeros_explain(self, got: Results, targets: dict[str, Target]) -> bool:
        """Whether they are right with zeros in attention's empty rows, which the reference's kernel has filled."""
        if not (self._has_truth and self._attention.has_filled_rows and self._wide_model is not None):
            return False

        def step(model: Model, call: PastCall) -> Results:
            native = call.leeway.native
            return self._run_wide(model, PreciseRun(native), call.inputs, call.seed, native, WideAttention())

        truth = self._replays.run("zeros", self._wide_model, widened_copy, step)
        return all(
            path in truth
            and truth[path].shape == tensor.shape
            and not wrong_elements(tensor, replace(targets[path], truth=truth[path])).any()
            for path, tensor in got.items()
        )

    def _run_wide(
        self,
        model: Model,
        mode: PreciseRun,
        inputs: Inputs,
        seed: int,
        native: NativeResult,
        attention: WideAttention | None = None,
    ) -> Results:
        with (attention or self._attention).applied():
            effects = call_under(mode, model, clone_tensors(inputs, widen), seed, self.device)
        if generator_state(self.device) != native.state:
            raise RuntimeError("its random draws cannot be replayed")
        found = effects.compared(native.written)
        return {path: found[path] for path in native.tensors if path in found}

    def _bound(self, dtype: torch.dtype, calibration: Calibration, native: NativeResult) -> Bound:
        if fixed := self.rules.tolerances.get(PRECISION_NAMES.get(dtype, "")):
            return Bound(fixed.atol, fixed.rtol)
        return make_bound(dtype, calibration, native.floor(dtype))

    def _guarded(self, step: Callable[[], Any]) -> Any:
        try:
            return step()
        except torch.OutOfMemoryError:
            self.fp64_refusal = _NO_ROOM
        except Exception as error:
            self.fp64_refusal = (str(error).splitlines() or [type(error).__name__])[0][:200]
        return None


def _narrow_note(operators: dict[str, torch.dtype]) -> str | None:
    listed = ", ".join(f"{name} in {PRECISION_NAMES.get(dtype, dtype)}" for name, dtype in operators.items())
    return f"The truth is the reference in fp64, but for what has no such form: it ran {listed}." if listed else None


def _is_mostly_equal(got: torch.Tensor, native: NativeResult, path: str) -> bool:
    if not is_narrow_float(got.dtype):
        return False
    wanted = native.tensors[path]
    others, far = (wrong_elements(got, Target(wanted, wanted, x)) for x in (EXACT, native.uncalibrated_bound(wanted)))
    return not far.any() and count_true(others) <= _MOST_NEIGHBOURS * got.numel()


def _free_bytes() -> int:
    return torch.cuda.mem_get_info()[0] + unused_cache_bytes()
