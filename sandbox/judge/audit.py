"""Runs a problem by itself, once, to learn its traits and whether it can tell right from wrong."""

import base64
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import get_args

import torch

from kernelloop.errors import ProblemError

from ...problems.compare.elements import Target, worst_error
from ...problems.compare.native import NativeResult
from ...problems.compare.oracle import Oracle
from ...problems.findings import Draw
from ...problems.rng.draws import DrawRecorder
from ...problems.task import Case
from ...problems.tensors.contents import byte_count, input_leaves, input_tensors, model_state
from ...problems.tensors.seeds import generator_state, has_drawn_outside_torch, seed_all
from ...runtime.tensors.compare import form_fault
from ...runtime.tensors.kinds import as_bits, is_strided, is_wide_float, same_bits
from ...runtime.tensors.memory import writable
from ...runtime.tensors.tree import clone_tensors, describe
from ..ipc.messages import Seeding
from ..verdict import Notice
from .calls import Call
from .context import AttemptContext
from .contracts.base import Contract
from .contracts.checker import CheckerContract
from .contracts.distribution import DistributionContract
from .contracts.values import ValuesContract, padding_note
from .faults import ReferenceFailed, Rejected
from .pair import ModelPair
from .runners import RunnerHandle

_COMPARED_ELEMENTS = 2**22


@dataclass(frozen=True)
class ProblemTraits:
    stateful: bool
    """A call changes what later calls return."""
    stochastic: bool
    seeding: Seeding
    """The generators that a call draws from."""
    contract: type[Contract]
    tf32: bool
    weight_bytes: int
    draws: dict[str, list[Draw]]
    """Of each case that draws, by name."""
    inputs: list[str]
    outputs: list[str]
    warnings: list[Notice]
    reusable: frozenset[str] | None = None
    """The results that the reference itself overwrites in a later call. None if the problem allows that for all."""

    @staticmethod
    def from_text(text: str) -> "ProblemTraits":
        """Loads the traits that a judge saved.

        That is safe: only a judge of the same problem reads them, and the problem's code runs there anyway.
        """
        return pickle.loads(base64.b64decode(text))

    def to_text(self) -> str:
        return base64.b64encode(pickle.dumps(self)).decode()

    def pair(self, context: AttemptContext, runner: RunnerHandle) -> ModelPair:
        return ModelPair(context, runner, self.contract, stateful=self.stateful, reusable=self.reusable)


def audit_problem(context: AttemptContext, baseline: RunnerHandle) -> ProblemTraits:
    traits = _survey(context, context.task.cases[0], is_first=True)
    # A checker's verdict depends on no draw and no state of the reference, which may be slow.
    for case in [] if context.task.checker else context.task.cases[1:]:
        traits = _joined(context, traits, _survey(context, case, is_first=False))
    if traits.stateful and traits.contract is DistributionContract:
        raise ProblemError("A stateful problem cannot be judged by distribution: its calls are not independent.")
    pair = traits.pair(context, baseline)
    context.worker.access.yield_device()
    try:
        pair.start(context.task.cases[0])
        pair.check(context.new_call(pair.case, "audit"))
        call = context.new_call(pair.case, "audit")
        second = pair.check(call) if traits.stateful else pair.answer(call)
    except Rejected as rejection:
        raise ReferenceFailed(rejection, "unrepeatable_reference", _unrepeatable("in another process")) from None
    return replace(traits, reusable=None if context.task.allow_reused_outputs else frozenset(second.overwritten))


def record_draws(context: AttemptContext, oracle: Oracle, call: Call) -> list[Draw]:
    own = clone_tensors(call.inputs)
    seed_all(call.seed, context.device)
    recorder = DrawRecorder(context.device, str(context.request.staged.folder))
    with context.problem_code(), torch.no_grad(), recorder:
        oracle.model(*own.args, **own.kwargs)
    return recorder.draws


def describe_inputs(call: Call) -> list[str]:
    """Of an object, only its tensors are listed."""
    found = [(path, x) for path, x in input_leaves(call.inputs).items() if torch.is_tensor(x) or "]." not in path]
    return [f"{path}: {describe(leaf)}{_layout(leaf)}" for path, leaf in found]


