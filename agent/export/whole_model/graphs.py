"""Replays a model's `forward` from a CUDA graph, for calls that change nothing but the contents of tensors."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from .snapshot import Snapshot, holders_in

_MOST_GRAPHS = 16
_QUIET_CALLS = 3
"""So many calls in a row must have left everything as it was. They are also the warm-up."""
_PLAIN = (bool, int, float, str, type(None))


@dataclass
class _Graph:
    objects: list[Any]
    """Held, so that no other takes their ids."""
    state: Snapshot
    restless_calls: int
    """How often the state has changed. A growing cache changes it in every call, and is soon given up on."""
    quiet_calls: int = 0
    is_refused: bool = False
    replay: Any = None
    inputs: Any = None
    output: Any = None


class GraphedForward:
    """Tensors are copied in and out. An object, such as a static cache, must be the very same one in each call."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._before, self._forward = model, vars(model).get("forward"), model.forward
        self.__signature__ = inspect.signature(model.forward)
        self._graphs: dict[Any, _Graph] = {}
        self.replays = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "GraphedForward":
        raise TypeError("A model with CUDA graphs cannot be copied. Call restore(model) first.")

    def remove(self) -> None:
        del self._model.forward
        if self._before is not None:
            self._model.forward = self._before

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not _can_replay():
            return self._forward(*args, **kwargs)
        leaves, layout = tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        key = (len(args), *kwargs, *map(_key_of, leaves))
        graph = self._graphs.get(key)
        if graph is None or not graph.state.holds():
            return self._watch(key, leaves, args, kwargs)
        if graph.replay is None:
            graph.quiet_calls += 1
            if graph.quiet_calls > _QUIET_CALLS and not graph.is_refused:
                self._capture(graph, leaves, layout)
            if graph.replay is None:
                return self._forward(*args, **kwargs)
        for held, tensor in zip(graph.inputs, tensors, strict=True):
            held.copy_(tensor)
        graph.replay()
        self.replays += 1
        return tree_map_only(torch.Tensor, torch.clone, graph.output)

    def _watch(self, key: Any, leaves: list[Any], args: Any, kwargs: Any) -> Any:
        """The state is noted before the call, so that one which changes it is never replayed."""
        if key not in self._graphs:
            waiting = [other for other, graph in self._graphs.items() if graph.replay is None]
            for other in waiting[:-_MOST_GRAPHS]:
                del self._graphs[other]
        objects = [leaf for leaf in leaves if not isinstance(leaf, (torch.Tensor, *_PLAIN))]
        restless = self._graphs[key].restless_calls + 1 if key in self._graphs and not self._graphs[key].replay else 0
        is_refused = restless > _QUIET_CALLS or not all(x.is_cuda for x in leaves if isinstance(x, torch.Tensor))
        holders = [] if is_refused else [*holders_in(self._model), *_holders_of(objects, set())]
        state = Snapshot(holders, [] if is_refused else self._model.parameters())
        self._graphs[key] = _Graph(objects, state, restless, is_refused=is_refused)
        return self._forward(*args, **kwargs)

    def _capture(self, graph: _Graph, leaves: list[Any], layout: Any) -> None:
        """Capturing runs nothing on the GPU. A model that waits for it, or writes to an input, is left as it is."""
        graph.is_refused = True
        if sum(each.replay is not None for each in self._graphs.values()) >= _MOST_GRAPHS:
            return
        with torch.inference_mode(False):  # Only ordinary tensors count the writes to them.
            copies = [leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        inputs = [leaf for leaf in copies if isinstance(leaf, torch.Tensor)]
        untouched, captured = Snapshot([], inputs), torch.cuda.CUDAGraph()
        args, kwargs = tree_unflatten(copies, layout)
        host_draws = torch.get_rng_state()
        try:
            with _capturing(captured), _refusing_to_wait():
                output = self._forward(*args, **kwargs)
            draws_on_host = not torch.get_rng_state().equal(host_draws)
        except RuntimeError:
            return
        finally:
            torch.set_rng_state(host_draws)
        given = {id(each) for each in graph.objects}
        is_whole = all(isinstance(x, (torch.Tensor, *_PLAIN)) or id(x) in given for x in tree_leaves(output))
        if is_whole and untouched.holds() and graph.state.holds() and not draws_on_host:
            graph.replay, graph.inputs, graph.output = captured.replay, inputs, output


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """After a capture that CUDA broke off, torch puts back neither the stream, its allocator nor its generator."""
    pool = torch.cuda.graph_pool_handle()
    try:
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, pool):
            yield
    except RuntimeError:
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):  # The end of any capture frees the generator.
            torch.zeros(1, device="cuda")
        raise


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """torch then raises before most waits for the GPU, which would make CUDA break the capture off."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _can_replay() -> bool:
    is_plain = not (torch.is_grad_enabled() or is_in_torch_dispatch_mode() or torch.is_autocast_enabled("cuda"))
    return is_plain and torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()


def _key_of(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.device
    return repr(leaf) if isinstance(leaf, _PLAIN) else id(leaf)


def _holders_of(value: Any, seen: set[int]) -> list[Any]:
    """Every dict and list in it, those of its objects too."""
    if id(value) in seen or callable(value) or isinstance(value, torch.Tensor):
        return []
    seen.add(id(value))
    holder = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
    inner = [
        each for item in (holder.values() if isinstance(holder, dict) else holder) for each in _holders_of(item, seen)
    ]
    return inner if isinstance(holder, tuple) else [holder, *inner]
