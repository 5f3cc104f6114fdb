"""Keeps the order of random draws in compiled code.

With `fallback_random`, Inductor calls torch's own generators. But older versions, such as 2.11, move a draw that waits
for no data past another one, and each then gets the other's numbers.
"""

import importlib
import itertools
from typing import Any

import torch

from . import gathered_draws

_OWN_PASS = "_chain_random_ops_for_ordering"


def stream_options(*, trains: bool) -> dict[str, Any]:
    """The options of Inductor with which it draws the numbers that the model does."""
    passes = importlib.import_module("torch._inductor.fx_passes.post_grad")
    custom = importlib.import_module("torch._inductor.custom_graph_pass")
    keeps_order = hasattr(passes, _OWN_PASS)

    class InOrder(custom.CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            if not trains:
                gathered_draws.gather_draws(graph)
            if not keeps_order:
                _chain_draws(graph)
                if not trains:  # Inductor would do this first, with nothing to hold the draws in place.
                    passes.reorder_for_locality(graph)

        def uuid(self) -> bytes:
            return custom.get_hash_for_files((__file__, gathered_draws.__file__), extra=f"{trains=}")

    options = {"fallback_random": True, "post_grad_custom_pre_pass": InOrder()}
    return options if keeps_order else options | {"reorder_for_locality": False}


def _chain_draws(graph: torch.fx.Graph) -> None:
    """Each draw waits for the one before. A graph with only dropout and attention is held in order by its data."""
    draws = [*filter(gathered_draws.is_draw, graph.nodes)]
    if any(isinstance(node.meta["val"], torch.Tensor | list) for node in draws):
        waits = {later: _results_of(earlier) for earlier, later in itertools.pairwise(draws)}
        dependencies = importlib.import_module("torch._inductor.fx_passes.control_dependencies")
        dependencies.preserve_node_ordering(graph, {node: results for node, results in waits.items() if results})


def _results_of(draw: torch.fx.Node) -> list[torch.fx.Node]:
    """Only a tensor can be waited for, and some operators return several."""
    return [node for node in (draw, *draw.users) if torch.is_tensor(node.meta.get("val"))][:1]
