"""Replays a model's `forward` from CUDA graphs, for calls that change nothing but the contents of tensors."""

import itertools
import threading
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .agreement import difference
from .binding import tensors_of
from .generators import at_states, host_state, is_host_generator, torch_generators
from .graph_keys import GraphKeys, can_capture, shares_memory, tensors_in_objects
from .guards.hooks import foreign_code_in, outputs_collected_in
from .guards.matching import is_traced
from .guards.modules import codes_of
from .guards.snapshot import Snapshot, holders_in, items_in
from .replay import Replay, call_on_copies, is_plain
from .stand_in import StandIn
from .tensors.memory import storages_of, writable
from .tensors.tree import leaves, objects_among
from .transformers_adapter import as_if_captured, is_collecting
from .turns import LOCK, in_turn

_MOST_WATCHED = 64
_QUIET_CALLS = 2
"""So many calls in a row must have left everything as it was. They are also the warm-up."""
CALLS_UNTIL_REPLAY = _QUIET_CALLS + 3
"""Watched, captured, compared and replayed."""
_REPLAYS_TO_PAY, _MOST_QUIET_CALLS = 50, 64
"""A capture takes about as long as so many replays save. If graphs are dropped sooner, a call must come more often."""
_ALONE_SECONDS = 1.0
"""During a capture, other threads can neither draw on the GPU nor wait for it. So they must be out of the model."""
_left_at: dict[threading.Thread, float] = {}


@dataclass
class _Graph:
    quiet_calls: int = 0
    replay: Replay | None = None
    is_checked: bool = False
    is_refused: bool = False
    draws: bool = False
    used_at: int = 0
    replays: int = 0


class _Known(NamedTuple):
    """About the model. It is thrown away, with the graphs, when the model changes."""

    snapshot: Snapshot
    device: int | None
    """None if the model cannot be replayed at all."""
    collected: set[str | None]
    generators: list[Any]
    """Those on the host that it holds, or that its code names."""


