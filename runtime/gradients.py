"""Gives a second derivative to the reference. A kernel's backward was verified for the first one only."""

from collections.abc import Callable
from contextlib import ExitStack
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


def differentiable(value: Any) -> list[torch.Tensor]:
    return list({id(x): x for x in flatten(value) if isinstance(x, torch.Tensor) and x.requires_grad}.values())


def require_unchanged(weights: list[torch.Tensor], versions: list[int]) -> None:
    """As autograd does for what it has saved. To save each weight there would take a small step much of its time."""
    if versions != [*map(version_of, weights)]:
        raise RuntimeError("A weight has been modified by an inplace operation since the forward pass.")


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
    modules: list[torch.nn.Module]
    tensors: list[torch.Tensor]

    @classmethod
    def of(cls, model: Any) -> "Inventory":
        return cls(model, [*modules_of(model).values()], tensors_of(model))


class Recomputation:
    """Made before a kernel's call. It can repeat that call through the reference, as it would have gone."""

    def __init__(self, inventory: Inventory, call: Any, generators: list[torch.Generator], *, stateful: bool) -> None:
        given, (model, modules, held) = [x for x in flatten(call) if isinstance(x, torch.Tensor)], inventory
        self._given, self._held = given, held
        self._weights = [x if x.requires_grad else x.clone() for x in held] if stateful else held
        self._trainable = [x for x in held if x.requires_grad]
        # It keeps no tensor itself, so that checkpointing and offloading can free them.
        places = {id(tensor): torch.tensor(place, device="cpu") for place, tensor in enumerate(given)}
        self._call = map_tensors(lambda x: places[id(x)], call)
        self._model = model
        self._generators, self._states = generators, states_of(generators)
        self._modes = [each.training for each in modules]
        self._autocasts = {x: torch.get_autocast_dtype(x) for x in _DEVICES if torch.is_autocast_enabled(x)}
        self.on_retained: Callable[[], None] | None = None
        """Set if the kernel's backward pass can be made only once. One that retains its graph goes to the reference."""

    def attached_to(self, output: Any) -> Any:
        found = {at: x for at, x in enumerate(flatten(output)) if isinstance(x, torch.Tensor) and x.requires_grad}
        if not found:
            return output
        self._places, outputs, given, self._given = [*found], [*found.values()], self._given, []
        self._versions = [*map(version_of, self._weights)]
        new: Any = _Switch.apply(self, len(outputs), len(given), *outputs, *given, *self._trainable)
        switched = dict(zip(map(id, outputs), new, strict=True))
        return map_tensors(lambda x: switched.get(id(x), x), output)

    def gradients(self, given: tuple[torch.Tensor, ...], upstream: tuple[Any, ...]) -> list[Any]:
        """Of the call's tensors, and of the weights that train."""
        require_unchanged(self._weights, self._versions)
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad():
            found = self._gradients((*given, *self._weights), upstream, is_recorded)
        by_weight = dict(zip(map(id, self._held), found[len(given) :], strict=True))
        return [*found[: len(given)], *(by_weight[id(each)] for each in self._trainable)]

    def _gradients(self, tensors: tuple[torch.Tensor, ...], upstream: tuple[Any, ...], is_recorded: bool) -> list[Any]:
        # On aliases, or the gradient of a weight would include its path through an earlier call.
        aliases = [x.view_as(x) if x.requires_grad else x.clone() for x in tensors]
        args, kwargs = map_tensors(lambda place: aliases[int(place)], self._call)
        model = bare_copy(
            self._model, dict(zip(map(id, self._held), aliases[len(aliases) - len(self._held) :], strict=True))
        )
        for module, mode in zip(modules_of(model).values(), self._modes, strict=True):
            module.training = mode
        with LOCK, at_states(self._generators, self._states), ExitStack() as autocasts:
            for device in {*self._autocasts, *filter(torch.is_autocast_enabled, _DEVICES)}:
                autocasts.enter_context(torch.autocast(device, self._autocasts.get(device), device in self._autocasts))
            parts = flatten(model(*args, **kwargs))
        used = [(parts[at], x) for at, x in zip(self._places, upstream, strict=True) if x is not None]
        outputs, upstreams = [x for x, _ in used], [x for _, x in used]
        sources = [x for x in aliases if x.requires_grad]
        found = iter(torch.autograd.grad(outputs, sources, upstreams, create_graph=is_recorded, allow_unused=True))
        return [next(found) if x.requires_grad else None for x in aliases]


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
        if on_retained := retains and recomputation.on_retained:
            on_retained()
        if not (torch.is_grad_enabled() or on_retained) or all(each is None for each in upstream):
            return None, None, None, *upstream, *[None] * ctx.others
        return None, None, None, *[None] * len(upstream), *ctx.recomputation.gradients(ctx.saved_tensors, upstream)
