"""Runs a module's `forward` through `torch.compile`."""

import importlib
import itertools
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from .draw_order import stream_options
from .embeddings import keep_embeddings
from .fused_attention import lift_query_masks
from .generators import torch_generators
from .gradients import Inventory, Recomputation
from .guards.matching import Refusal, warn_once
from .stand_in import StandIn
from .tensors.tree import flatten, objects_among, with_parts
from .training_graphs import CompiledStep

_OWN_MODES = {"cpp_wrapper": {"cpp_wrapper": True}}
_TORCHS_GRAPHS = "triton.cudagraphs"
_SHARE_OF_ACTIVATIONS = 0.95
"""Just under all, which makes Inductor compute cheap ones again in place of keeping them."""
_numbers = itertools.count()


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
        """Its `key` names the form of the call that is underway. Each form has Dynamo's limit of graphs to itself.
        Its `snapshot` is one of the model that holds."""
        self._inventory: tuple[object, Inventory] | None = None
        self._options = _OWN_MODES.get(self.mode) or inductor.list_mode_options(self.mode)
        if self._options.get("coordinate_descent_tuning"):
            # From such a bundle, torch 2.11 would tune most kernels all over again in each process.
            self._options = self._options | {"bundle_triton_into_fx_graph_cache": False}
        else:  # A bundled kernel would keep its tuning in the folder of the process that compiled it: the study's.
            self._options = self._options | {"autotune_local_cache": False}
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
        replays = is_own_thread and not trains and bool(self._options.get(_TORCHS_GRAPHS))
        if (function := self._functions.get((form, replays))) is None:
            function = self._functions[form, replays] = self._compile(self.reference, replays=replays)
        if trains:
            return self._train(function, args, kwargs)
        if not replays:
            return function(*args, **kwargs)
        torch.compiler.cudagraph_mark_step_begin()
        output = function(*args, **kwargs)
        # The next replay would overwrite these.
        parts = flatten(output, outside=(*map(id, objects_among(args, kwargs)),))
        return with_parts(output, (x.clone() if isinstance(x, torch.Tensor) else x for x in parts))

    def _train(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Compiled code has no second derivative, and a replay no second backward pass. Those go to the reference."""
        if self._inventory is None or self._inventory[0] is not self.form.snapshot:
            self._inventory = self.form.snapshot, Inventory.of(self.model)
        inventory = self._inventory[1]
        device = next((x.device.index for x in inventory.tensors), None)
        recomputation = Recomputation(inventory, (args, kwargs), torch_generators(device))
        if self._may_replay_training():
            recomputation.on_retained = lambda: setattr(self, "_retains_graphs", True)
        return recomputation.attached_to(function(*args, **kwargs))

    def _may_replay_training(self) -> bool:
        """A checkpoint around the model would want to drop or move the activations."""
        is_plain = torch._C._autograd._top_saved_tensors_default_hooks(True) is None  # pyright: ignore
        is_wanted = bool(self._options.get(_TORCHS_GRAPHS)) and not self._retains_graphs
        return is_wanted and is_plain and threading.current_thread() is self._thread

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Another function, in this mode."""
        if function not in self._functions:
            self._functions[function] = self._compile(function, replays=False)
        return self._functions[function]

    def _compile(self, reference: Callable[..., Any], *, replays: bool) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            return reference(*args, **kwargs)

        def backend(graph: Any, inputs: list[Any]) -> Any:
            signals = importlib.import_module("torch._dynamo.exc")
            try:
                options = self._options | {_TORCHS_GRAPHS: replays} | stream_options(trains=torch.is_grad_enabled())
                lift_query_masks(graph)
                if not torch.is_grad_enabled():
                    return importlib.import_module("torch._inductor").compile(graph, inputs, options)
                may_replay = self._may_replay_training
                return _compile_for_training(graph, inputs, options, may_replay, saves_memory=self.saves_memory)
            except (signals.RestartAnalysis, signals.SkipFrame, *signals.exceptions_allowed_to_be_fallback):
                raise  # Dynamo goes on after these.
            except Exception as error:  # Earlier graphs of this call may have run, so it cannot start again.
                self.failure = Refusal("torch.compile failed", f"{type(error).__name__}: {str(error)[:1000]}")
                warn_once(self.failure)
                return graph.forward

        # Dynamo keeps graphs by the code object, and what it learned about sizes by its name.
        code = forward.__code__.replace(co_name=f"{reference.__name__}_{self._number}")
        function = types.FunctionType(code, globals(), closure=forward.__closure__)
        return _with_our_switches(torch.compile(function, backend=backend))


def _with_our_switches(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Any call may compile, so each sets them.

    Dynamo would make numpy's draws from torch's generator. And it would raise where it cannot trace a frame, such as
    ours around a model whose file was loaded by its path. It then runs that frame plainly, and compiles those inside.
    """
    switches = {"use_numpy_random_stream": True, "suppress_errors": True}
    change = importlib.import_module("torch._dynamo.config")._make_closure_patcher(**switches)

    def call(*args: Any, **kwargs: Any) -> Any:
        undo = change()
        try:
            return compiled(*args, **kwargs)
        finally:
            undo()

    return call


def _compile_for_training(
    graph: Any, inputs: list[Any], options: dict[str, Any], may_replay: Callable[[], bool], *, saves_memory: bool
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
    step = CompiledStep(compiled, graph, inputs)
    return lambda *args: step(may_replay, *args)
