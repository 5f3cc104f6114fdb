"""One more call of a candidate, in a runner of its own, under compute-sanitizer or Nsight Compute."""

from ....problems.task import Case
from ...devices.tools import bare_name, counters_by_kernel, sanitizer_report
from ...ipc.messages import (
    CallMode,
    LoadCandidate,
    NeedsTime,
    RunnerRole,
)
from ...times import KernelTime
from ..audit import ProblemTraits
from ..context import AttemptContext
from ..faults import Rejected

_SLOWDOWN = 5


def sanitize(context: AttemptContext, traits: ProblemTraits, case: Case) -> None:
    output, failure = _call_under_tool(context, traits, case, "sanitized", ["plain"])
    if report := sanitizer_report(output):
        raise Rejected("incorrect", "invalid_memory_access", f"compute-sanitizer found a bad access:\n{report}")
    if failure:
        context.warn("not_sanitized", f"It could not be run under compute-sanitizer. {failure}")


def with_counters(
    context: AttemptContext, traits: ProblemTraits, case: Case, kernels: list[KernelTime]
) -> list[KernelTime]:
    output, failure = _call_under_tool(context, traits, case, "counted", ["plain", "counted"])
    if not (counters := counters_by_kernel(output)):
        reason = next((line for line in output.splitlines() if line.startswith("==ERROR==")), failure or "")
        context.warn("no_counters", f"Nsight Compute gave no counters. {reason[:500]}".strip())
    return [kernel.model_copy(update={"counters": counters.get(bare_name(kernel.name), {})}) for kernel in kernels]


def _call_under_tool(
    context: AttemptContext, traits: ProblemTraits, case: Case, role: RunnerRole, modes: list[CallMode]
) -> tuple[str, str | None]:
    """Returns what was printed, and why the calls failed, if they did."""
    if context.device.type != "cuda":
        return "", "It works on GPU kernels only."
    seconds = _SLOWDOWN * context.request.options.timeout
    context.worker.tell(NeedsTime(seconds=seconds))
    runner, failure = context.worker.open_runner(role, context.request.staged, seconds), None
    try:
        runner.receive()
        runner.ask(LoadCandidate(source=context.request.source or ""))
        pair = traits.pair(context, runner)
        pair.start(case)
        for mode in modes:
            pair.check(context.new_call(case, role), mode)
    except Rejected as rejection:
        failure = rejection.verdict.feedback
    # A tool prints its report when the runner exits by itself.
    return runner.end(gently=True).output, failure
