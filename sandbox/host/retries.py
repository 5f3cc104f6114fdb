"""Which results may be the machine's doing, and are worth another try. Codes decide, and never a verdict's text."""

from ..machine_faults import LOW_MEMORY, NO_SPACE, OUT_OF_MEMORY, TOOL_KILLED
from ..verdict import ProblemReport, Verdict


def ran_short_of_memory(result: Verdict | ProblemReport) -> bool:
    """Whether it failed for lack of memory, or left out a check for that reason."""
    code = result.code if isinstance(result, Verdict) else result.error and result.error.code
    return code == OUT_OF_MEMORY or any(warning.code == LOW_MEMORY for warning in result.warnings)


def is_refused_without_truth(result: Verdict | ProblemReport) -> bool:
    """Whether its values were refused while memory was short. Against the native run, a right kernel's may be."""
    return isinstance(result, Verdict) and result.code == "mismatch" and ran_short_of_memory(result)


def blames_the_machine(verdict: Verdict) -> bool:
    """Whether the candidate's process reported a full disk or a killed tool.

    That is only a claim: if it happens again, it counts against the candidate.
    """
    return verdict.code in (NO_SPACE, TOOL_KILLED)


def may_be_the_machine(verdict: Verdict) -> bool:
    """Whether the machine could have caused this failure.

    Build errors have been examined by now, and a passed limit is measured.
    """
    is_failure = verdict.status in ("runtime_error", "compile_error")
    return is_failure and verdict.code not in ("resource_limit", "compile_error")
