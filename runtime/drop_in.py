"""Runs a kernel where it was verified, and the reference everywhere else."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling

from . import operators
from .agreement import has_checker
from .binding import BoundKernel, bind, follow, tensors_of
from .first_call import FirstCall, Orders, in_orders, orders_to_restore
from .generators import torch_generators
from .gradients import Inventory, Recomputation
from .guards import matching
from .guards.backends import cudnn_uses_tf32
from .guards.calls import key_of, likeness_to, parts_of
from .guards.hooks import foreign_code_in, outputs_collected_in
from .guards.matching import Circumstances, ModuleMatch, Refusal, is_traced, warn_once
from .guards.modules import facts_of, trainable_of
from .guards.snapshot import Snapshot
from .loading import Kernel
from .manifest import CallGuard
from .stand_in import StandIn
from .tensors.kinds import dtype_name
from .tensors.tree import clone_tensors
from .transformers_adapter import is_collecting
from .turns import LOCK, in_turn, is_on_side_stream

_MOST_REMEMBERED = 4096
_FIRST_CALL = "a first call is checked against the reference"
_TRACED = Refusal("the call is being traced or transformed")
_COLLECTING = Refusal(matching.FOREIGN_CODE, "transformers collects outputs inside it in this call")
_UNCHECKED_IN_GRAPH = Refusal("a first call cannot be checked inside a CUDA graph", "call it once before the capture")
_ANY_GPU = -1
"""For a call with no tensor among its arguments."""
_numbers = itertools.count()


class _Kind(NamedTuple):
    """The calls that one comparison with the reference covers."""

    guard: int
    device: int | None
    with_gradients: bool
    suits_any_stream: bool
    unverified_sizes: Any


@dataclass
class _Known:
    """All that was found out about a module. It is thrown away when the module changes."""

    snapshot: Snapshot
    match: ModuleMatch | Refusal
    collected: set[str | None]
    bound: dict[int | None, BoundKernel] = field(default_factory=dict)
    """By device."""
    checked: dict[_Kind, Orders | Refusal] = field(default_factory=dict)
    is_like_last: Callable[[tuple[Any, ...]], bool] | None = None
    call_like_last: Any = None


class DropIn(StandIn):
    """Stands in for a module's `forward`, or for a function. `kernel_calls` counts the calls that the kernel served."""

    def __init__(self, model: Any, kernel: Kernel, *, any_shape: bool = False, frozen_weights: bool = False) -> None:
        super().__init__(model, kernel.package)
        self.kernel, self._any_shape, self._frozen_weights = kernel, any_shape, frozen_weights
        self._start()

    def _start(self) -> None:
        self.kernel_calls = 0
        self.reference_calls: Counter[str] = Counter()
        self.number = next(_numbers)
        operators.drop_ins[self.number] = self
        self._known: _Known | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_removed:
            return self.reference(*args, **kwargs)
        if is_compiling():
            return operators.traced(self, args, kwargs)
        if is_traced():
            self.pass_on(_TRACED)
            return self.reference(*args, **kwargs)
        return self.serve(args, kwargs)

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with LOCK:
            known = self.knowledge()
            if known.is_like_last and not kwargs and known.is_like_last(args):
                self.kernel_calls += 1
                return known.call_like_last(*args)
            kind = self._kind_of(known, args, kwargs)
            found = kind if isinstance(kind, Refusal) else known.checked.get(kind)
            if found is None and isinstance(kind, _Kind):
                if kind.device is None or not torch.cuda.is_current_stream_capturing():
                    return self._first_call(known, kind, args, kwargs)
                found = _UNCHECKED_IN_GRAPH
            if isinstance(kind, _Kind) and isinstance(found, dict):
                return self._by_kernel(known, kind, found, args, kwargs)
        assert isinstance(found, Refusal)
        self.pass_on(found)
        return self._by_reference(known, args, kwargs)

    def knowledge(self) -> _Known:
        """Found out again after any change, since the kernel may have kept something derived from the weights."""
        if self._known is None or not self._known.snapshot.holds():
            match = self.foreign_code() or matching.match_module(self.kernel.manifest, self.model)
            self._known = _Known(self._snapshot(), match, outputs_collected_in(self.model))
        return self._known

    def foreign_code(self) -> Refusal | None:
        found = foreign_code_in(self.model, self.previous)
        return Refusal(matching.FOREIGN_CODE, found) if found else None

    def pass_on(self, refusal: Refusal) -> None:
        with LOCK:
            self.reference_calls[refusal.cause] += 1
        warn_once(refusal)

    def _snapshot(self) -> Snapshot:
        """A kernel whose gradients were verified reads the parameters themselves, so a training step is no change."""
        trains = all({"gradients", "live_weights"} <= {*guard["held"]} for guard in self.kernel.manifest["guards"])
        return Snapshot(self.model, [x for x in tensors_of(self.model) if not (trains and x.requires_grad)])

    def _kind_of(self, known: _Known, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Kind | Refusal:
        if isinstance(match := known.match, Refusal):
            return match
        if known.collected and is_collecting(known.collected):
            return _COLLECTING
        if self.kernel.manifest["needs_tf32"] and not cudnn_uses_tf32():
            return matching.TF32_OFF
        parts = parts_of(args, kwargs, match.layer)
        gradients = self._gradients_wanted(known, parts) if torch.is_grad_enabled() else None
        device = self.kernel.manifest["device"]
        autocast = dtype_name(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None
        key = (
            match.guards,
            match.number,
            self._any_shape,
            self._frozen_weights,
            gradients,
            autocast,
            *map(key_of, parts),
        )
        if (kind := self.kernel.matches.get(key)) is None:
            if len(self.kernel.matches) >= _MOST_REMEMBERED:
                self.kernel.matches.clear()
            now = Circumstances(gradients, autocast == self.kernel.manifest["autocast"])
            kind = self.kernel.matches[key] = self._match(match, parts, now, key)
        if isinstance(kind, Refusal) or (kind.suits_any_stream and kind.device != _ANY_GPU):
            return kind
        if kind.device == _ANY_GPU:
            index = next((x.device.index for x in known.snapshot.tensors if x.is_cuda), torch.cuda.current_device())
            kind = kind._replace(device=index)
        return matching.SIDE_STREAM if not kind.suits_any_stream and is_on_side_stream(kind.device) else kind

    def _match(self, match: ModuleMatch, parts: list[Any], now: Circumstances, key: Any) -> _Kind | Refusal:
        manifest, names = self.kernel.manifest, [*self.__signature__.parameters] if self.__signature__ else []
        found = matching.match_call(manifest, match.guards, parts, names, any_shape=self._any_shape)
        if isinstance(found, Refusal):
            return found
        guard, trainable = manifest["guards"][found.guard], manifest["modules"][match.number]["trainable"]
        if refusal := matching.refusal_of_circumstances(guard, trainable, now, frozen_weights=self._frozen_weights):
            return refusal
        device = _ANY_GPU if found.device is None and manifest["device"] == "cuda" else found.device
        suits_any_stream = device is None or "streams" in guard["held"]
        unverified_sizes = found.volume_step if found.is_in_range else key
        return _Kind(found.guard, device, now.gradients is not None, suits_any_stream, unverified_sizes)

    def _gradients_wanted(self, known: _Known, parts: list[Any]) -> tuple[bool, str] | None:
        given = [x for x in parts if isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())]
        if not any(x.requires_grad for x in (*given, *known.snapshot.tensors)):
            return None
        # A buffer that requires one was never verified, and makes the pattern differ.
        others = "1" * any(x.requires_grad and type(x) is torch.Tensor for x in known.snapshot.tensors)
        return all(x.requires_grad for x in given), trainable_of(self.model) + others

    def _by_kernel(self, known: _Known, kind: _Kind, orders: Orders, args: Any, kwargs: Any) -> Any:
        bound, recomputation = known.bound[kind.device], None
        needs_a_mode = self.kernel.manifest["autocast"] or self.kernel.manifest["needs_tf32"]
        if kind.with_gradients:
            inventory = Inventory.of(self.model, is_stateful=self.kernel.manifest["stateful"])
            recomputation = Recomputation(inventory, (args, kwargs), self._generators(kind))
        output = in_turn(kind.device, bound.forward, *args, **kwargs)
        self.kernel_calls += 1
        if bound.state_ties:
            follow(bound.state_ties)
            self._note_own_changes(known)
        elif not (orders or kwargs or recomputation or known.collected or needs_a_mode) and kind.suits_any_stream:
            known.is_like_last = likeness_to(args)
            known.call_like_last = functools.partial(in_turn, kind.device, bound.forward)
        output = in_orders(output, orders) if orders else output
        return recomputation.attached_to(output) if recomputation else output

    def _by_reference(self, known: _Known, args: Any, kwargs: Any) -> Any:
        output = self.reference(*args, **kwargs)
        if isinstance(known.match, Refusal) or any(bound.state_ties for bound in [*known.bound.values()]):
            with LOCK:
                follow((theirs, ours) for bound in known.bound.values() for ours, theirs in bound.state_ties)
                self._note_own_changes(known)
        return output

    def _note_own_changes(self, known: _Known) -> None:
        """What a call does to the module's tensors is no reason to start again. A change of a setting is."""
        if not known.snapshot.holds() and known.snapshot.holds_but_for_tensors():
            known.snapshot = self._snapshot()

    def _first_call(self, known: _Known, kind: _Kind, args: Any, kwargs: Any) -> Any:
        """The reference answers it. With gradients the kernel does, or a checkpoint would recompute something else."""
        trial = expected = untouched = None
        try:
            call = self._prepare(known, kind, args, kwargs)
            if isinstance(call, FirstCall):
                untouched = clone_tensors(args) if has_checker(self.kernel) else ()
                rehearse = functools.partial(in_turn, kind.device, call.rehearse, with_gradients=kind.with_gradients)
                trial = rehearse(call.bound.forward, by_kernel=True)
                expected = rehearse(self.reference, by_kernel=False) if kind.with_gradients else None
        except Exception as error:
            call = Refusal("the kernel failed", f"{type(error).__name__}: {str(error)[-2000:]}")
        if isinstance(call, Refusal) or trial is None:
            assert isinstance(call, Refusal)
            known.checked[kind] = call
            self.pass_on(call)
            return self._by_reference(known, args, kwargs)
        settings, output = facts_of(self.model), None
        if expected is None:
            output = self._by_reference(known, args, kwargs)
            expected = call.effects_of(output, args, kwargs, by_kernel=False)
        found: Orders | Refusal = orders_to_restore(trial.output, expected.output)
        if wrong := call.disagreement(untouched, trial, expected):
            found = Refusal("the kernel disagrees with it here", wrong)
        elif kind.with_gradients and call.changes_arguments(expected):
            found = Refusal("a call that changes its arguments was not verified with gradients")
        elif facts_of(self.model) != settings:
            found = Refusal("the module changes its own settings in a call")
        known.checked[kind] = found
        if isinstance(found, Refusal):
            self.pass_on(found)
            return self._by_reference(known, args, kwargs) if kind.with_gradients else output
        if kind.with_gradients:
            return self._by_kernel(known, kind, found, args, kwargs)
        self.reference_calls[_FIRST_CALL] += 1
        return output

    def _prepare(self, known: _Known, kind: _Kind, args: Any, kwargs: Any) -> FirstCall | Refusal:
        match = known.match
        assert isinstance(match, ModuleMatch)
        if any(x.is_cuda and x.device.index != kind.device for x in known.snapshot.tensors):
            return matching.SEVERAL_DEVICES
        if kind.device not in known.bound:
            device = "cpu" if kind.device is None else torch.device("cuda", kind.device)
            training = self.kernel.manifest["modules"][match.number]["training"]
            known.bound[kind.device] = in_turn(
                kind.device, bind, self.kernel, self.model, self._guard(kind), training, device,
                frozen=self._frozen_weights,
            )  # fmt: skip
        if (bound := known.bound[kind.device]).has_own_weights and not self._frozen_weights:
            return matching.STALE_WEIGHTS
        return FirstCall(self.kernel, self.model, bound, args, kwargs, match.layer, self._generators(kind))

    def _guard(self, kind: _Kind) -> CallGuard:
        return self.kernel.manifest["guards"][kind.guard]

    def _generators(self, kind: _Kind) -> list[torch.Generator]:
        return torch_generators(kind.device) if self._guard(kind)["draws"] else []


class DropInBetweenGraphs(DropIn):
    """For a compiled plan's kernel that takes an object, which no operator can. Dynamo ends its graph here."""

    __call__ = torch.compiler.disable(DropIn.__call__)  # pyright: ignore[reportAssignmentType]


class DropInForSteps(DropIn):
    """The same where only decoding steps are replayed. A prompt is quicker in one compiled graph than in pieces."""

    _between_graphs = DropInBetweenGraphs.__call__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        first = next((each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)), None)
        if is_compiling() and first is not None and first.dim() == 3 and first.shape[1] > 1:
            return self.reference(*args, **kwargs)
        return self._between_graphs(*args, **kwargs)
