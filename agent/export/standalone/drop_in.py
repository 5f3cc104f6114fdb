"""Runs the kernel where it was verified, and the reference everywhere else."""

import inspect
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling

from . import limits, loading, operators, weights
from .agreement import disagreement, leaves
from .copies import DROP_IN_ATTRIBUTES, Orders, copied, in_orders, orders_to_restore, without_drop_ins
from .limits import Circumstances, Refusal, Tensors, is_traced, key_of
from .signatures import configuration_of, parts_of
from .snapshot import Snapshot, holders_in

_MOST_REMEMBERED = 4096
_DEVICE = loading.SETUP["device"]
_FIRST_CALL = "a first call is checked against the reference"
_TRACED = Refusal("the call is being traced or transformed")
_UNCHECKED_IN_GRAPH = Refusal("a first call cannot be checked inside a CUDA graph", "call it once before the capture")
_NO_KERNEL: Any = None
_numbers = itertools.count()
_warned: set[str] = set()


class Usage(NamedTuple):
    kernel_calls: int
    reference_calls: dict[str, int]
    """By cause. Calls that `torch.compile` traced through the reference are not counted."""


def accelerate(model: Any = None, *, any_shape: bool = False, frozen_weights: bool = False) -> Any:
    """Make `model` run the kernel, and return it. Its class, weights and `state_dict` stay as they are.

    With no `model`, a new reference is made. A function is returned wrapped, since it cannot be changed.
    `any_shape` also lets the kernel run on sizes that were not checked, if ranks and dtypes are the same.
    `frozen_weights` promises that no weight will change, which a kernel that folds its weights needs.
    """
    if model is None:
        model = loading.placed(loading.new_reference(loading.cases()[0][0]), loading.SETUP["device"])
    if not isinstance(model, torch.nn.Module):
        return DropIn(model, any_shape, frozen_weights)
    model.forward = DropIn(model, any_shape, frozen_weights)
    return model


def fits(module: Any) -> bool:
    """For a target of a workload: whether it has that class's name. All else is checked when it is called."""
    is_free = isinstance(vars(module).get("forward"), DropIn | None)
    return bool(loading.RECORDING) and type(module).__name__ == loading.RECORDING["class"] and is_free


def build() -> None:
    """Build and load the kernel now, so that no call has to wait for that."""
    with torch.random.fork_rng(devices=[]):
        loading.kernel()


def usage(model: Any) -> Usage:
    """Who served the calls of this module or function, and of all accelerated modules inside it."""
    found = _drop_ins(model)
    return Usage(sum(x.kernel_calls for x in found), dict(sum((x.reference_calls for x in found), Counter())))


def restore(model: Any) -> Any:
    """Undo `accelerate`, for this module and all inside it, and return it. For a function, return the original."""
    for drop_in in _drop_ins(model):
        if isinstance(drop_in.model, torch.nn.Module):
            for name in DROP_IN_ATTRIBUTES:
                vars(drop_in.model).pop(name, None)
    return model.model if isinstance(model, DropIn) else model


def _drop_ins(model: Any) -> list["DropIn"]:
    forwards = [vars(x).get(name) for x in weights.modules_of(model).values() for name in DROP_IN_ATTRIBUTES]
    return [each for each in [model, *forwards] if isinstance(each, DropIn)]


class _Route(NamedTuple):
    """Where calls of one kind go."""

    refusal: Refusal | None
    orders: Orders
    is_like: Callable[..., bool] | None = None
    """For calls that need nothing but the kernel: whether these arguments are of the same kind."""


