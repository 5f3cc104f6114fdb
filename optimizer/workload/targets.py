"""Groups a model's modules into targets, and sorts the calls of each into kinds with ranges of sizes."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...problems.captured.recording import Size, elements_of, volume_of
from ...runtime.guards.calls import Signature
from ...runtime.guards.hooks import is_foreign
from ...runtime.guards.modules import facts_of, settings_in
from ...runtime.stand_in import StandIn

MOST_KINDS = 16


class SeenCall(NamedTuple):
    path: str
    """Of the instance."""
    number: int
    """Its place among that instance's calls."""
    sizes: list[int]
    is_timed: bool = True
    """False for a call that only has to be served."""
    byte_count: int = 0
    """Of its tensors."""


@dataclass
class CallKind:
    """Calls of one configuration that differ in nothing but their sizes."""

    configuration: int
    form: dict[str, str]
    size_names: list[str]
    calls: list[SeenCall] = field(default_factory=list)

    @functools.cached_property
    def ranges(self) -> list[Size]:
        """A size that always equalled another, or the sum of two, is tied to them."""
        columns = list(zip(*dict.fromkeys(tuple(call.sizes) for call in self.calls), strict=True))
        free: list[int] = []
        rules = []
        for at, column in sorted(enumerate(columns), key=lambda pair: max(pair[1])):
            varies = min(column) < max(column) and type(column[0]) is int
            choices = (*itertools.combinations(free, 1), *itertools.combinations_with_replacement(free, 2))
            sums = (
                parts for parts in choices if column == tuple(map(sum, zip(*(columns[x] for x in parts), strict=True)))
            )
            sum_of = next(sums, ()) if varies else ()
            rules.append((at, {"low": min(column), "high": max(column), "sum_of": list(sum_of)}))
            if type(column[0]) is int and not sum_of and all(column != columns[other] for other in free):
                free.append(at)
        return [rule for _, rule in sorted(rules, key=lambda pair: pair[0])]

    @property
    def timed_calls(self) -> int:
        return sum(call.is_timed for call in self.calls)

    def volume(self, call: SeenCall) -> int:
        """The product of the sizes that vary freely."""
        pairs = zip(call.sizes, self.ranges, strict=True)
        return volume_of(size for size, x in pairs if x["low"] < x["high"] and not x["sum_of"])

    def size_facts(self) -> dict[str, Any]:
        """What `draw_sizes` needs, for the recorded ranges."""
        places: dict[str, list[int]] = {}
        for at, name in enumerate(self.size_names):
            if name not in self.form:
                places.setdefault(name.rpartition("#")[0], []).append(at)
        tensors = [*places.values()]
        facts = {"sizes": self.ranges, "tensors": tensors, "largest": max(map(self.volume, self.calls))}
        return facts | {"most_elements": max(elements_of(tensors, call.sizes) for call in self.calls)}


@dataclass(eq=False)
class ModuleGroup:
    """The instances of one class. Containers count as one class only if they hold the same."""

    name: str
    instances: dict[str, torch.nn.Module]
    kinds: dict[tuple[int, str], CallKind] = field(default_factory=dict)

    def __post_init__(self) -> None:
        settings = [settings_in(module) for module in self.instances.values()]
        self.autocast: str | None = None
        """The dtype that its first call ran under. Calls under another are not recorded."""
        self.class_name = type(next(iter(self.instances.values()))).__name__
        self.sort_instances([name for name in settings[0] if _numbers_them([each.get(name) for each in settings])])

    def sort_instances(self, index_names: list[str]) -> None:
        """Into configurations, by all but these settings. It forgets the calls."""
        self.index_names, self.kinds = index_names, {}
        self.index_of: dict[str, int | None] = {
            path: settings_in(module)[index_names[0]] if index_names else None
            for path, module in self.instances.items()
        }
        self.configurations: list[dict[str, str]] = []
        self.configuration_of: dict[str, int] = {}
        for path, module in self.instances.items():
            modes = "".join(str(int(inner.training)) for inner in module.modules())
            if (found := facts_of(module, index_names) | {"training": modes}) not in self.configurations:
                self.configurations.append(found)
            self.configuration_of[path] = self.configurations.index(found)

    def note(self, signature: Signature, call: SeenCall) -> None:
        kind = CallKind(self.configuration_of[call.path], signature.form, [*signature.sizes])
        self.kinds.setdefault((kind.configuration, repr(kind.form)), kind).calls.append(call)

    @property
    def commonest_kinds(self) -> list[CallKind]:
        return sorted(self.kinds.values(), key=lambda kind: (-kind.timed_calls, -len(kind.calls)))[:MOST_KINDS]

    def is_inside(self, other: "ModuleGroup") -> bool:
        """Whether every instance lies in one of the other's."""
        return self is not other and all(map(other.holds, self.instances))

    def holds(self, path: str) -> bool:
        """Whether the module at this path lies in one of its instances."""
        return bool(path) and path.startswith(tuple(f"{own}." if own else "" for own in self.instances))


def _numbers_them(values: list[Any]) -> bool:
    """As `layer_idx` does. The recorder then tries whether that is all that they do."""
    are_distinct = len(values) > 1 and all(type(x) is int for x in values) and len(set(values)) == len(values)
    return are_distinct and min(values) >= 0 and max(values) < 4 * len(values)


def groups_of(model: torch.nn.Module) -> list[ModuleGroup]:
    """A module whose `forward` something else has replaced is left alone."""
    found: dict[tuple[type, ...], dict[str, torch.nn.Module]] = {}
    for path, module in model.named_modules():
        if not is_foreign(vars(module).get("forward"), module) and type(module).forward is not torch.nn.Module.forward:
            held = map(type, module.children()) if isinstance(module, torch.nn.Sequential) else ()
            found.setdefault((type(module), *held), {})[path] = module
    taken = Counter[str]()
    groups = []
    for (kind, *_), instances in found.items():
        name = re.sub(r"\W", "_", kind.__name__, flags=re.ASCII)
        taken[name.lower()] += 1
        groups.append(ModuleGroup(name + f"_{taken[name.lower()]}" * (taken[name.lower()] > 1), instances))
    return groups


AroundCall = Callable[[ModuleGroup, str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Gets the group, the instance's path, its `forward` and the arguments, and makes the call."""


class _Interceptor(StandIn):
    def __init__(self, group: ModuleGroup, path: str, around: AroundCall) -> None:
        super().__init__(group.instances[path], None)
        self._call = functools.partial(around, group, path, self.reference)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch._C._are_functorch_transforms_active():  # No kernel serves a call under `vmap` or its like.
            return self.reference(*args, **kwargs)
        return self._call(args, kwargs)


@contextmanager
def intercepted(groups: Iterable[ModuleGroup], around: AroundCall) -> Iterator[None]:
    """At `forward`, where a drop-in would stand."""
    installed = [_Interceptor(group, path, around).install() for group in groups for path in group.instances]
    try:
        yield
    finally:
        for each in installed:
            each.remove()