class GraphedForward(StandIn):
    """Each kind of call is watched, captured, and compared with eager once, before a replay answers it."""

    most_graphs = 16

    def __init__(self, model: torch.nn.Module, package: Path | None) -> None:
        super().__init__(model, package)
        self._start()

    def _start(self) -> None:
        self.replays = 0
        self._known: _Known | None = None
        self._graphs: dict[Any, _Graph] = {}
        self._clock = itertools.count(1)
        self._keys = GraphKeys()
        self._changes_in_a_row, self._quiet_calls = 0, _QUIET_CALLS
        self.compared = threading.local()
        """For one call, a stand-in above sets its `snapshot` to one that it has just seen to hold."""
        self._twin: Snapshot | None = None
        """One of those that has held together with our own, and so stands for it."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("model", "package", "previous", "is_removed")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_removed or torch.compiler.is_compiling() or not _can_replay():
            return self.reference(*args, **kwargs)
        thread = threading.current_thread()
        try:
            with LOCK:
                _left_at[thread] = float("inf")
                known = self._knowledge()
                key, graph = self._graph_for(known, args, kwargs)
                if graph and graph.replay and graph.is_checked:
                    self.replays += 1
                    graph.replays += 1
                    return in_turn(known.device, graph.replay, args, kwargs)
                if graph and graph.replay:
                    return in_turn(known.device, self._compare, known, graph, args, kwargs)
                if graph and self._is_alone(thread):
                    if graph.quiet_calls < self._quiet_calls:
                        return self._watch(known, key, graph, args, kwargs)
                    in_turn(known.device, self._capture, known, graph, args, kwargs)
                    if graph.replay:
                        with as_if_captured():
                            return self.reference(*args, **kwargs)
            return self.reference(*args, **kwargs)
        finally:
            _left_at[thread] = time.monotonic()

    def _knowledge(self) -> _Known:
        compared = getattr(self.compared, "snapshot", None)
        is_compared = compared is not None and compared is self._twin
        if self._known and (self._known.snapshot.is_unwritten() if is_compared else self._known.snapshot.holds()):
            self._changes_in_a_row, self._twin = 0, compared or self._twin
            return self._known
        self._graphs.clear()
        self._twin = None
        self._changes_in_a_row += 1
        # A model that changes in every call is looked at again less and less often.
        if self._known and self._changes_in_a_row > 4 and self._changes_in_a_row.bit_count() > 1:
            self._known = self._known._replace(device=None)
            return self._known
        snapshot, modules = Snapshot(self.model, self.model.parameters()), [*self.model.modules()]
        devices = {x.device for x in snapshot.tensors if x.numel()} or {
            torch.device("cuda", torch.cuda.current_device())
        }
        is_plain_model = len(devices) == 1 and not foreign_code_in(self.model, self.previous)
        codes = [code for module in modules for code in codes_of(module)]
        named = [*items_in(holders_in(self.model)), *(each for code in codes for each in code.objects)]
        generators = list({id(x): x for x in named if is_host_generator(x)}.values())
        device = devices.pop().index if is_plain_model else None
        self._keys = GraphKeys(snapshot.holders)
        self._known = _Known(snapshot, device, outputs_collected_in(self.model), generators)
        return self._known

    def _graph_for(self, known: _Known, args: Any, kwargs: Any) -> tuple[Any, _Graph | None]:
        """None for a call that is not to be replayed."""
        if known.device is None or is_collecting(known.collected):
            return None, None
        key = self._keys.of(args, kwargs, self._is_replayed)
        if (graph := self._graphs.get(key)) is None:
            self._make_room(_MOST_WATCHED, captured=False)
            graph = self._graphs[key] = _Graph(is_refused=not can_capture(known.device, args, kwargs))
        graph.used_at = next(self._clock)
        return key, None if graph.is_refused else graph

    def _make_room(self, most: int, *, captured: bool) -> None:
        """For one more of that sort. The least recently used go."""
        alike = [(key, each) for key, each in self._graphs.items() if bool(each.replay) == captured]
        for key, graph in sorted(alike, key=lambda pair: pair[1].used_at)[: 1 - most]:
            del self._graphs[key]
            if captured:
                has_paid = graph.replays >= _REPLAYS_TO_PAY
                calls = self._quiet_calls // 2 if has_paid else self._quiet_calls + _QUIET_CALLS
                self._quiet_calls = min(max(calls, _QUIET_CALLS), _MOST_QUIET_CALLS)

    def _is_replayed(self, key: Any) -> bool:
        return key in self._graphs and self._graphs[key].is_checked

    def _is_alone(self, thread: threading.Thread) -> bool:
        since = time.monotonic() - _ALONE_SECONDS
        for other in [x for x, left_at in [*_left_at.items()] if left_at < since or not x.is_alive()]:
            del _left_at[other]
        return [*_left_at] == [thread]

    def _watch(self, known: _Known, key: Any, graph: _Graph, args: Any, kwargs: Any) -> Any:
        """A replay runs no Python, so a call that draws on the host or changes an object is never captured."""
        on_device = torch.cuda.default_generators[known.device or 0]
        before, offset = host_state(known.generators), on_device.get_offset()
        # Nothing can be compiled during a capture, so compiled code must have met the strides of its inputs.
        is_last = graph.quiet_calls == self._quiet_calls - 1
        with nullcontext() if not graph.quiet_calls and self._may_be_seen_once(args, kwargs) else as_if_captured():
            output = call_on_copies(self.reference, args, kwargs) if is_last else self.reference(*args, **kwargs)
        graph.draws |= on_device.get_offset() != offset
        graph.is_refused = host_state(known.generators) != before or shares_memory(output, args, kwargs)
        graph.quiet_calls = (graph.quiet_calls + 1) * (self._keys.of(args, kwargs) == key and known.snapshot.holds())
        return output

    def _may_be_seen_once(self, args: Any, kwargs: Any) -> bool:
        """Then it should not pay for a capture's full masks. A call that changes its cache never comes again."""
        return bool(objects_among(args, kwargs))

    def _capture(self, known: _Known, graph: _Graph, args: Any, kwargs: Any) -> None:
        graph.is_refused = True
        self._make_room(self.most_graphs, captured=True)
        try:
            with as_if_captured():
                replay = Replay(self.reference, args, kwargs)
        except RuntimeError:
            return
        # A copy of an output would not be the view that the caller expects of an input, a cache or a weight.
        others = [*replay.inputs.values(), *tensors_in_objects(args, kwargs), *known.snapshot.tensors]
        taken = {place for each in others for place in storages_of(each)} - {0}
        is_whole = all(
            x.is_cuda and taken.isdisjoint(storages_of(x)) if torch.is_tensor(x) else is_plain(x)
            for x in replay.outputs
        )
        if is_whole and not replay.written and known.snapshot.holds():
            graph.replay, graph.is_refused = replay, False

    def _compare(self, known: _Known, graph: _Graph, args: Any, kwargs: Any) -> Any:
        """One replay beside eager, which answers. It is a later call than the captured one, so it has other inputs."""
        replay, graph.replay, graph.is_refused = graph.replay, None, True
        assert replay
        state = [*tensors_in_objects(args, kwargs), *(x for x in tensors_of(self.model) if type(x) is torch.Tensor)]
        try:
            before = [each.clone() for each in state]
        except torch.OutOfMemoryError:
            return self.reference(*args, **kwargs)
        with at_states(torch_generators(known.device)[1:] * graph.draws):
            got = replay(args, kwargs)
        after = [_exchange(tensor, old) for tensor, old in zip(state, before, strict=True)]
        with as_if_captured():
            output = self.reference(*args, **kwargs)
        if not difference(dict(leaves([got, after], "")), dict(leaves([output, state], "")), {}):
            graph.replay, graph.is_refused, graph.is_checked = replay, False, True
        return output


def _exchange(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Puts the values into the tensor without a trace, and its own into `values`."""
    own = tensor.clone()
    writable(tensor.data).copy_(writable(values, like=tensor))
    return values.copy_(own)


def _can_replay() -> bool:
    is_plain_call = not (torch.is_grad_enabled() or is_traced() or torch.is_autocast_enabled("cuda"))
    return is_plain_call and torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()
