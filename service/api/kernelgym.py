"""The four routes that KernelGYM's trainer calls. It sends no header, so the token is part of the path."""

import hashlib
from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Path, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from kernelloop.errors import NotFound, ProblemError
from kernelloop.record import LINE
from kernelloop.settings import kernelgym_tolerance

from ...problems.source import catalog
from ...problems.spec import Problem, Tolerance
from ...sandbox.options import Options
from ...sandbox.verdict import Status, Verdict
from ..app.direct import DirectGateway
from ..records.attempts import Attempt, Details
from ..store import intake
from .context import Acting, PathId
from .waiting import wait_until

_ROUNDS = 3
"""How many attempts a task gets. The trainer penalises whatever is not `completed`, so our faults are run again."""
_PRIORITIES = {"low": -1, "high": 1}
_OUTCOMES: dict[Status, tuple[str, str | None]] = {
    "correct": ("completed", None),
    "incorrect": ("completed", "CORRECTNESS_ERROR"),
    "runtime_error": ("completed", "RUNTIME_ERROR"),
    "compile_error": ("failed", "COMPILATION_ERROR"),
    "invalid": ("failed", "VALIDATION_ERROR"),
    "timeout": ("timeout", "TIMEOUT_ERROR"),
    "problem_error": ("failed", "VALIDATION_ERROR"),
    "infra_error": ("failed", "SYSTEM_ERROR"),
    "built": ("failed", "RESOURCE_ERROR"),
}
_NOT_THE_KERNEL = ("problem_error", "infra_error", "built")


async def _token_in_path(token: Annotated[str, Path(description="A token that may submit.")]) -> None:
    """Only declares it. `Gate` has checked it."""


router = APIRouter(prefix="/kernelgym/{token}", tags=["KernelGYM"], dependencies=[Depends(_token_in_path)])


class GymTask(BaseModel):
    """Other fields, such as the numbers of trials, are accepted and ignored."""

    task_id: str = Field(max_length=100, pattern=LINE)
    reference_code: str
    kernel_code: str
    entry_point: str = Field(default="Model", pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,90}$")
    backend: str = "triton"
    detect_decoy_kernel: bool | None = None
    timeout: float = Field(default=300, gt=0, le=3600)
    priority: str = "normal"
    reference_backend: str | None = None


class GymResult(BaseModel):
    task_id: str
    status: str
    compiled: bool | None = None
    correctness: bool | None = None
    decoy_kernel: bool = False
    reference_runtime: float | None = None
    kernel_runtime: float | None = None
    speedup: float = 0.0
    metadata: dict[str, Any] = {}
    error_message: str | None = None
    error_code: str | None = None
    submitted_at: datetime
    completed_at: datetime | None = None
    processing_time: float | None = None


class GymHealth(BaseModel):
    status: Literal["healthy"] = "healthy"


@router.get("/health")
def gym_health(gateway: Acting) -> GymHealth:
    gateway.queue_state()
    return GymHealth()


@router.post("/evaluate")
async def gym_evaluate(task: GymTask, request: Request, gateway: Acting) -> GymResult:
    """Waits for the result for up to half the task's timeout. After that, it is `pending` or `processing`."""
    attempt = await run_in_threadpool(_submit, gateway, task)
    await wait_until(
        request, attempt, lambda: gateway.summary(attempt), lambda each: each.state == "done", task.timeout / 2
    )
    return await run_in_threadpool(_result, gateway, task.task_id)


@router.get("/status/{task_id:path}")
def gym_status(task_id: PathId, gateway: Acting) -> GymResult:
    return _result(gateway, task_id)


@router.get("/results/{task_id:path}")
def gym_results(task_id: PathId, gateway: Acting) -> GymResult:
    return _result(gateway, task_id)


