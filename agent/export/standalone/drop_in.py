"""Runs the kernel where it was verified, and the reference everywhere else."""

import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from . import limits, loading, weights
from .agreement import disagreement, leaves
from .copies import Orders, copied, in_orders, orders_to_restore, without_drop_in
from .limits import Circumstances, Leaves, Refusal, Tensors

_MOST_REMEMBERED = 1024
_FIRST_CALL = "a first call is checked against the reference"
_TRACED = Refusal("the call is being traced or transformed")
_warned: set[str] = set()


class Usage(NamedTuple):
    kernel_calls: int
    reference_calls: dict[str, int]
    """By cause. Calls inside `torch.compile` go to the reference, and are not counted."""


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
            del drop_in.model.forward
    return model.model if isinstance(model, DropIn) else model


def _drop_ins(model: Any) -> list["DropIn"]:
    forwards = [vars(module).get("forward") for module in weights.modules_of(model).values()]
    return [each for each in [model, *forwards] if isinstance(each, DropIn)]


class _Route(NamedTuple):
    """Where calls of one kind go."""

    refusal: Refusal | None
    orders: Orders


class DropIn:
    """Stands in for a module's `forward`. `kernel_calls` counts the calls that the kernel served."""

    def __init__(self, model: Any, any_shape: bool, frozen_weights: bool = False) -> None:
        self.model = model
        self.kernel_calls = 0
        self.reference_calls: Counter[str] = Counter()
        self._any_shape, self._frozen_weights = any_shape, frozen_weights
        self._state: Any = None
        self._kernel: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return DropIn, (self.model, self._any_shape, self._frozen_weights)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._reference(*args, **kwargs)
        if limits.is_traced():
            self._pass_on(_TRACED)
            return self._reference(*args, **kwargs)
        if self._state is None or self._state != self._current_state():
            self._forget()
        given = [*leaves(args, "input"), *leaves(kwargs, "input")]
        tensors = [leaf for _, leaf in given if isinstance(leaf, torch.Tensor)]
        circumstances = Circumstances.of(tensors, needs_gradients=self._needs_gradients(tensors))
        key = (circumstances, *((path, limits.key_of(leaf)) for path, leaf in given))
        if (route := self._routes.get(key)) is None:
            output = self._first_call(key, given, tensors, args, kwargs)
        elif route.refusal:
            self._pass_on(route.refusal)
            output = self._reference(*args, **kwargs)
            _rebind((theirs, ours) for ours, theirs in self._ties)
        else:
            output = self._kernel(*args, **kwargs)
            output = in_orders(output, route.orders) if route.orders else output
            self.kernel_calls += 1
            _rebind(self._ties)
        self._state = self._current_state()
        return output

    def _pass_on(self, refusal: Refusal) -> None:
        self.reference_calls[refusal.cause] += 1
        if refusal.cause not in _warned:
            _warned.add(refusal.cause)
            warnings.warn(f"Using the reference: {': '.join(filter(None, refusal))}.", stacklevel=3)

    def _reference(self, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.model, torch.nn.Module):
            return type(self.model).forward(self.model, *args, **kwargs)
        return self.model(*args, **kwargs)

    def _forget(self) -> None:
        """Weights, settings or the mode have changed, and the kernel may have kept something derived from them."""
        self._slots = list(weights.slots_of(self.model).values())
        self._settings = weights.settings_of(self.model)
        self._kernel, self._ties = None, []
        self._routes: dict[Any, _Route] = {}

    def _current_state(self) -> Any:
        tensors = [holder.get(key) for holder, key in self._slots]
        marks = [x is not None and (id(x), x.data_ptr(), _writes_to(x)) for x in tensors]
        return marks, weights.values_in(self._settings)

    def _needs_gradients(self, tensors: Tensors) -> bool:
        held = map(weights.tensor_in, self._slots)
        return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in [*tensors, *held])

    def _first_call(self, key: Any, given: Leaves, tensors: Tensors, args: Any, kwargs: Any) -> Any:
        """The reference answers. The kernel is tried beside it, since these weights are not those that were judged."""
        refusal = limits.refusal_of_weights(frozen_weights=self._frozen_weights)
        refusal = refusal or limits.refusal_of_call(given, key[0], any_shape=self._any_shape)
        untouched: Any = None
        trial = None
        try:
            if not (refusal := refusal or self._make_kernel(tensors)):
                untouched, trial = copied(args), self._trial(args, kwargs, tensors)
        except Exception as error:
            refusal = Refusal("the kernel failed", f"{type(error).__name__}: {str(error)[-2000:]}")
        output = self._reference(*args, **kwargs)
        _rebind((theirs, ours) for ours, theirs in self._ties)
        if refusal is None and (wrong := disagreement(untouched, trial, output)):
            refusal = Refusal("the kernel disagrees with it here", wrong)
        if refusal:
            self._pass_on(refusal)
        else:
            self.reference_calls[_FIRST_CALL] += 1
        if len(self._routes) >= _MOST_REMEMBERED:
            self._routes.clear()
        self._routes[key] = _Route(refusal, {} if refusal else orders_to_restore(trial, output))
        return output

    def _make_kernel(self, tensors: Tensors) -> Refusal | None:
        """Returns why there can be none."""
        if self._kernel is not None:
            return None
        device = next((x.device for x in tensors if x.device.type == loading.SETUP["device"]), loading.SETUP["device"])
        with _own_random_stream(tensors), torch.inference_mode(False):
            loading.kernel()
            for init, _ in loading.cases():
                torch.default_generator.manual_seed(0)
                twin = loading.new_reference(init)
                if weights.same_configuration(self.model, twin):
                    break
            else:
                return Refusal("this module has other sizes or settings than the one that was verified")
            torch.default_generator.manual_seed(0)
            if loading.SETUP["format"] == "captured":
                twin, kernel = self.model, loading.new_kernel(init, without_drop_in(self.model))
            else:
                twin, kernel = loading.placed(twin, device), loading.new_kernel(init)
                for path, module in weights.modules_of(kernel).items():
                    module.training = getattr(weights.modules_of(self.model).get(path, self.model), "training", True)
            self._kernel = loading.placed(kernel, device)
            self._ties = weights.tie(self._kernel, twin, self.model)
        return None

    def _trial(self, args: Any, kwargs: Any, tensors: Tensors) -> Any:
        """A call of the kernel that leaves inputs, shared state and the random stream as they were."""
        state = [x for _, slot in self._ties if not isinstance(x := weights.tensor_in(slot), torch.nn.Parameter)]
        saved = [x.detach().clone() for x in state]
        args, kwargs = copied((args, kwargs))
        try:
            with _own_random_stream(tensors):
                return copied(self._kernel(*args, **kwargs))
        finally:
            for tensor, before in zip(state, saved, strict=True):
                tensor.data.copy_(before)


def _writes_to(tensor: torch.Tensor) -> int:
    """A kernel whose gradients were verified reads the parameters themselves, so a training step is no change."""
    trained = loading.SETUP["backward"] and tensor.requires_grad
    return 0 if trained or tensor.is_inference() else tensor._version


def _rebind(pairs: Iterable[tuple[weights.Slot, weights.Slot]]) -> None:
    """A model may replace a tensor of its state, and not write to it. The other model follows."""
    for source, (holder, key) in pairs:
        holder[key] = weights.tensor_in(source)


def _own_random_stream(tensors: Tensors) -> Any:
    return torch.random.fork_rng(devices=list({x.device for x in tensors if x.is_cuda}))
