"""How much of a run each target takes, and the least that it could."""

import functools
import itertools
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...problems.tensors.flops import flops_of
from ...runtime.tensors.kinds import is_strided
from ...sandbox.runtime.torch_setup import synchronize
from .report import Limiter
from .targets import ModuleGroup, intercepted

Exercise = Callable[[], object]
_LOOKUPS = ("embedding", "index", "index_select", "gather", "index_copy_", "index_put_")
"""These touch only as much of their first argument as they move."""


def seconds_of(run: Exercise, device: torch.device) -> float:
    times = []
    while len(times) < 3 and sum(times) < 5:
        synchronize(device)
        start = time.perf_counter()
        run()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _mark(device: torch.device) -> Any:
    on_gpu = device.type == "cuda"
    return torch.cuda.current_stream().record_event(torch.cuda.Event(True)) if on_gpu else time.perf_counter()


def _seconds_between(start: Any, end: Any) -> float:
    return end - start if isinstance(start, float) else start.elapsed_time(end) / 1e3


@dataclass
class Shares:
    of: dict[str, float]
    calls: Counter[str]
    inside: dict[str, dict[str, float]]
    """For each target, the part of its share that lies in the calls of each other."""
    outside: float = 0.0
    """The share that lies in no call of a module."""


def measure_shares(groups: Sequence[ModuleGroup], run: Exercise, device: torch.device, plain_seconds: float) -> Shares:
    """The marks cost time themselves, which is taken off each span by the number of calls inside it."""
    spans: list[tuple[str, str, Any, Any, int, list[str]]] = []
    calls, open_calls = Counter[str](), Counter[str]()
    on_gpu = device.type == "cuda"
    mark = functools.partial(_mark, device)

    def timed(group: ModuleGroup, path: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        open_calls[group.name] += 1
        before, start = calls.total(), mark()
        output = forward(*args, **kwargs)
        end = mark()
        open_calls[group.name] -= 1
        if not open_calls[group.name]:  # One instance may hold another.
            around = [name for name, count in open_calls.items() if count]
            spans.append((group.name, path, start, end, calls.total() - before, around))
        calls[group.name] += 1
        return output

    with intercepted(groups, timed):
        run()  # A drop-in that finds itself wrapped checks its kernel again.
        spans.clear()
        calls.clear()
        first = mark()
        run()
        last = mark()
        synchronize(device)
    whole = _seconds_between(first, last)
    each = min(max(whole - plain_seconds, 0) / max(calls.total(), 1), 30e-6 if on_gpu else 4e-6)
    shares, plain = Shares(dict.fromkeys(calls, 0.0), calls, {name: {} for name in calls}), whole - calls.total() * each
    shares.outside = 1.0
    for name, path, start, end, marks, around in spans:
        share = max(_seconds_between(start, end) - marks * each, 0) / plain
        shares.inside[name] |= {outer: shares.inside[name].get(outer, 0) + share for outer in around}
        # `generate` calls an encoder by itself. That is still time in the model which holds it.
        holders = [] if around else [x.name for x in groups if x.name != name and x.holds(path) and x.name in calls]
        for counted in (name, *holders):
            shares.of[counted] = min(shares.of[counted] + share, 1.0)
        shares.outside = max(shares.outside - (0 if around else share), 0.0)
    for outer, part in [pair for parts in shares.inside.values() for pair in parts.items()]:
        shares.of[outer] = max(shares.of[outer], min(part, 1.0))  # More was taken off it, and it must still come first.
    return shares


def find_stacks(groups: Sequence[ModuleGroup], run: Exercise) -> set[str]:
    """The names of the groups that hold a row of like layers, which are the better target.

    Experts lie in a list too. But they all get the same tensor, or each some rows of it, or no call.
    """
    inputs: dict[str, list[tuple[int, Any]]] = {}

    def note(group: ModuleGroup, path: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        first = next(iter(_dense([args, kwargs])), None)
        is_repeated = first is not None and latest.get(path.rpartition(".")[0]) is first
        latest[path.rpartition(".")[0]] = first
        inputs.setdefault(path, []).append((is_repeated, None if first is None else first.shape[:1]))
        return forward(*args, **kwargs)

    latest: dict[str, Any] = {}
    with intercepted(groups, note):
        run()

    def is_row(path: str, layers: torch.nn.Module) -> bool:
        if not isinstance(layers, torch.nn.ModuleList) or len(layers) < 2:
            return False
        seen = [inputs.get(f"{path}.{at}", []) for at in range(len(layers))]
        take_turns = all([x[1] for x in each] == [x[1] for x in seen[0]] for each in seen)
        is_fed_alike = any(is_repeated for each in seen[1:] for is_repeated, _ in each)
        return type(layers[0]) is type(layers[-1]) and bool(layers[0]._modules) and take_turns and not is_fed_alike

    firsts = {group.name: next(iter(group.instances.items())) for group in groups}
    inside = {name: own.named_modules(prefix=path) for name, (path, own) in firsts.items()}
    return {name for name, modules in inside.items() if any(is_row(path, each) for path, each in modules)}


@dataclass
class Work:
    """What a run asks of the device. The whole run has the key ''."""

    operators: int = 0
    moved_bytes: int = 0
    """By all operators, intermediates included."""
    least_bytes: Counter[str] = field(default_factory=Counter)
    """What each call of a target reads from outside itself, and returns."""
    flops: Counter[str] = field(default_factory=Counter)
    dtypes: Counter[torch.dtype] = field(default_factory=Counter)


class _WorkCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.work = Work()
        self._open: list[tuple[str, set[int]]] = []
        """Each call that is underway, with the memory that it has already read or made."""

    def call(self, group: ModuleGroup, _: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._open.append((group.name, set()))
        output = forward(*args, **kwargs)
        self._open.pop()
        self.work.least_bytes[group.name] += sum(x.nbytes for x in _dense(output))
        return output

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func.is_view:
            return output
        read, made, work = _dense([args, kwargs]), _dense(output), self.work
        sizes = {x.data_ptr(): x.nbytes for x in read[func.overloadpacket.__name__ in _LOOKUPS :]}
        flops = flops_of(func, args, kwargs or {}, output)
        work.operators += 1
        work.moved_bytes += sum(sizes.values()) + sum(x.nbytes for x in made if x.data_ptr() not in sizes)
        if flops:
            work.flops.update(dict.fromkeys({"", *(name for name, _ in self._open)}, flops))
            work.dtypes.update({x.dtype: flops for x in read[:1]})
        places = [*sizes, *(x.data_ptr() for x in made)]
        for name, known in self._open:
            for place in sizes.keys() - known:
                work.least_bytes[name] += sizes[place]
            known.update(places)
        return output


def _dense(value: Any) -> list[torch.Tensor]:
    """Each operator of a run pays for this, and torch's own walk takes ten times as long."""
    if isinstance(value, torch.Tensor):
        return [value] * is_strided(value)
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return [tensor for item in items for tensor in _dense(item)]


def count_work(groups: Sequence[ModuleGroup], run: Exercise) -> Work:
    with _WorkCounter() as counter, intercepted(groups, counter.call):
        run()
    return counter.work


def _least_seconds(work: Exercise, device: torch.device) -> float:
    """A busy device must not look like a slow one, or targets that could gain would be passed over."""
    marks = [_mark(device)]
    for _ in range(24 if device.type == "cuda" else 6):
        work()
        marks.append(_mark(device))
    synchronize(device)
    return min(itertools.starmap(_seconds_between, itertools.pairwise(marks)))


@dataclass(frozen=True)
class Rates:
    """What this device reaches on a plain sum and on a large matrix product."""

    bytes_a_second: float
    flops_a_second: float

    @classmethod
    def of(cls, device: torch.device, work: Work) -> "Rates":
        dtype = next((x for x, flops in work.dtypes.most_common(1) if flops and x.is_floating_point), torch.float32)
        on_gpu = device.type == "cuda"
        long, side = torch.ones(2**28 if on_gpu else 2**24, device=device), 4096 if on_gpu else 512
        # On a CPU, a kernel can widen narrow types and work at the rate of fp32.
        square = torch.ones(side, side, device=device, dtype=dtype if on_gpu and dtype.itemsize > 1 else torch.float32)
        summing, product = (_least_seconds(each, device) for each in (long.sum, lambda: square @ square))
        return cls(long.nbytes / summing, 2 * side**3 / product)

    def floor(self, byte_count: int, flops: int) -> float:
        return max(byte_count / self.bytes_a_second, flops / self.flops_a_second)

    def limiter(self, work: Work, seconds: float, outside: float) -> Limiter:
        """`outside` is the share of the time that lies in no call of a module."""
        memory, arithmetic = self.floor(work.moved_bytes, 0), self.floor(0, work.flops[""])
        if outside > 0.5 or memory + arithmetic + work.operators * 50e-6 < seconds / 10:
            return "the host"
        # An operator costs the host some microseconds, so few of them cannot explain a long run.
        if memory + arithmetic < seconds / 2 and work.operators * 50e-6 > seconds:
            return "launching"
        return "memory" if memory > arithmetic else "arithmetic"
