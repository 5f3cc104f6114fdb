"""Gives a second derivative to the reference. A kernel's backward was verified for the first one only."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from .binding import tensors_of
from .generators import at_states, states_of
from .guards.modules import modules_of
from .guards.snapshot import version_of
from .stand_in import bare_copy
from .tensors.tree import flatten, map_tensors
from .turns import LOCK

_DEVICES = ("cpu", "cuda")
_TABLES = ("_parameters", "_buffers", "_modules")
_NORMS = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm)
_HOOKS = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_LARGEST_STATE = 2**18
"""Of elements. A larger buffer is not copied before each call, and if a call writes to it, to repeat that raises."""


def differentiable(value: Any) -> list[torch.Tensor]:
    return list({id(x): x for x in flatten(value) if isinstance(x, torch.Tensor) and x.requires_grad}.values())


def require_unchanged(weights: list[torch.Tensor], versions: list[int]) -> None:
    """As autograd does for what it has saved. To save each weight there would take a small step much of its time."""
    if versions != [*map(version_of, weights)]:
        raise RuntimeError("A weight or buffer has been modified by an inplace operation since the forward pass.")


def gradients_of(output: Any, sources: list[torch.Tensor]) -> tuple[Any, ...]:
    """For an upstream gradient that is the same in every call, and that takes nothing from torch's generators."""
    if not (outputs := differentiable(output)):
        return (None,) * len(sources)
    generator = torch.Generator().manual_seed(0)
    upstream = [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in outputs]
    return torch.autograd.grad(outputs, sources, upstream, allow_unused=True)


class Inventory(NamedTuple):
    """To walk a large model takes a millisecond, so this is kept for as long as the model is unchanged."""

    model: Any
    attributes: dict[torch.nn.Module, dict[str, Any]]
    """Each module's, as they were. A call may replace some."""
    tensors: list[torch.Tensor]
    state: list[torch.Tensor]
    """Those that a call may read and then overwrite, as spectral norm does its vectors."""
    watched: list[torch.Tensor]
    """The others that it may read. A norm that updates its running statistics does not read them."""

    @classmethod
    def of(cls, model: Any, *, is_stateful: bool | None = None) -> "Inventory":
        """If it is not known whether the model `is_stateful`, its small buffers are taken for its state."""
        modules, tensors = modules_of(model).values(), tensors_of(model)
        attributes = {x: vars(x) | {name: vars(x)[name].copy() for name in _TABLES} for x in modules}
        statistics = {id(y) for x in modules if x.training and type(x) in _NORMS for y in x.buffers()}
        read = [x for x in tensors if id(x) not in statistics and not x.is_inference()]
        state = [] if is_stateful is False else [x for x in read if not x.requires_grad]
        if is_stateful is None:
            state = [x for x in state if not isinstance(x, torch.nn.Parameter) and x.numel() <= _LARGEST_STATE]
        copied = {*map(id, state)}
        return cls(model, attributes, tensors, state, [x for x in read if id(x) not in copied])

    def as_it_was(self) -> Any:
        """New modules with those attributes."""
        shells = {module: object.__new__(type(module)) for module in self.attributes}
        for module, held in self.attributes.items():
            vars(shells[module]).update(held, _modules={x: shells.get(y) for x, y in held["_modules"].items()})
        return shells[self.model] if shells else self.model


