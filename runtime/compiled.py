"""Runs a module's `forward` through `torch.compile`. The runtime's private imports of Inductor stand here."""

import functools
import importlib
import itertools
import threading
import types
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.autograd.graph import get_gradient_edge

from .embeddings import keep_embeddings
from .generators import torch_generators
from .gradients import Recomputation
from .guards.matching import Refusal, warn_once
from .stand_in import StandIn
from .tensors.tree import flatten, objects_among, with_parts

_OWN_MODES = {"cpp_wrapper": {"cpp_wrapper": True}}
_TORCHS_GRAPHS = "triton.cudagraphs"
_SHARE_OF_ACTIVATIONS = 0.95
"""Just under all, which makes Inductor compute cheap ones again in place of keeping them."""
_numbers = itertools.count()
_replayed_steps: weakref.WeakSet[Recomputation] = torch.__dict__.setdefault("_kernelloop_steps", weakref.WeakSet())
"""Of the whole process, as torch's graphs share one pool."""


class CompiledForward(StandIn):
    """It has no guards but Dynamo's, which miss hooks. `PlannedForward` lies above it, and decides what reaches it."""

    def __init__(self, model: torch.nn.Module, package: Path, mode: str, *, saves_memory: bool = False) -> None:
        super().__init__(model, package)
        self.mode, self.saves_memory = mode, saves_memory
        self._start()

    def _start(self) -> None:
        inductor = importlib.import_module("torch._inductor")
        self.failure: Refusal | None = None
        self._retains_graphs = False
        """Set once a backward pass has. Such steps are quicker without replays."""
        self.form = threading.local()
        """Its `key` names the form of the call that is underway. Each form has Dynamo's limit of graphs to itself."""
        self._options = _OWN_MODES.get(self.mode) or inductor.list_mode_options(self.mode)
        self._functions: dict[Any, Callable[..., Any]] = {}
        self._number, self._thread = next(_numbers), threading.current_thread()
        if self._options.get(_TORCHS_GRAPHS):
            importlib.import_module("torch._inductor.cudagraph_trees")  # They work only in the thread that does this.

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: vars(self)[name] for name in ("model", "package", "previous", "is_removed", "mode", "saves_memory")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_removed or torch.compiler.is_compiling() or (form := getattr(self.form, "key", None)) is None:
            return self.reference(*args, **kwargs)
        trains, is_own_thread = torch.is_grad_enabled(), threading.current_thread() is self._thread
        may_replay = is_own_thread and not (trains and self._retains_graphs) and _is_pool_free()
        replays = may_replay and bool(self._options.get(_TORCHS_GRAPHS))
        if (function := self._functions.get((form, replays))) is None:
            function = self._functions[form, replays] = self._compile(self.reference, replays=replays)
        if trains:
            # Compiled code has no second derivative.
            device = next((x.device.index for x in self.model.parameters()), None)
            recomputation = Recomputation(self.model, (args, kwargs), torch_generators(device), stateful=False)
            if replays:
                recomputation.on_retained = lambda: setattr(self, "_retains_graphs", True)
                _replayed_steps.add(recomputation)
            return recomputation.attached_to(function(*args, **kwargs))
        if not replays:
            return function(*args, **kwargs)
        torch.compiler.cudagraph_mark_step_begin()
        output = function(*args, **kwargs)
        # The next replay would overwrite these.
        parts = flatten(output, outside=(*map(id, objects_among(args, kwargs)),))
        return with_parts(output, (x.clone() if isinstance(x, torch.Tensor) else x for x in parts))

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Another function, in this mode."""
        if function not in self._functions:
            self._functions[function] = self._compile(function, replays=False)
        return self._functions[function]

    def _compile(self, reference: Callable[..., Any], *, replays: bool) -> Callable[..., Any]:
        # Inductor's own generator would give other numbers than the model does.
        options = self._options | {_TORCHS_GRAPHS: replays, "fallback_random": True}

        def forward(*args: Any, **kwargs: Any) -> Any:
            return reference(*args, **kwargs)

        def backend(graph: Any, inputs: list[Any]) -> Any:
            signals = importlib.import_module("torch._dynamo.exc")
            try:
                if not torch.is_grad_enabled():
                    return importlib.import_module("torch._inductor").compile(graph, inputs, options)
                return _compile_for_training(graph, inputs, options, saves_memory=self.saves_memory)
            except (signals.RestartAnalysis, signals.SkipFrame):
                raise
            except Exception as error:  # Earlier graphs of this call may have run, so it cannot start again.
                self.failure = Refusal("torch.compile failed", f"{type(error).__name__}: {str(error)[:1000]}")
                warn_once(self.failure)
                return graph.forward

        # Dynamo keeps graphs by the code object, and what it learned about sizes by its name.
        code = forward.__code__.replace(co_name=f"{reference.__name__}_{self._number}")
        return torch.compile(types.FunctionType(code, globals(), closure=forward.__closure__), backend=backend)


def _is_pool_free() -> bool:
    """A replay overwrites the activations of the one before it. A checkpoint would want to drop or move them."""
    is_awaited = any(step.may_go_backward for step in _replayed_steps)
    return not is_awaited and torch._C._autograd._top_saved_tensors_default_hooks(True) is None  # pyright: ignore


def _compile_for_training(
    graph: Any, inputs: list[Any], options: dict[str, Any], *, saves_memory: bool
) -> Callable[..., Any]:
    """Its backward pass can be made twice, and stays out of a second derivative."""
    # One that reuses its saved tensors' memory runs only once. torch's switch for that must also be off when it runs.
    keeps_tensors = patch("torch._functorch._aot_autograd.graph_compile.collect_bw_donated_buffer_idxs", lambda *_: [])
    budget = {"activation_memory_budget": _SHARE_OF_ACTIVATIONS} if saves_memory else {}
    if saves_memory and any(getattr(each, "is_cuda", False) for each in inputs):
        keep_embeddings(graph)
    with (
        keeps_tensors,
        importlib.import_module("torch.compiler.config").patch(cache_key_tag="keeps saved tensors"),
        importlib.import_module("torch._functorch.config").patch(budget),
    ):
        compiled = importlib.import_module("torch._inductor").compile(graph, inputs, options)

    def run(*args: Any) -> Any:
        outputs = compiled(*args)
        for node in {each.grad_fn for each in flatten(outputs) if isinstance(each, torch.Tensor) and each.grad_fn}:
            node.register_hook(_without_zeros)
        return outputs

    return functools.partial(_ReplayedStep.apply, compiled) if options[_TORCHS_GRAPHS] else run


class _ReplayedStep(torch.autograd.Function):
    """Keeps the graphs' pool to itself. What it returns are copies, and a backward pass runs only if it is needed."""

    @staticmethod
    def forward(ctx: Any, compiled: Callable[..., Any], *args: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.sources = {at: x.detach().requires_grad_() for at, x in enumerate(args) if ctx.needs_input_grad[at + 1]}
        with torch.enable_grad():
            outputs = compiled(*(ctx.sources.get(at, x) for at, x in enumerate(args)))
        ctx.edges = [get_gradient_edge(x) if torch.is_tensor(x) and x.requires_grad else None for x in outputs]
        copies = [x.detach().clone() if torch.is_tensor(x) else x for x in outputs]
        ctx.mark_non_differentiable(
            *(x for x, edge in zip(copies, ctx.edges, strict=True) if torch.is_tensor(x) and not edge)
        )
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        used = [(edge, x) for edge, x in zip(ctx.edges, upstream, strict=True) if edge and x is not None]
        gradients: dict[int, Any] = {}
        if used:
            edges, upstreams = zip(*used, strict=True)
            found = torch.autograd.grad(edges, [*ctx.sources.values()], upstreams, allow_unused=True)
            gradients = {at: x for at, x in zip(ctx.sources, found, strict=True) if x is not None}
        copies = dict(zip(gradients, torch._foreach_mul([*gradients.values()], 1), strict=True)) if gradients else {}
        return tuple(copies.get(at - 1) for at in range(len(ctx.needs_input_grad)))


def _without_zeros(gradients: tuple[Any, ...], upstream: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Given no gradient, compiled code still returns zeros, and those cannot be differentiated."""
    return (None,) * len(gradients) if all(each is None for each in upstream) else None
