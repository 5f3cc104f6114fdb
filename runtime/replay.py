"""Captures one call as a CUDA graph, and replays it on new tensors.

The "CUDA graph" candidate holds a copy of this file, so it imports nothing but torch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.utils._pytree import SUPPORTED_NODES, tree_flatten, tree_unflatten

_PLAIN = (int, float, str, torch.dtype, torch.device, type, type(None))


class Replay:
    """Tensors are copied in and out. It has one set of buffers, so its calls must take turns."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Captures on the current device, which runs nothing. Raises `RuntimeError` if the call waits for the GPU."""
        leaves, layout = tree_flatten((args, kwargs))
        leaves = _copies(leaves, _clone)
        self.inputs = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
        versions = {place: tensor._version for place, tensor in self.inputs.items()}
        args, kwargs = tree_unflatten(leaves, layout)
        self._graph, self._device = torch.cuda.CUDAGraph(), torch.cuda.current_device()
        self._stream = torch._C._cuda_getCurrentRawStream(self._device)
        with capturing(self._graph):
            outputs, self._layout = tree_flatten(function(*args, **kwargs))
        self.written = [place for place, tensor in self.inputs.items() if tensor._version != versions[place]]
        # An argument that is returned, such as a cache, is the caller's own each time, and must not be kept alive.
        places = {id(leaf): place for place, leaf in enumerate(leaves) if not is_plain(leaf)}
        self._returned = {at: places[id(leaf)] for at, leaf in enumerate(outputs) if id(leaf) in places}
        self.outputs = [None if at in self._returned else leaf for at, leaf in enumerate(outputs)]

    def __call__(self, args: Any, kwargs: Any) -> Any:
        leaves, _ = leaves_of(args, kwargs)
        is_elsewhere = torch._C._cuda_getCurrentRawStream(self._device) != self._stream
        for place, held in self.inputs.items():
            held.copy_(leaves[place])
            if is_elsewhere:
                held.record_stream(torch.cuda.current_stream())
        self._graph.replay()
        for place in self.written:
            leaves[place].copy_(self.inputs[place])
        outputs = [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in self.outputs]
        for at, place in self._returned.items():
            outputs[at] = leaves[place]
        return tree_unflatten(outputs, self._layout)


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def call_on_copies(function: Callable[..., Any], args: Any, kwargs: Any, copy: Callable[..., Any] = _clone) -> Any:
    """By default on such tensors as a capture gets. The caller's own are written to, or returned, in a copy's place."""
    leaves, layout = tree_flatten((args, kwargs))
    copies = _copies(leaves, copy)
    watched = [(own, other, other._version) for own, other in zip(leaves, copies, strict=True) if own is not other]
    args, kwargs = tree_unflatten(copies, layout)
    output = function(*args, **kwargs)
    for own, other, version in watched:
        if other._version != version:
            own.copy_(other)
    originals, (returned, layout) = {id(other): own for own, other, _ in watched}, tree_flatten(output)
    if originals.keys().isdisjoint(map(id, returned)):
        return output
    return tree_unflatten([originals.get(id(each), each) for each in returned], layout)


def _copies(leaves: list[Any], copy: Callable[..., Any]) -> list[Any]:
    with torch.inference_mode(False), torch.no_grad():  # Only ordinary tensors count the writes to them.
        return [copy(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def leaves_of(args: Any, kwargs: Any) -> tuple[list[Any], Any]:
    """Also their structure. torch's own takes 30 us to make and compare, so it is left to nested arguments."""
    given = [*args, *kwargs.values()]
    if any(type(each) in SUPPORTED_NODES or isinstance(each, tuple) for each in given):
        return tree_flatten((args, kwargs))
    return given, (len(args), *kwargs)


def is_plain(leaf: Any) -> bool:
    return isinstance(leaf, _PLAIN)


def graph_key(args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
    """What two calls must share to use one graph, and the objects among the arguments, which it leaves out."""
    leaves, layout = leaves_of(args, kwargs)
    objects = [leaf for leaf in leaves if not (isinstance(leaf, torch.Tensor) or is_plain(leaf))]
    keys = (
        (type(x), x.shape, x.stride(), x.dtype, x.device) if isinstance(x, torch.Tensor) else is_plain(x) and repr(x)
        for x in leaves
    )
    return (layout, *keys), objects


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph, memory: tuple[Any, Any] | None = None) -> Iterator[None]:
    """Graphs that get the same `memory`, a pool and a stream, share it.

    After a capture that CUDA broke off, torch puts back neither the stream, its allocator nor its generator.
    """
    # torch's own stream for captures belongs to the device that first asked for one.
    pool, stream = memory or (torch.cuda.graph_pool_handle(), torch.cuda.Stream())
    # Streams recur. This one's cuBLAS workspace may lie in another graph's memory, and would be freed with that graph.
    _capture_and_drop(stream)
    try:
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, pool, stream, "thread_local"):
            yield
    except RuntimeError:
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        _capture_and_drop(stream)
        raise


def _capture_and_drop(stream: torch.cuda.Stream) -> None:
    """The end of any capture frees the generator, and the end of any graph its stream's cuBLAS workspace."""
    with torch.cuda.graph(torch.cuda.CUDAGraph(), None, stream, "thread_local"):
        torch.zeros(1, device="cuda")