class Recomputation:
    """Made before a kernel's call. It can repeat that call through the reference, as it would have gone."""

    def __init__(self, inventory: Inventory, call: Any, generators: list[torch.Generator]) -> None:
        self._given = given = [x for x in flatten(call) if isinstance(x, torch.Tensor)]
        self._inventory, self._copies = inventory, {id(x): x.clone() for x in inventory.state}
        self._versions = [*map(version_of, inventory.watched)]
        self._trainable = [x for x in inventory.tensors if x.requires_grad]
        # It keeps no tensor itself, so that checkpointing and offloading can free them.
        places = {id(tensor): torch.tensor(place, device="cpu") for place, tensor in enumerate(given)}
        self._call = map_tensors(lambda x: places[id(x)], call)
        self._generators, self._states = generators, states_of(generators)
        self._autocasts = {x: torch.get_autocast_dtype(x) for x in _DEVICES if torch.is_autocast_enabled(x)}
        self.on_retained: Callable[[], None] | None = None
        """Set if the kernel's backward pass can be made only once. One that retains its graph goes to the reference."""

    def attached_to(self, output: Any) -> Any:
        found = {at: x for at, x in enumerate(flatten(output)) if isinstance(x, torch.Tensor) and x.requires_grad}
        if not found:
            return output
        self._places, outputs, given, self._given = [*found], [*found.values()], self._given, []
        if stored := {x.grad_fn for x in self._trainable} - {None}:
            unread = stored - _nodes_behind(outputs, {*stored, *(x.grad_fn for x in given)})
            self._trainable = [x for x in self._trainable if x.grad_fn not in unread]
        if any(map(any, map(_HOOKS, self._trainable))):  # That of a weight which the call never read would get None.
            behind = _nodes_behind(outputs, {*stored, *(x.grad_fn for x in given)})
            read = {id(getattr(node, "variable", None)) for node in behind}
            self._trainable = [x for x in self._trainable if x.grad_fn or id(x) in read]
        new: Any = _Switch.apply(self, len(outputs), len(given), *outputs, *given, *self._trainable)
        self._outputs = [*map(weakref.ref, new)]
        switched = dict(zip(map(id, outputs), new, strict=True))
        return map_tensors(lambda x: switched.get(id(x), x), output)

    def retaining(self, upstream: tuple[Any, ...]) -> dict[int, torch.Tensor]:
        """The outputs with `retain_grad` whose gradient may have a part that comes through another output."""
        outputs = {at: x for at, each in enumerate(self._outputs) if (x := each()) is not None and x.retains_grad}
        return {at: x for at, x in outputs.items() if any(y is not None for y in (*upstream[:at], *upstream[at + 1 :]))}

    def gradients(self, given: tuple[torch.Tensor, ...], upstream: tuple[Any, ...]) -> list[Any]:
        """Of the call's tensors, and of the weights that train."""
        require_unchanged(self._inventory.watched, self._versions)
        is_recorded, held = torch.is_grad_enabled(), self._inventory.tensors
        with torch.enable_grad():
            found = self._gradients((*given, *(self._copies.get(id(x), x) for x in held)), upstream, is_recorded)
        by_weight = dict(zip(map(id, held), found[len(given) :], strict=True))
        return [*found[: len(given)], *(by_weight[id(each)] for each in self._trainable)]

    def _gradients(self, tensors: tuple[torch.Tensor, ...], upstream: tuple[Any, ...], is_recorded: bool) -> list[Any]:
        # On aliases, or the gradient of a weight would include its path through an earlier call.
        aliases = [x.view_as(x) if x.requires_grad else x.clone() for x in tensors]
        args, kwargs = map_tensors(lambda place: aliases[int(place)], self._call)
        held = self._inventory.tensors
        shared = dict(zip(map(id, held), aliases[len(aliases) - len(held) :], strict=True))
        model = bare_copy(self._inventory.as_it_was(), shared)
        with LOCK, at_states(self._generators, self._states), ExitStack() as autocasts:
            for device in {*self._autocasts, *filter(torch.is_autocast_enabled, _DEVICES)}:
                autocasts.enter_context(torch.autocast(device, self._autocasts.get(device), device in self._autocasts))
            parts = flatten(model(*args, **kwargs))
        used = [(parts[at], x) for at, x in zip(self._places, upstream, strict=True) if x is not None]
        outputs, upstreams = [x for x, _ in used], [x for _, x in used]
        retaining = self.retaining(upstream)
        sources = [*(parts[self._places[at]] for at in retaining), *(x for x in aliases if x.requires_grad)]
        found = iter(torch.autograd.grad(outputs, sources, upstreams, create_graph=is_recorded, allow_unused=True))
        for at, output in retaining.items():
            if (whole := next(found)) is not None:
                rest = whole if upstream[at] is None else whole - upstream[at]
                output.grad = rest.clone() if output.grad is None else output.grad + rest
        return [next(found) if x.requires_grad else None for x in aliases]


def _nodes_behind(outputs: list[torch.Tensor], ends: set[Any]) -> set[Any]:
    """Of autograd. A module may still hold a result of its last call, whose graph this one must not lead into."""
    found, waiting = set(), [each.grad_fn for each in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [] if node in ends else [each for each, _ in node.next_functions]
    return found


class _Switch(torch.autograd.Function):
    """Passes the kernel's outputs on. A backward pass goes to the kernel, unless it is itself being recorded."""

    @staticmethod
    def forward(ctx: Any, recomputation: Recomputation, count: int, given: int, *tensors: torch.Tensor) -> Any:
        ctx.recomputation, ctx.others = recomputation, len(tensors) - count
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[count : count + given])
        return tuple(each.detach() for each in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        recomputation, retains = ctx.recomputation, torch._C._autograd._get_current_graph_task_keep_graph()  # pyright: ignore
        if not retains:  # A model that stores its loss would otherwise keep all earlier steps alive.
            ctx.recomputation = None
        if on_retained := retains and recomputation and recomputation.on_retained:
            on_retained()
        recomputes = recomputation and (torch.is_grad_enabled() or on_retained or recomputation.retaining(upstream))
        if not recomputes or all(x is None for x in upstream):
            return None, None, None, *upstream, *[None] * ctx.others
        return None, None, None, *[None] * len(upstream), *recomputation.gradients(ctx.saved_tensors, upstream)