class DropIn:
    """Stands in for a module's `forward`. `kernel_calls` counts the calls that the kernel served."""

    def __init__(self, model: Any, any_shape: bool, frozen_weights: bool = False) -> None:
        self.model = model
        self.kernel_calls = 0
        self.reference_calls: Counter[str] = Counter()
        self.number = next(_numbers)
        operators.drop_ins[self.number] = self
        self._any_shape, self._frozen_weights = any_shape, frozen_weights
        self._snapshot: Any = None
        self._is_like_last: Callable[..., bool] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return DropIn, (self.model, self._any_shape, self._frozen_weights)

    @property
    def __signature__(self) -> inspect.Signature | None:
        """Libraries look at which arguments a `forward` takes."""
        is_module = isinstance(self.model, torch.nn.Module)
        with suppress(ValueError, TypeError):
            return inspect.signature(type(self.model).forward.__get__(self.model) if is_module else self.model)
        return None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return operators.traced(self, args, kwargs)
        if (is_like := self._is_like_last) and not kwargs and is_like(args) and self._snapshot.holds():
            self.kernel_calls += 1
            return self._forward(*args)
        if is_traced():
            self._pass_on(_TRACED)
            return self.reference(*args, **kwargs)
        return self.serve(args, kwargs)

    def serve(self, args: Any, kwargs: Any) -> Any:
        """Every call that is not like the last comes through here, so it does as little as it can."""
        if self._snapshot is None or not self._snapshot.holds():
            self._forget()
        parts = parts_of((*args, *kwargs.values()), self._index, [(*kwargs,)])
        key = (
            torch.is_grad_enabled() and self._needs_gradients(parts),
            torch.is_autocast_enabled(_DEVICE),
            limits.NEEDS_DEFAULT_STREAM and limits.is_on_wrong_stream(parts),
            *map(key_of, parts),
        )
        route = self._routes.get(key) or self._known_route(key, args, kwargs)
        if route is None:
            return self._first_call(key, args, kwargs)
        if route.refusal:
            self._pass_on(route.refusal)
            return self._answer_by_reference(args, kwargs)
        output = self._forward(*args, **kwargs)
        self.kernel_calls += 1
        self._is_like_last = route.is_like
        if self._state_ties:
            _rebind(self._state_ties)
            self._note_own_changes()
        return in_orders(output, route.orders) if route.orders else output

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.model, torch.nn.Module):
            return type(self.model).forward(self.model, *args, **kwargs)
        return self.model(*args, **kwargs)

    def description(self) -> object:
        return configuration_of(self.model, []) if isinstance(self.model, torch.nn.Module) else None

    def _pass_on(self, refusal: Refusal) -> None:
        self.reference_calls[refusal.cause] += 1
        if refusal.cause not in _warned:
            _warned.add(refusal.cause)
            warnings.warn(f"Using the reference: {': '.join(filter(None, refusal))}.", stacklevel=4)

    def _forget(self) -> None:
        """Weights, settings or the mode have changed, and the kernel may have kept something derived from them."""
        self._kernel = self._forward = _NO_KERNEL
        self._is_like_last = None
        self._ties, self._state_ties = [], []
        self._routes: dict[Any, _Route] = {}
        self._routes_by_kind: dict[Any, _Route] = {}
        self._index = limits.index_of(self.model)
        self._configuration = limits.configuration_number(self.model) if loading.RECORDING else 0
        self._snapshot = _snapshot_of(self.model)

    def _note_own_changes(self) -> None:
        """What a call does to the module's state is no reason to start again."""
        if not self._snapshot.holds():
            self._snapshot = _snapshot_of(self.model)

    def _needs_gradients(self, parts: list[Any]) -> bool:
        return any(isinstance(x, torch.Tensor) and x.requires_grad for x in [*parts, *self._snapshot.tensors])

    def _answer_by_reference(self, args: Any, kwargs: Any) -> Any:
        output = self.reference(*args, **kwargs)
        _rebind((theirs, ours) for ours, theirs in self._ties)
        self._note_own_changes()
        return output

    def _kind_of(self, key: Any, args: Any, kwargs: Any) -> Any:
        """A `Refusal`, or what the call shares with those that one check against the reference covers."""
        parts = parts_of([args, kwargs], self._index, [])
        tensors = [part for part in parts if isinstance(part, torch.Tensor)]
        refusal = limits.refusal_of_weights(frozen_weights=self._frozen_weights)
        if refusal := refusal or limits.refusal_of_circumstances(tensors, Circumstances(*key[:3])):
            return refusal
        if not loading.RECORDING:
            given = [*leaves(args, "input"), *leaves(kwargs, "input")]
            return limits.refusal_of_inputs(given, any_shape=self._any_shape) or key
        if isinstance(self._configuration, Refusal):
            return self._configuration
        return limits.recorded_kind(parts, self._configuration, any_shape=self._any_shape)

    def _known_route(self, key: Any, args: Any, kwargs: Any) -> _Route | None:
        """For sizes that are new. None if the kernel must first be tried beside the reference."""
        kind = self._kind_of(key, args, kwargs)
        route = _Route(kind, {}) if isinstance(kind, Refusal) else self._routes_by_kind.get(kind)
        if route is None and _DEVICE == "cuda" and torch.cuda.is_current_stream_capturing():
            return _Route(_UNCHECKED_IN_GRAPH, {})
        if route is not None:
            if not (route.refusal or route.orders or kwargs or self._state_ties):
                route = route._replace(is_like=limits.likeness_to(args))
            _remember(self._routes, key, route)
        return route

    def _first_call(self, key: Any, args: Any, kwargs: Any) -> Any:
        """The reference answers. The kernel is tried beside it, since these weights are not those that were judged."""
        kind = self._kind_of(key, args, kwargs)
        tensors = [leaf for _, leaf in leaves((args, kwargs), "") if isinstance(leaf, torch.Tensor)]
        untouched: Any = None
        trial = None
        try:
            if not (refusal := self._make_kernel(tensors)):
                untouched, trial = copied(args), self._trial(args, kwargs, tensors)
        except Exception as error:
            refusal = Refusal("the kernel failed", f"{type(error).__name__}: {str(error)[-2000:]}")
        output = self._answer_by_reference(args, kwargs)
        if refusal is None and (wrong := disagreement(untouched, trial, output)):
            refusal = Refusal("the kernel disagrees with it here", wrong)
        if refusal:
            self._pass_on(refusal)
        else:
            self.reference_calls[_FIRST_CALL] += 1
        _remember(self._routes_by_kind, kind, _Route(refusal, {} if refusal else orders_to_restore(trial, output)))
        return output

    def _make_kernel(self, tensors: Tensors) -> Refusal | None:
        """Returns why there can be none."""
        if self._kernel is not _NO_KERNEL:
            return None
        device = next((x.device for x in tensors if x.device.type == _DEVICE), _DEVICE)
        dtype = loading.precision_for([*self._snapshot.tensors, *tensors])
        with _own_random_stream(tensors), torch.inference_mode(False):
            loading.kernel()
            init, twin = ({}, self.model) if loading.RECORDING else self._verified_twin()
            if twin is None:
                return Refusal(limits.OTHER_MODULE)
            torch.default_generator.manual_seed(0)
            if loading.SETUP["format"] == "captured":
                twin, kernel = self.model, loading.new_kernel(init, without_drop_ins(self.model))
            else:
                twin, kernel = loading.placed(twin, device, dtype), loading.new_kernel(init)
                for path, module in weights.modules_of(kernel).items():
                    module.training = getattr(weights.modules_of(self.model).get(path, self.model), "training", True)
            self._kernel = kernel = loading.placed(kernel, device, dtype)
            self._ties = weights.tie(kernel, twin, self.model)
        self._state_ties = [tie for tie in self._ties if not isinstance(weights.tensor_in(tie[1]), torch.nn.Parameter)]
        is_plain = isinstance(kernel, torch.nn.Module) and type(kernel).__call__ is torch.nn.Module.__call__
        self._forward = kernel.forward if is_plain and not kernel._forward_hooks | kernel._forward_pre_hooks else kernel
        return None

    def _verified_twin(self) -> tuple[loading.Values, Any]:
        """A new reference with this module's configuration, if there is one, and what it was made with."""
        for init, _ in loading.cases():
            torch.default_generator.manual_seed(0)
            if weights.same_configuration(self.model, twin := loading.new_reference(init)):
                return init, twin
        return {}, None

    def _trial(self, args: Any, kwargs: Any, tensors: Tensors) -> Any:
        """A call of the kernel that leaves inputs, shared state and the random stream as they were."""
        state = [weights.tensor_in(slot) for _, slot in self._state_ties]
        saved = [x.detach().clone() for x in state]
        args, kwargs = copied((args, kwargs))
        try:
            with _own_random_stream(tensors):
                return copied(self._kernel(*args, **kwargs))
        finally:
            for tensor, before in zip(state, saved, strict=True):
                tensor.data.copy_(before)


def _snapshot_of(model: Any) -> Snapshot:
    """A kernel whose gradients were verified reads the parameters themselves, so a training step is no change."""
    held = map(weights.tensor_in, weights.slots_of(model).values())
    return Snapshot(holders_in(model), [x for x in held if not (loading.SETUP["backward"] and x.requires_grad)])


def _remember(routes: dict[Any, _Route], key: Any, route: _Route) -> None:
    if len(routes) >= _MOST_REMEMBERED:
        routes.clear()
    routes[key] = route


def _rebind(pairs: Iterable[tuple[weights.Slot, weights.Slot]]) -> None:
    """A model may replace a tensor of its state, and not write to it. The other model follows."""
    for source, (holder, key) in pairs:
        holder[key] = weights.tensor_in(source)


def _own_random_stream(tensors: Tensors) -> Any:
    return torch.random.fork_rng(devices=list({x.device for x in tensors if x.is_cuda}))
