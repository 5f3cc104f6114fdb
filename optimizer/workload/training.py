"""What a study needs of a workload that trains: its phases, its memory, its loss head, and further runs to check."""

import gc
import inspect
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ...problems.tensors.contents import byte_count
from ...runtime.chunked_loss import loss_and_gradient
from ...runtime.loss_head import LossHead
from ...runtime.stand_in import StandIn
from ...sandbox.runtime.torch_setup import synchronize
from .backward import BackwardPass, around_backward, trainable_weights
from .entries import installed
from .report import TrainingProfile
from .shares import Exercise
from .targets import ModuleGroup, intercepted

_MOVED_BY = 0.1
_SIZE_OF_ZEROS = 0.1
_LEAST_LOGITS = 0.005
"""As a share of the weights. For fewer, as a classifier has, a loss head only costs time."""


@torch.no_grad()
def move_weights(model: torch.nn.Module, seed: int) -> None:
    """As long training would, without a trace. A stale copy is then far off, and an adapter of zeros has gradients."""
    for number, weight in enumerate(trainable_weights(model).values()):
        generator = torch.Generator(weight.device).manual_seed(seed + number)
        noise = torch.randn(weight.shape, generator=generator, device=weight.device)
        size = weight.float().square().mean().sqrt()
        weight.data.add_((noise * _MOVED_BY * torch.where(size > 0, size, _SIZE_OF_ZEROS)).to(weight.dtype))


class _AsTrainer(StandIn):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        counted = {"num_items_in_batch": (kwargs["labels"] != -100).sum()} if kwargs.get("labels") is not None else {}
        return self.reference(*args, **counted | kwargs)


def suits_trainer(model: torch.nn.Module) -> bool:
    kinds = {each.kind for each in inspect.signature(model.forward).parameters.values()}
    return hasattr(model, "config") and inspect.Parameter.VAR_KEYWORD in kinds


@contextmanager
def as_under_trainer(model: Any) -> Iterator[None]:
    """transformers' `Trainer` turns the cache off, and passes the count of the labels."""
    with patch.object(model.config, "use_cache", False, create=True), installed([_AsTrainer(model, None)]):
        yield


def find_loss_head(model: torch.nn.Module, run: Exercise) -> dict[str, str] | None:
    """The path of the linear layer whose output goes to `cross_entropy` inside the model, and that of the rest."""
    called: list[str] = []
    with ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(lambda *_, path=path: called.append(path)))
        run()
    linear = (x for x in reversed(called) if x and type(model.get_submodule(x)).forward is torch.nn.Linear.forward)
    if (head := next(linear, None)) is None:
        return None
    with ExitStack() as stack:
        stack.enter_context(installed([lazy := LossHead(model.get_submodule(head), None)]))
        call = stack.enter_context(lazy.fusing(loss_and_gradient))
        # A loss outside the model's call is not fused in a package.
        stack.enter_context(model.register_forward_pre_hook(lambda *_: setattr(call, "is_open", True)))
        stack.enter_context(model.register_forward_hook(lambda *_: setattr(call, "is_open", False)))
        run()
    has_many = sum(call.fused_logits) >= _LEAST_LOGITS * sum(each.numel() for each in model.parameters())
    rest = [path for path in dict.fromkeys(called) if path and not f"{head}.".startswith(f"{path}.")]
    if not (has_many and rest):
        return None
    body = max(rest, key=lambda path: (sum(x.numel() for x in model.get_submodule(path).parameters()), -len(path)))
    return {"head": head, "body": body}


def peak_bytes(model: torch.nn.Module, run: Callable[[], object], device: torch.device, own_bytes: int) -> int:
    """On a GPU, all that torch has reserved, graphs' pools included, less the study's `own_bytes`."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_reserved() - own_bytes
    with (profiler := torch.autograd.profiler.profile(profile_memory=True)):
        run()
    results: Any = profiler.kineto_results
    changes = sorted((each.start_ns(), each.nbytes()) for each in results.events() if each.name() == "[memory]")
    weights = byte_count([*model.parameters(), *model.buffers()])
    return weights + max(itertools.accumulate((size for _, size in changes), initial=0))


def profile_training(
    model: torch.nn.Module, groups: Sequence[ModuleGroup], run: Exercise, device: torch.device, peak: int
) -> TrainingProfile:
    seconds, held = _phases(model, run, device), Counter[str]()
    held["weights"] = byte_count([*model.parameters(), *model.buffers()])
    held["gradients"] = byte_count([*trainable_weights(model).values()])
    with register_optimizer_step_post_hook(
        lambda own, *_: held.__setitem__("optimizer state", byte_count([*own.state.values()]))
    ):
        held.update(_saved_for_backward(model, groups, run))
    shares = {name: round(seconds[name] / seconds["run"], 4) for name in ("forward", "backward", "optimizer")}
    return TrainingProfile(**shares, peak_bytes=peak, memory=dict((+held).most_common(8)))


def _phases(model: torch.nn.Module, run: Exercise, device: torch.device) -> Counter[str]:
    seconds: Any = Counter[str]()
    underway: list[str] = []

    def mark(name: str, sign: int) -> None:
        """Only the outermost counts: a checkpoint calls the model inside a backward pass."""
        underway.append(name) if sign < 0 else underway.pop()
        if len(underway) == (sign < 0):
            synchronize(device)
            seconds[name] += sign * time.perf_counter()

    def timed(own: BackwardPass, args: Any, kwargs: Any) -> Any:
        mark("backward", -1)
        found = own.function(*args, **kwargs)
        mark("backward", 1)
        return found

    with ExitStack() as stack:
        stack.enter_context(around_backward(model, timed))
        stack.enter_context(register_optimizer_step_pre_hook(lambda *_: mark("optimizer", -1)))
        stack.enter_context(register_optimizer_step_post_hook(lambda *_: mark("optimizer", 1)))
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(lambda *_: mark("forward", -1)))
            stack.enter_context(module.register_forward_hook(lambda *_: mark("forward", 1), always_call=True))
        start = time.perf_counter()
        run()
        synchronize(device)
    seconds["run"] = time.perf_counter() - start
    return seconds


def _saved_for_backward(model: torch.nn.Module, groups: Sequence[ModuleGroup], run: Exercise) -> Counter[str]:
    """The bytes that each class keeps for one backward pass, at the most."""
    weights = {x.untyped_storage().data_ptr() for x in (*model.parameters(), *model.buffers())}
    inside, most, saved = ["the loss"], Counter[str](), dict[int, tuple[str, int]]()

    def noting(group: ModuleGroup, _: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        inside.append(group.name)
        try:
            return forward(*args, **kwargs)
        finally:
            inside.pop()

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout == torch.strided and (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved.setdefault(storage.data_ptr(), (f"activations of {inside[-1]}", storage.nbytes()))
        return tensor.detach()

    def counted(own: BackwardPass, args: Any, kwargs: Any) -> Any:
        nonlocal most
        most = max(most, sum((Counter(dict([each])) for each in saved.values()), Counter[str]()), key=Counter.total)
        found = own.function(*args, **kwargs)
        saved.clear()
        return found

    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
    with intercepted(groups, noting), around_backward(model, counted), hooks:
        run()
    return most
