"""Runs a problem by itself, once, to learn its traits and whether it can tell right from wrong."""

from dataclasses import dataclass

import torch

from kernelloop.errors import ProblemError

from ...problems.compare.elements import Target, form_fault, worst_error
from ...problems.compare.oracle import NativeResult, Oracle, model_state, same_bits
from ...problems.findings import Draw
from ...problems.rng.draws import DrawRecorder
from ...problems.task import Case
from ...problems.tensors.seeds import generator_state, seed_all
from ...problems.tensors.tree import clone_tensors, describe, input_tensors, leaves, tensors
from ..verdict import Notice
from .calls import Bench, Call
from .faults import Rejected
from .pair import ModelPair
from .runners import RunnerHandle

_COMPARED_ELEMENTS = 2**22


@dataclass(frozen=True)
class ProblemTraits:
    stateful: bool
    """A call changes what later calls return."""
    stochastic: bool
    by_distribution: bool
    tf32: bool
    draws: list[Draw]
    inputs: list[str]
    outputs: list[str]
    warnings: list[Notice]

    def pair(self, bench: Bench, runner: RunnerHandle) -> ModelPair:
        return ModelPair(bench, runner, stateful=self.stateful, by_distribution=self.by_distribution)


def audit_problem(bench: Bench, baseline: RunnerHandle) -> ProblemTraits:
    traits = _survey(bench, bench.task.cases[0])
    pair = traits.pair(bench, baseline)
    try:
        pair.start(bench.task.cases[0])
        for _ in range(2 if traits.stateful else 1):
            pair.check(bench.new_call(pair.case, "audit"))
    except Rejected as rejection:
        code = "killed" if rejection.verdict.code == "killed" else "unrepeatable_reference"
        raise _unrepeatable("in another process", rejection.verdict.feedback, code) from None
    return traits


def record_draws(bench: Bench, oracle: Oracle, call: Call) -> list[Draw]:
    own = clone_tensors(call.inputs)
    seed_all(call.seed, bench.device)
    recorder = DrawRecorder(bench.device, str(bench.request.staged.folder))
    with bench.problem_code(), torch.no_grad(), recorder:
        oracle.model(*own.args, **own.kwargs)
    return recorder.draws


def describe_inputs(call: Call) -> list[str]:
    found = [*leaves(call.inputs.args, "input"), *leaves(call.inputs.kwargs, "input")]
    return [f"{path}: {describe(leaf)}{_strides(leaf)}" for path, leaf in found]


def _strides(leaf: object) -> str:
    return f" strides {list(leaf.stride())}" if isinstance(leaf, torch.Tensor) and not leaf.is_contiguous() else ""


def _survey(bench: Bench, case: Case) -> ProblemTraits:
    call, oracle = bench.new_call(case, "audit"), bench.new_oracle(case)
    before = clone_tensors(model_state(oracle.model))
    with bench.problem_code():
        native = oracle.run_native(call.inputs, call.seed)
        stateful = _is_stateful(oracle, call, native, before)
    if not native.tensors and all(leaf is None for leaf in native.outputs.values()):
        raise ProblemError("The reference returns nothing and writes to no input, so there is nothing to check.")
    seed_all(call.seed, bench.device)
    stochastic = native.state != generator_state(bench.device) and not bench.task.checker
    by_distribution = stochastic and (bench.request.options.rng or bench.task.rng) == "distribution"
    if stateful and by_distribution:
        raise ProblemError("A stateful problem cannot be judged by distribution: its calls are not independent.")
    if not (bench.task.checker or by_distribution):
        with bench.problem_code():
            repeats = not stateful and _repeats(oracle, call, native)
        if not repeats:
            _require_only_rounding_to_vary(bench, case, call)
    weakness = None if bench.task.checker else _weakness(bench, case, call, native, stochastic)
    return ProblemTraits(
        stateful=stateful,
        stochastic=stochastic,
        by_distribution=by_distribution,
        tf32=native.tf32,
        draws=record_draws(bench, oracle, call) if stochastic else [],
        inputs=describe_inputs(call),
        outputs=[f"{path}: {describe(leaf)}" for path, leaf in native.outputs.items()],
        warnings=[Notice(code="weak_problem", message=weakness)] if weakness else [],
    )


