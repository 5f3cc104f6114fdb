"""Notes how a workload calls the model from outside. A package's guards and its warm-up are made from that."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, ClassVar
from unittest.mock import patch

import torch

from ...problems.tensors.seeds import generator_state
from ...runtime.channels_last import is_image, with_channels_last
from ...runtime.fixed_caches import CachePool, DecodingStep, find_step
from ...runtime.generation import OwnGenerate
from ...runtime.generators import host_state
from ...runtime.graph_keys import shares_memory
from ...runtime.guards.forms import call_form, named_arguments, positional_names
from ...runtime.guards.modules import NOT_SETTINGS, describe_module
from ...runtime.guards.snapshot import Snapshot
from ...runtime.manifest import WarmUpCall
from ...runtime.prompts import find_prompt
from ...runtime.stand_in import StandIn
from ...runtime.tensors.kinds import is_strided
from ...runtime.tensors.tree import objects_among, tensors
from ...runtime.transformers_adapter import as_if_captured, is_cache
from ...runtime.warm_up import NoOutline, make_call, outline_of_call
from .messages import EntryPoint, Survey
from .state import SavedState
from .stretching import Metered

_MOST_STATES, _MOST_FORMS, _MOST_WARM_UP_CALLS = 4, 32, 24


class EntryLog(StandIn):
    """Stands at the `forward` of one such module."""

    _underway: ClassVar[list["EntryLog"]] = []

    def __init__(self, model: torch.nn.Module, path: str, written: Iterable[str] = ()) -> None:
        super().__init__(model.get_submodule(path), None)
        self._whole, self.path, self.calls = model, path, 0
        self._left_out, self.written = sorted(written), {*written}
        """The attributes that calls assign. Its descriptions leave out those that were known at its start."""
        self.forms: list[dict[str, str]] = []
        self.first_step: DecodingStep | None = None
        self.has_calls_without_cache = False
        self.image_calls: list[bool] = []
        """For each, whether its caller could not tell if the model had got the channels last."""
        self._states: list[Any] = []
        self._snapshot: Snapshot | None = None
        self._first_sizes: dict[Any, list[int]] = {}
        self._outlines: dict[Any, WarmUpCall] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._underway:  # An encoder that the model calls itself is part of that call.
            return self.reference(*args, **kwargs)
        self._note(args, kwargs)
        image = next(filter(is_image, (*args, *kwargs.values())), None)
        # A call that fails with the channels last is made again, so it must leave no trace.
        is_untouched = None if image is None else self._watch_for_traces(image.device)
        self._underway.append(self)
        try:
            with self._noting_assignments():
                output = self.reference(*args, **kwargs)
        finally:
            self._underway.pop()
        if is_untouched:
            returned = tensors(output, outside=(*map(id, objects_among(args, kwargs)),)).values()
            is_plain = all(is_strided(x) and x.is_contiguous() for x in returned)
            self.image_calls.append(is_plain and is_untouched() and not shares_memory(output, args, kwargs))
        return output

    def _watch_for_traces(self, device: torch.device) -> Callable[[], bool]:
        """Returns what tells whether the model and all generators are still as they are now."""
        snapshot, states = Snapshot(self.model, self.model.buffers()), (host_state([]), generator_state(device))
        return lambda: snapshot.holds() and states == (host_state([]), generator_state(device))

    def _noting_assignments(self) -> AbstractContextManager[Any]:
        paths, assign = {id(x): path for path, x in self.model.named_modules()}, torch.nn.Module.__setattr__

        def noting(module: torch.nn.Module, name: str, value: Any) -> None:
            assign(module, name, value)
            if id(module) in paths and name in vars(module) and name not in NOT_SETTINGS:
                self.written.add(f"{paths[id(module)]}.{name}".lstrip("."))

        return patch.object(torch.nn.Module, "__setattr__", noting)

    def _note(self, args: Any, kwargs: dict[str, Any]) -> None:
        named = named_arguments(positional_names(self.__signature__), args, kwargs)
        self.calls += 1
        self.first_step = self.first_step or find_step(named)
        self.has_calls_without_cache |= not any(map(is_cache, named.values()))
        if len(self._states) < _MOST_STATES and not (self._snapshot and self._snapshot.holds()):
            self._snapshot = Snapshot(self.model)
            if (state := describe_module(self.model, self._left_out)) not in self._states:
                self._states.append(state)
        if (form := call_form(self.model, named)) not in self.forms and len(self.forms) < _MOST_FORMS:
            self.forms.append(form)
        if (news := self._news_in(form, named)) not in self._outlines and len(self._outlines) < _MOST_WARM_UP_CALLS:
            with suppress(NoOutline):
                self._outlines[news] = outline_of_call(args, kwargs)

    def for_trial(self) -> "EntryLog":
        """One that knows the same forms."""
        other = EntryLog(self._whole, self.path, self._left_out)
        other.forms = [*self.forms]
        return other

    def entry(self, warm_up: Iterable[WarmUpCall], loss_head: dict[str, str] | None = None) -> EntryPoint:
        facts = {"modules": self._states, "forms": self.forms, "warm_up": [*warm_up], "loss_head": loss_head}
        return EntryPoint(path=self.path, class_name=type(self.model).__name__, written=self._left_out, **facts)

    @property
    def outlines(self) -> list[WarmUpCall]:
        return [*self._outlines.values()]

    def _news_in(self, form: dict[str, str], named: dict[str, Any]) -> Any:
        """A call needs new code or a new graph if a size begins to vary, or doubles, or its first tensor's is new."""
        shapes = [each.shape for each in tensors(named).values() if not each.is_nested]
        sizes, kind = [size for shape in shapes for size in shape], (repr(form), *map(len, shapes))
        first = self._first_sizes.setdefault(kind, sizes)
        varied = [size.bit_length() * (size != usual) for size, usual in zip(sizes, first, strict=True)]
        return kind, *shapes[:1], *(max(bits, 8) if bits else 0 for bits in varied)