def _layout(leaf: object) -> str:
    if not isinstance(leaf, torch.Tensor) or leaf.layout != torch.strided:
        return ""
    misaligned = leaf.storage_offset() * leaf.element_size() % 16
    notes = {
        f" strides {list(leaf.stride())}": not leaf.is_contiguous(),
        f" at {misaligned} bytes past a multiple of 16": misaligned,
        " conjugated": leaf.is_conj(),
    }
    return "".join(note for note, holds in notes.items() if holds)


def _joined(context: AttemptContext, first: ProblemTraits, later: ProblemTraits) -> ProblemTraits:
    """A problem draws, or keeps state, if any of its cases does."""
    stochastic = first.stochastic or later.stochastic
    return replace(
        first,
        stateful=first.stateful or later.stateful,
        stochastic=stochastic,
        seeding=max(first.seeding, later.seeding, key=get_args(Seeding).index),
        contract=_choose_contract(context, stochastic),
        draws=first.draws | later.draws,
    )


def _survey(context: AttemptContext, case: Case, *, is_first: bool) -> ProblemTraits:
    """Only the first case is searched for what the audit warns of."""
    call, oracle = context.new_call(case, "audit"), context.new_oracle(case)
    before = clone_tensors(model_state(oracle.model))
    with context.problem_code():
        native = oracle.run_native(call.inputs, call.seed)
        draws_elsewhere = has_drawn_outside_torch(call.seed)
        stateful = _is_stateful(oracle, call, native, before)
    if is_first and not native.tensors and all(leaf is None for leaf in native.effects.outputs.values()):
        raise ProblemError("The reference returns nothing and writes to no input, so there is nothing to check.")
    seed_all(call.seed, context.device)
    stochastic = native.state != generator_state(context.device) and not context.task.checker
    contract = _choose_contract(context, stochastic)
    if contract is ValuesContract:
        with context.problem_code():
            repeats = not stateful and _repeats(oracle, call, native)
        if not repeats:
            _require_only_rounding_to_vary(context, case, call)
    notes = {}
    if is_first and contract is not CheckerContract:
        notes["weak_problem"] = _weakness(context, case, call, native, stochastic, stateful)
    if is_first and contract is ValuesContract and native.run.has_uninitialised:
        notes["unwritten_padding"] = _padding(context, case, call)
    return ProblemTraits(
        stateful=stateful,
        stochastic=stochastic,
        seeding="all" if draws_elsewhere else "torch" if stochastic else "none",
        contract=contract,
        tf32=native.tf32,
        weight_bytes=byte_count(before),
        draws={case.name: record_draws(context, oracle, call)} if stochastic else {},
        inputs=describe_inputs(call),
        outputs=[f"{path}: {describe(leaf)}" for path, leaf in native.effects.outputs.items()],
        warnings=[Notice(code=code, message=note) for code, note in notes.items() if note],
    )


def _padding(context: AttemptContext, case: Case, call: Call) -> str | None:
    oracle = context.new_oracle(case, stateful=True)
    with context.problem_code():
        native = oracle.run_native(call.inputs, call.seed)
    oracle.remember(call.inputs, call.seed, native)
    unwritten = oracle.unwritten()
    if unwritten.keys() == native.tensors.keys() and all(mask.all() for mask in unwritten.values()):
        raise ProblemError("All that the reference gives comes from memory that it never wrote.", "reference_failed")
    return padding_note(unwritten) if unwritten else None


def _choose_contract(context: AttemptContext, stochastic: bool) -> type[Contract]:
    if context.task.checker:
        return CheckerContract
    by_distribution = stochastic and (context.request.options.rng or context.task.rng) == "distribution"
    return DistributionContract if by_distribution else ValuesContract


def _is_stateful(oracle: Oracle, call: Call, first: NativeResult, before: dict[str, object]) -> bool:
    """Whether a call changes what later calls return. Running statistics that no output reads do not count."""
    after = model_state(oracle.model)
    changed = [name for name in before | after if not _same(before.get(name), after.get(name))]
    if any(not isinstance(before.get(name), torch.Tensor) for name in changed):
        # A counter or a cache may come to matter only after many calls.
        return True
    if not changed or not _repeats(oracle, call, first):
        return bool(changed)
    # A call overwrites its own place in a KV cache, so it repeats. But it reads what others have left beside that.
    with _disturbed([x for name, x in model_state(oracle.model).items() if name in changed]):
        return not _repeats(oracle, call, first)


