"""What a judge keeps between attempts at its problem: the task, its traits, the baselines and a spare runner."""

import gc

import torch

from kernelloop.errors import InfraError

from ...problems.called import called_source
from ...problems.task import Task
from ..ipc.messages import JudgeRequest
from ..runtime.heap import release_free_memory
from ..runtime.torch_setup import open_device, open_task, release_gpu_cache
from ..verdict import ProblemReport, Verdict
from .audit import ProblemTraits, audit_problem
from .checks.under_tools import sanitize
from .context import AttemptContext
from .contracts.distribution import DistributionContract
from .faults import Rejected, problem_code
from .runners import RunnerHandle, WorkerChannel
from .spare import Spare
from .stages import Trial, all_warnings, profile_call, run_stages
from .timing.baselines import Baselines

_SLOW_TO_DRAW_BYTES = 2**27
"""A baseline with such weights draws them beside the candidate. Any other starts once it is needed."""
_KEPT_FOR_A_MOMENT = 1 / 20
"""Of the GPU's memory, in case another attempt is waiting."""


class Session:
    def __init__(self, worker: WorkerChannel) -> None:
        self._worker = worker
        self._task: Task | None = None
        self._traits: ProblemTraits | None = None
        self._untold: ProblemTraits | None = None
        self._baselines = Baselines(worker)
        self._spare = Spare(worker)
        self._candidate: RunnerHandle | None = None
        self._attempts = 0

    def new_traits(self) -> str | None:
        """The audit's findings as text, returned once by the judge that made the audit."""
        found, self._untold = self._untold, None
        return found.to_text() if found else None

    def judge(self, request: JudgeRequest) -> Verdict:
        spare = self._spare.take()
        # Started first, so that its CUDA context is made while the judge gets ready.
        candidate = self._candidate = spare or self._worker.open_runner("candidate", request.staged)
        context, traits = self._prepare(request)
        try:
            if not spare:
                candidate.await_start()
            candidate.allow(request.options.timeout)
            pair = traits.pair(context, candidate)
            return run_stages(Trial(pair, traits, self._baselines, after_timing=lambda: self._expect_more(request)))
        except Rejected as rejection:
            verdict = rejection.verdict
            if request.options.sanitize and verdict.code == "illegal_memory_access":
                verdict = self._explained_by_sanitizer(context, traits, verdict)
            return verdict.model_copy(update={"warnings": all_warnings(traits, context)})
        finally:
            context.calls.close()

    def describe(self, request: JudgeRequest) -> ProblemReport:
        context, traits = self._prepare(request)
        try:
            # The profiler slows a process for good, so this baseline is not kept for timing.
            pair = traits.pair(context, self._baselines.eager(request))
            pair.start(context.task.cases[0])
            pair.check(context.new_call(pair.case, "profile"))
            kernels = profile_call(pair) or []
            compiled = self._baselines.generated_code(pair) if request.options.show_compiled else []
            pair.runner.end()
            called = _called_by(context)
        finally:
            context.calls.close()
        return ProblemReport(
            warnings=traits.warnings,
            cases=[case.name for case in context.task.cases],
            inputs=traits.inputs,
            outputs=traits.outputs,
            stateful=traits.stateful,
            tf32=traits.tf32,
            rng=("distribution" if traits.contract is DistributionContract else "stream")
            if traits.stochastic
            else None,
            draws=next(iter(traits.draws.values()), [])[:200],
            kernels=kernels,
            called=called,
            compiled=compiled,
        )

    def rest(self, request: JudgeRequest) -> bool:
        """Between attempts, hold no more memory than is needed to stay warm. Returns whether it can judge again."""
        if candidate := self._candidate:
            self._candidate = None
            candidate.end()
            self._expect_more(request)
        try:
            self._baselines.rest()
            gc.collect()
            release_free_memory()
            self._spare.settle()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                release_gpu_cache(beyond=_KEPT_FOR_A_MOMENT)
        except (RuntimeError, InfraError):
            return False
        return True

    def _expect_more(self, request: JudgeRequest) -> None:
        """Starts a spare runner from a problem's second attempt on, since more attempts are then likely."""
        if self._attempts > 1:
            self._spare.start(request.staged)

    def _prepare(self, request: JudgeRequest) -> tuple[AttemptContext, ProblemTraits]:
        self._attempts += 1
        self._baselines.forget_the_dead()
        self._traits = self._traits or (ProblemTraits.from_text(request.traits) if request.traits else None)
        if self._traits is None or self._traits.weight_bytes > _SLOW_TO_DRAW_BYTES:
            self._baselines.start_eager(request)
        self._worker.access.begin(request)
        device = open_device(request.staged.device)
        if self._task is None:
            with problem_code(request.staged.folder):
                self._task = open_task(request.staged, device)
        if self._traits is None:
            eager = self._baselines.eager(request)
            self._worker.access.hold("shared")
            # Under a seed of its own, so that a problem has the same traits and warnings in every verdict.
            audit = AttemptContext(request.model_copy(update={"secret": 0}), self._task, device, self._worker)
            try:
                self._traits = self._untold = audit_problem(audit, eager)
            finally:
                audit.calls.close()
            del audit
        self._worker.access.hold("shared")
        self._worker.access.yield_device()
        return AttemptContext(request, self._task, device, self._worker), self._traits

    def _explained_by_sanitizer(self, context: AttemptContext, traits: ProblemTraits, verdict: Verdict) -> Verdict:
        try:
            sanitize(context, traits, context.task.cases[0])
        except Rejected as rejection:
            return verdict.model_copy(update={"feedback": rejection.verdict.feedback})
        return verdict


def _called_by(context: AttemptContext) -> list[str]:
    task, staged = context.task, context.request.staged
    with problem_code(staged.folder), torch.no_grad():
        model, inputs = (
            task.build_reference(task.cases[0], context.device),
            task.make_inputs(task.cases[0], context.device),
        )
        return called_source(lambda: model(*inputs.args, **inputs.kwargs), staged.folder / staged.entry)
