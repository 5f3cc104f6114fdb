"""What judges and runners do alike before they run a problem."""

import functools
import sys
from collections.abc import Callable

import torch

from ...problems.formats.load import load_task
from ...problems.task import Model, Task
from ...problems.tensors.contents import model_state
from ...problems.tensors.gpu_memory import unused_cache_bytes
from ...problems.tensors.seeds import seed_all
from ...problems.tensors.weights import other_initial_values, vary_constants, weights_of
from ..ipc.messages import OtherConstants, StagedProblem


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
    task.allow_reused_outputs |= staged.settings.allow_reused_outputs
    if task.allow_tf32 is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = task.allow_tf32
    return task


def build_with(constants: OtherConstants | None, build: Callable[[], Model]) -> Model:
    if constants is None:
        return build()
    with other_initial_values(constants.values, uniform=constants.uniform):
        model = build()
    others = [held for name, held in model_state(model).items() if name in constants.also and torch.is_tensor(held)]
    vary_constants([*weights_of(model).values(), *others], constants.values, uniform=constants.uniform)
    return model


def flush_cache(device: torch.device) -> None:
    """Flushes the GPU's L2 cache by reading. Writing would charge the next kernel for the write-back."""
    if device.type == "cuda":
        cache_filler().amax()


@functools.cache
def cache_filler() -> torch.Tensor:
    return torch.zeros(torch.cuda.get_device_properties(0).L2_cache_size // 2, device="cuda")


def release_gpu_cache(*, beyond: float = 0) -> None:
    """Empties torch's GPU cache, if it exceeds this share of the memory.

    The driver frees and allocates for one process at a time.
    """
    if torch.cuda.is_initialized() and unused_cache_bytes() > beyond * torch.cuda.get_device_properties(0).total_memory:
        torch.cuda.empty_cache()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch._C._cuda_synchronize()
