"""What judges and runners do alike before they run a problem."""

import sys

import torch

from ...problems.formats.load import load_task
from ...problems.task import Task
from ...problems.tensors.seeds import seed_all
from ..ipc.messages import Setting


def open_device(kind: str) -> torch.device:
    """Each process sees only its own GPU."""
    if kind == "cpu":
        return torch.device("cpu")
    torch.cuda.init()
    torch.cuda.synchronize()
    return torch.device("cuda", 0)


def open_task(setting: Setting, device: torch.device) -> Task:
    sys.path.insert(0, str(setting.folder))
    # What a problem draws at import must be the same in every process.
    seed_all(0, device)
    task = load_task(setting.problem(), setting.folder, setting.settings)
    if setting.settings.allow_tf32 is not None:
        task.allow_tf32 = setting.settings.allow_tf32
    if task.allow_tf32 is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = task.allow_tf32
    return task


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
