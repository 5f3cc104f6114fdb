"""Gives no gradient to what only unused outputs depend on.

Compiled code gives it zeros, and an optimizer would then move that weight by its momentum and decay.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


class IdleInputs:
    def __init__(self, graph: torch.fx.GraphModule) -> None:
        """Inputs and outputs go by their places in this graph of Dynamo's."""
        inputs = graph.graph.find_nodes(op="placeholder")
        behind = {node: 1 << at for at, node in enumerate(inputs) if _requires_grad(node)}
        for node in graph.graph.nodes:
            for earlier in node.all_input_nodes:
                behind[node] = behind.get(node, 0) | behind.get(earlier, 0)
        outputs = tree_leaves(graph.graph.output_node().args[0])
        reached = {at: behind.get(x, 0) for at, x in enumerate(outputs) if _requires_grad(x)}
        users = {at: {x for x in reached if reached[x] >> at & 1} for at in range(len(inputs))}
        self.users = {at: found for at, found in users.items() if 0 < len(found) < len(reached)}
        """For each input that only some outputs depend on, those outputs."""

    def masked(self, gradients: Sequence[Any], places: dict[int, int], used: Collection[int]) -> tuple[Any, ...]:
        """`places` says where an input's gradient is, and `used` which outputs got one."""
        idle = {places[at] for at, users in self.users.items() if at in places and users.isdisjoint(used)}
        # The graph's edges do not show what flows through a write in place.
        return tuple(None if at in idle and x is not None and not x.any() else x for at, x in enumerate(gradients))

    def watch(self, args: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Masks the gradients of one call of the compiled code."""
        if not self.users:
            return
        edges = {at: torch.autograd.graph.get_gradient_edge(args[at])[:2] for at in self.users}
        for node in {x.grad_fn for x in outputs if isinstance(x, torch.Tensor) and x.grad_fn}:
            slots = {edge: at for at, edge in enumerate(node.next_functions)}
            places = {at: slots[edge] for at, edge in edges.items() if edge in slots}
            own = {x.output_nr: at for at, x in enumerate(outputs) if getattr(x, "grad_fn", None) is node}

            def mask(gradients: Any, upstream: Any, places: Any = places, own: Any = own) -> Any:
                used = [own.get(slot) for slot, x in enumerate(upstream) if x is not None]
                return None if None in used else self.masked(gradients, places, used)

            node.register_hook(mask)


def _requires_grad(node: Any) -> bool:
    return isinstance(node, torch.fx.Node) and getattr(node.meta.get("example_value"), "requires_grad", False)