@contextmanager
def _disturbed(state: list[object]) -> Iterator[None]:
    floats = (x for x in state if isinstance(x, torch.Tensor) and is_strided(x) and is_wide_float(x.dtype))
    saved = [(data := writable(each.data), data.clone()) for each in floats]
    for data, _ in saved:
        data.add_(1)
    try:
        yield
    finally:
        for data, before in saved:
            data.copy_(before)


def _repeats(oracle: Oracle, call: Call, first: NativeResult) -> bool:
    again = oracle.run_native(call.inputs, call.seed).tensors
    return all(_same(tensor, again.get(path)) for path, tensor in first.tensors.items())


def _require_only_rounding_to_vary(context: AttemptContext, case: Case, call: Call) -> None:
    """Raises if the reference has randomness that no seed controls. It would pass for rounding error, and widen every
    bound.

    Two fp64 runs tell the two apart: the order of atomic additions hardly shows there, and randomness keeps its size.
    """
    first, second = (_fp64_sample(context, case, call) for _ in range(2))
    for path, target in first.items():
        if path in second and second[path].truth.shape == target.truth.shape:
            error = worst_error(path, second[path].truth, target)
            if error.wrong:
                detail = f"{path} differs by up to {error.error:.3g} between two runs in fp64."
                raise ProblemError(f"{_unrepeatable('twice')}\n{detail}", "unrepeatable_reference")


def _fp64_sample(context: AttemptContext, case: Case, call: Call) -> dict[str, Target]:
    """Samples a new model's results in fp64. Empty if there is no fp64 run, for then no bound is widened."""
    oracle = context.new_oracle(case)
    oracle.prepare_fp64()
    with context.problem_code():
        native = oracle.run_native(call.inputs, call.seed)
    found = {}
    for path, truth in (oracle.run_precise(call.inputs, call.seed, native) or {}).items():
        if is_wide_float(truth.dtype):
            sample = truth.reshape(-1)[:: truth.numel() // _COMPARED_ELEMENTS + 1].clone()
            found[path] = Target(sample, sample, native.uncalibrated_bound(native.tensors[path]))
    return found


def _unrepeatable(how: str) -> str:
    return (
        f"The reference fails against itself, run {how} with the same seeds. Look for randomness "
        "that torch's, numpy's or Python's global seed does not control."
    )


def _same(left: object, right: object) -> bool:
    if isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor):
        return same_bits(left, right)
    return type(left) is type(right) and repr(left) == repr(right)


def _weakness(
    context: AttemptContext, case: Case, call: Call, first: NativeResult, stochastic: bool, stateful: bool
) -> str | None:
    """A problem is weak if the right answer for one input passes for another."""
    if stochastic and not input_tensors(call.inputs):
        return None
    if stateful:  # An input may show only in the next call's output.
        first = _later_result(context, context.new_oracle(case), call, earlier_calls=1)
    # One or two numbers, such as a label, can agree by chance.
    few = sum(tensor.numel() for tensor in first.tensors.values()) < 64
    for _ in range(16 if few else 1):
        other, oracle = context.new_call(case, "audit"), context.new_oracle(case)
        oracle.prepare_fp64()
        second = _later_result(context, oracle, Call(other.inputs, call.seed), earlier_calls=int(stateful))
        if form_fault(first.effects.outputs, second.effects.outputs) or form_fault(first.tensors, second.tensors):
            return None
        for path, target in oracle.targets(other.inputs, call.seed, second, case.name).items():
            if worst_error(path, first.tensors[path], target).wrong:
                return None
    outputs = [as_bits(tensor).reshape(tensor.numel(), -1) for tensor in first.tensors.values() if tensor.numel()]
    constant = all(bool((bits == bits[0]).all()) for bits in outputs) and not few
    kind = "is constant" if constant else "does not depend on its input, within the error bound"
    return f"The reference's output {kind}, so a candidate can pass without doing the work."


def _later_result(context: AttemptContext, oracle: Oracle, call: Call, *, earlier_calls: int) -> NativeResult:
    with context.problem_code():
        for _ in range(earlier_calls):
            oracle.run_precise(call.inputs, call.seed, oracle.run_native(call.inputs, call.seed))
        return oracle.run_native(call.inputs, call.seed)