@contextmanager
def installed(stand_ins: Iterable[StandIn]) -> Iterator[None]:
    with ExitStack() as stack:
        for each in stand_ins:
            each.is_removed = False
            stack.callback(each.install().remove)
        yield


def harmless_calls(log: EntryLog, holders: list[Any], device: torch.device) -> list[WarmUpCall]:
    """Those of its outlines that the model takes, and that leave no trace in it or in the workload's modules."""

    def make(call: WarmUpCall) -> None:
        with Metered():
            make_call(log.model.forward, call, device)

    found = []
    for call in log.outlines:
        with suppress(Exception):
            found += [] if _leaves_a_trace(functools.partial(make, call), log.model, holders) else [call]
    return found


def _leaves_a_trace(call: Callable[[], Any], model: torch.nn.Module, holders: list[Any]) -> bool:
    """Whether it changes what they hold, or draws on the host. Its changes are undone."""
    state, drawn = SavedState(holders, values=True, but=model.parameters()), host_state([])
    try:
        call()
    finally:
        has_changed = state.restore()
    return has_changed or host_state([]) != drawn


class FixedCacheTap(StandIn):
    """Makes each decoding step as a plan with fixed caches does, so that its modules' calls can be recorded."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model, None)
        self._pool = CachePool()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        step = find_step(named_arguments(positional_names(self.__signature__), args, kwargs))
        return self._decode(step) if step else self.reference(*args, **kwargs)

    def _decode(self, step: DecodingStep) -> Any:
        return self._pool.decode(step, self.reference)


class RepeatingTap(FixedCacheTap):
    """Makes its first step twice, as a package does to compare a fixed cache with the caller's."""

    def __init__(self, model: torch.nn.Module, holders: list[Any]) -> None:
        super().__init__(model)
        self._holders = holders
        self.leaves_a_trace: bool | None = None
        """Whether that step changed the model itself, as one of RecurrentGemma does. None until it is known."""

    def _decode(self, step: DecodingStep) -> Any:
        if self.leaves_a_trace is None:
            call = functools.partial(self._pool.slot_for(step).call, step, self.reference)
            self.leaves_a_trace = _leaves_a_trace(call, self.model, self._holders)
        return super()._decode(step)


class ChannelsLastTap(StandIn):
    """The same for a plan with channels last."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return with_channels_last(self.reference, args, kwargs)


class CaptureTap(StandIn):
    """The same for a plan with CUDA graphs, and a prompt or a call without a cache."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        named = named_arguments(positional_names(self.__signature__), args, kwargs)
        with as_if_captured() if find_prompt(named) or not objects_among(args, kwargs) else nullcontext():
            return self.reference(*args, **kwargs)


def taps_for(model: torch.nn.Module, survey: Survey) -> list[StandIn]:
    """With these, the model's modules get the calls that a GPU's plans give them."""
    entries = [model.get_submodule(entry.path) for entry in survey.entries]
    taps: list[StandIn] = [FixedCacheTap(each) for each in entries if survey.has_steps and not survey.fixed_cache_fault]
    for module, entry in zip(entries, survey.entries, strict=True):
        taps += [OwnGenerate(module, None, entry.generate_loop, None)] if entry.generate_loop else []
    if (survey.has_steps or survey.has_calls_without_cache) and "transformers" in sys.modules:
        taps += [CaptureTap(each, None) for each in entries]
    return taps + [ChannelsLastTap(each, None) for each in entries if survey.has_images]