def _submit(gateway: DirectGateway, task: GymTask) -> str:
    source = task.reference_code
    if task.entry_point != "Model":
        source += f"\n\nModel = {task.entry_point}\n"
    name = f"kernelgym-{hashlib.sha256(source.encode(errors='replace')).hexdigest()[:8]}"
    try:
        problem = catalog.problem_from_source(name, source)
    except ProblemError:
        # The trainer wants a 200 all the same. A judge will find the fault, and give it as `problem_error`.
        problem = Problem(name=name, files={"problem.py": source.encode(errors="replace")})
    fixed = kernelgym_tolerance()
    options = Options(
        tolerances={}
        if fixed is None
        else dict.fromkeys(("fp64", "fp32", "fp16", "bf16"), Tolerance(atol=fixed, rtol=fixed)),
        timeout=task.timeout,
        candidate_class=f"{task.entry_point}New",
        baselines=("eager", "compile") if "compile" in (task.reference_backend or "") else ("eager",),
        require_custom_kernel=task.backend == "triton"
        if task.detect_decoy_kernel is None
        else task.detect_decoy_kernel,
    )
    details = Details(labels={"kernelgym.task": task.task_id}, priority=_PRIORITIES.get(task.priority, 0))
    return gateway.submit(problem, task.kernel_code, options, details, key=_key(task.task_id, 0)).id


def _key(task_id: str, number: int) -> str:
    return f"kernelgym {number} {task_id}"


def _result(gateway: DirectGateway, task_id: str) -> GymResult:
    attempt = _current_attempt(gateway, task_id)
    times = {"task_id": task_id, "submitted_at": attempt.created_at, "completed_at": attempt.finished_at}
    if attempt.verdict is None or attempt.finished_at is None:
        return GymResult(status="pending" if attempt.state == "queued" else "processing", **times)
    seconds = (attempt.finished_at - attempt.created_at).total_seconds()
    return GymResult(processing_time=seconds, **times, **_translate(attempt, attempt.verdict))


def _current_attempt(gateway: DirectGateway, task_id: str) -> Attempt:
    with gateway.service.database.read() as connection:
        first = intake.recall(connection, gateway.caller.name, _key(task_id, 0))
    if first is None:
        raise NotFound(f"There is no task {task_id!r}.", "unknown_task")
    attempt = gateway.get(first)
    for number in range(1, _ROUNDS):
        if attempt.status != "infra_error" or attempt.code == "cancelled":
            break
        source = gateway.get(first, source=True).source or ""
        details = Details(labels=attempt.labels, parent=attempt.id)
        attempt = gateway.get(
            gateway.submit(attempt.problem_id, source, attempt.options, details, key=_key(task_id, number)).id
        )
    return attempt


def _translate(attempt: Attempt, verdict: Verdict) -> dict[str, Any]:
    status, error_code = _OUTCOMES[verdict.status]
    metadata: dict[str, Any] = {"attempt": attempt.id, "verdict": verdict.status, "code": verdict.code}
    result = {"status": status, "error_code": error_code, "metadata": metadata}
    if verdict.status in _NOT_THE_KERNEL:
        # `compiled` and `correctness` stay null: nothing is known against the kernel.
        message = f"Not the kernel's fault ({verdict.status}): {verdict.feedback}"
        return result | {"error_message": message} | ({"status": "cancelled"} if verdict.code == "cancelled" else {})
    if verdict.code == "no_custom_kernel":
        decoy = {"status": "completed", "error_code": None, "decoy_kernel": True}
        return result | decoy | {"compiled": True, "correctness": False, "error_message": verdict.feedback}
    result |= {
        "compiled": verdict.status not in ("compile_error", "invalid"),
        "correctness": verdict.status == "correct",
    }
    if not verdict.speedup or verdict.time_us is None:
        return result | {"error_message": verdict.feedback}
    kernels = [kernel for case in verdict.cases for kernel in case.kernels]
    metadata |= {
        "num_custom_kernels": sum(kernel.custom for kernel in kernels),
        "num_total_kernels": len(kernels),
        "custom_kernel_cuda_time_in_profiling_us": sum(kernel.total_us for kernel in kernels if kernel.custom),
        "total_kernel_run_time_in_profiling_us": sum(kernel.total_us for kernel in kernels),
        "hardware": attempt.hardware,
    }
    ratio, milliseconds = verdict.speedup.get("compile", verdict.speedup["eager"]).ratio, verdict.time_us / 1000
    return result | {"speedup": ratio, "kernel_runtime": milliseconds, "reference_runtime": milliseconds * ratio}
