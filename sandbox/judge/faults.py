"""How a stage of the judge ends an attempt."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from kernelloop.errors import InfraError, ProblemError

from ..ipc.tracebacks import own_traceback
from ..machine_faults import OUT_OF_MEMORY, code_of_error
from ..verdict import Status, Verdict, VerdictError


class Rejected(VerdictError):
    """The code in a runner is at fault."""

    def __init__(self, status: Status, code: str, feedback: str, **evidence: Any) -> None:
        super().__init__(Verdict(status=status, code=code, feedback=feedback, **evidence))

    def without_frames(self) -> "Rejected":
        """The frames of a failed comparison hold its tensors, which may fill the device."""
        return self.with_traceback(None)

    def amended(self, *, before: str = "", after: str = "", **changes: Any) -> "Rejected":
        feedback = "\n".join(part for part in (before, self.verdict.feedback, after) if part)
        self.verdict = self.verdict.model_copy(update={"feedback": feedback, **changes})
        return self


class ReferenceFailed(ProblemError):
    """A runner that holds the reference failed."""

    def __init__(self, rejection: Rejected, code: str, opening: str = "") -> None:
        code = OUT_OF_MEMORY if rejection.verdict.code == OUT_OF_MEMORY else code
        super().__init__(f"{opening}\n{rejection.verdict.feedback}".strip(), code)


@contextmanager
def problem_code(folder: Path) -> Iterator[None]:
    """Whatever is raised inside is the problem's fault."""
    try:
        yield
    except (ProblemError, InfraError, torch.OutOfMemoryError):
        raise
    except ModuleNotFoundError as error:
        message = f"The problem needs the package `{error.name}`, which is not installed where kernelloop runs."
        raise ProblemError(message, "missing_package") from None
    except (Exception, SystemExit) as error:
        if code_of_error(error) == OUT_OF_MEMORY:  # As cuBLAS or the driver reports it.
            raise torch.OutOfMemoryError(str(error)) from None
        raise ProblemError(
            f"The problem's own code failed:\n{own_traceback(error, folder)}", "reference_failed"
        ) from None
