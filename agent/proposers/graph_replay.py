from typing import Any

import torch
from torch.utils import _pytree as pytree


class GraphReplay:
    """Runs a function from a CUDA graph, one for each set of shapes. Inputs are copied in and outputs out.

    The first call with new shapes runs eagerly and is the warm-up, so state and random stream advance once a call.
    """

    MOST_GRAPHS = 32

    def __init__(self) -> None:
        self._graphs: dict[Any, Any] = {}

    def __deepcopy__(self, memo: Any) -> "GraphReplay":
        return GraphReplay()

    def __call__(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        leaves, layout = pytree.tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        key = (tuple(kwargs), *map(self._key, leaves))
        if torch.is_grad_enabled() or not all(tensor.is_cuda for tensor in tensors):
            return function(*args, **kwargs)
        if key not in self._graphs:
            if len(self._graphs) < self.MOST_GRAPHS:
                self._graphs[key] = None
            return function(*args, **kwargs)
        if self._graphs[key] is None:
            self._graphs[key] = self._capture(function, leaves, layout)
        graph, held, written, output = self._graphs[key]
        for copy, tensor in zip(held, tensors, strict=True):
            copy.copy_(tensor)
        graph.replay()
        for index in written:
            tensors[index].copy_(held[index])
        return pytree.tree_map_only(torch.Tensor, torch.clone, output)

    @staticmethod
    def _key(leaf: Any) -> Any:
        return (leaf.shape, leaf.stride(), leaf.dtype, leaf.device) if isinstance(leaf, torch.Tensor) else repr(leaf)

    @staticmethod
    def _capture(function: Any, leaves: list[Any], layout: Any) -> tuple[Any, ...]:
        with torch.inference_mode(False):  # Only ordinary tensors count the writes to them.
            leaves = [leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        held = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        versions = [tensor._version for tensor in held]
        args, kwargs = pytree.tree_unflatten(leaves, layout)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = function(*args, **kwargs)
        written = [index for index, tensor in enumerate(held) if tensor._version != versions[index]]
        return graph, held, written, output
