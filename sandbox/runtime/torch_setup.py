"""What judges and runners do alike before they run a problem."""

import sys

import torch

from ...problems.formats.load import load_task
from ...problems.task import Task
from ...problems.tensors.seeds import seed_all
from ..ipc.messages import StagedProblem


def open_device(kind: str) -> torch.device:
    """Each process sees only its own GPU."""
    if kind == "cpu":
        return torch.device("cpu")
    torch.cuda.init()
    torch.cuda.synchronize()
    return torch.device("cuda", 0)


def open_task(staged: StagedProblem, device: torch.device) -> Task:
    sys.path.insert(0, str(staged.folder))
    # What a problem draws at import must be the same in every process.
    seed_all(0, device)
    task = load_task(staged.problem(), staged.folder, staged.settings)
    if staged.settings.allow_tf32 is not None:
        task.allow_tf32 = staged.settings.allow_tf32
    if task.allow_tf32 is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = task.allow_tf32
    return task


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
