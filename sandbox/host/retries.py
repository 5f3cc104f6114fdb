"""Which results may be the machine's doing, and are worth another try. Codes decide, and never a verdict's text."""

from ..machine_faults import LOW_MEMORY, NO_SPACE, OUT_OF_MEMORY, TOOL_KILLED
from ..verdict import ProblemReport, Verdict


def ran_short_of_memory(result: Verdict | ProblemReport) -> bool:
    """Whether it failed for that, or left out a part of its checks."""
    code = result.code if isinstance(result, Verdict) else result.error and result.error.code
    return code == OUT_OF_MEMORY or any(warning.code == LOW_MEMORY for warning in result.warnings)


def blames_the_machine(verdict: Verdict) -> bool:
    """Only the candidate's process says so. If the same happens again, it is its own doing."""
    return verdict.code in (NO_SPACE, TOOL_KILLED)


def may_be_the_machine(verdict: Verdict) -> bool:
    """Builds have been looked into by now, and a limit is measured."""
    is_failure = verdict.status in ("runtime_error", "compile_error")
    return is_failure and verdict.code not in ("resource_limit", "compile_error")