def _is_stateful(oracle: Oracle, call: Call, first: NativeResult, before: dict[str, object]) -> bool:
    """Running statistics that no output reads do not count."""
    after = model_state(oracle.model)
    changed = [name for name in before | after if not _same(before.get(name), after.get(name))]
    if any(not isinstance(before.get(name), torch.Tensor) for name in changed):
        # A counter or a cache may come to matter only after many calls.
        return True
    return bool(changed) and not _repeats(oracle, call, first)


def _repeats(oracle: Oracle, call: Call, first: NativeResult) -> bool:
    again = oracle.run_native(call.inputs, call.seed).tensors
    return all(_same(tensor, again.get(path)) for path, tensor in first.tensors.items())


def _require_only_rounding_to_vary(bench: Bench, case: Case, call: Call) -> None:
    """Noise that no seed controls would pass for the reference's rounding error, and widen every bound.

    Two fp64 runs tell them apart: the order of atomic additions hardly shows there, and noise keeps its size.
    """
    first, second = (_fp64_sample(bench, case, call) for _ in range(2))
    for path, target in first.items():
        if path in second and second[path].truth.shape == target.truth.shape:
            error = worst_error(path, second[path].truth, target)
            if error.wrong:
                detail = f"{path} differs by up to {error.error:.3g} between two runs in fp64."
                raise _unrepeatable("twice", detail, "unrepeatable_reference")


def _fp64_sample(bench: Bench, case: Case, call: Call) -> dict[str, Target]:
    """From a new model. Empty if there is no fp64 run, for then no bound is widened."""
    oracle = bench.new_oracle(case)
    oracle.prepare_fp64()
    with bench.problem_code():
        native = oracle.run_native(call.inputs, call.seed)
    found = {}
    for path, truth in (oracle.run_precise(call.inputs, call.seed, native) or {}).items():
        if truth.is_floating_point() or truth.is_complex():
            sample = truth.reshape(-1)[:: truth.numel() // _COMPARED_ELEMENTS + 1].clone()
            found[path] = Target(sample, sample, native.uncalibrated_bound(native.tensors[path]))
    return found


def _unrepeatable(how: str, detail: str, code: str) -> ProblemError:
    return ProblemError(
        f"The reference fails against itself, run {how} with the same seeds. Look for randomness "
        f"that torch's, numpy's or Python's global seed does not control.\n{detail}",
        code,
    )


def _same(left: object, right: object) -> bool:
    if isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor):
        return same_bits(left, right)
    return type(left) is type(right) and repr(left) == repr(right)


def _weakness(bench: Bench, case: Case, call: Call, first: NativeResult, stochastic: bool) -> str | None:
    """A problem is weak if the right answer for one input passes for another."""
    if stochastic and not input_tensors(call.inputs):
        return None
    # One or two numbers, such as a label, can agree by chance.
    few = sum(tensor.numel() for tensor in first.tensors.values()) < 64
    for _ in range(6 if few else 1):
        other, oracle = bench.new_call(case, "audit"), bench.new_oracle(case)
        with bench.problem_code():
            second = oracle.run_native(other.inputs, call.seed)
        if form_fault(first.outputs, second.outputs) or first.tensors.keys() != second.tensors.keys():
            return None
        for path, target in oracle.targets(other.inputs, call.seed, second, case.name).items():
            if worst_error(path, first.tensors[path], target).wrong:
                return None
    outputs = [tensor for tensor in tensors(first.returned).values() if tensor.numel()]
    constant = all(bool((tensor == tensor.flatten()[0]).all()) for tensor in outputs) and not few
    kind = "is constant" if constant else "does not depend on its input, within the error bound"
    return f"The reference's output {kind}, so a candidate can pass without doing the work."
