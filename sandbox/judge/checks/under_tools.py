"""One more call of a candidate, in a runner of its own, under compute-sanitizer or Nsight Compute."""

from ....problems.task import Case
from ...devices.tools import bare_name, counters_by_kernel, sanitizer_report
from ...ipc.messages import CallMode, Role
from ...verdict import KernelTime
from ..audit import Audit
from ..calls import Bench
from ..faults import Rejected

_SLOWDOWN = 5


def sanitize(bench: Bench, audit: Audit, case: Case) -> None:
    output, failure = _call_under_tool(bench, audit, case, "sanitized", ["plain"])
    if report := sanitizer_report(output):
        raise Rejected("incorrect", "invalid_memory_access", f"compute-sanitizer found a bad access:\n{report}")
    if failure:
        bench.warn("not_sanitized", f"It could not be run under compute-sanitizer. {failure}")


def with_counters(bench: Bench, audit: Audit, case: Case, kernels: list[KernelTime]) -> list[KernelTime]:
    output, failure = _call_under_tool(bench, audit, case, "counted", ["plain", "counted"])
    if not (counters := counters_by_kernel(output)):
        reason = next((line for line in output.splitlines() if line.startswith("==ERROR==")), failure or "")
        bench.warn("no_counters", f"Nsight Compute gave no counters. {reason[:500]}".strip())
    return [kernel.model_copy(update={"counters": counters.get(bare_name(kernel.name), {})}) for kernel in kernels]


def _call_under_tool(
    bench: Bench, audit: Audit, case: Case, role: Role, modes: list[CallMode]
) -> tuple[str, str | None]:
    """Returns what was printed, and why the calls failed, if they did."""
    if bench.device.type != "cuda":
        return "", "It works on GPU kernels only."
    seconds = _SLOWDOWN * bench.job.options.timeout
    bench.worker.tell("patience", seconds=seconds)
    peer, failure = bench.worker.open_runner(role, bench.job.setting, seconds), None
    try:
        peer.receive()
        peer.ask("load", source=bench.job.source)
        subject = audit.subject(bench, peer)
        subject.start(case)
        for mode in modes:
            subject.check(bench.new_call(case, role), mode)
    except Rejected as rejection:
        failure = rejection.verdict.feedback
    # A tool prints its report when the runner exits by itself.
    return peer.end(gently=True).output, failure
