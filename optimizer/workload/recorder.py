"""Writes a problem folder for each target of a workload, from the calls that its instances really got."""

import copy
import inspect
import json
import operator
import random
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import torch

from ...problems.capture.sources import listing, local_sources
from ...problems.capture.writer import LONGEST_LISTING, call_text
from ...problems.captured.recording import RECORDING, all_sizes, draw_sizes, resized
from ...problems.captured.redraw import redrawer
from ...problems.captured.storage import pack, save, unpack
from ...problems.formats.captured.format import CAPTURE_MANIFEST
from ...problems.task import Inputs
from ...runtime.guards.calls import parts_of, signature_of
from ...runtime.guards.modules import settings_in
from ...runtime.tensors.kinds import same_bits
from ...runtime.tensors.tree import attributes, clone_tensors, flatten, map_tensors, tensors
from ...runtime.transformers_adapter import without_output_hooks
from .targets import CallKind, ModuleGroup, SeenCall, intercepted

_SUPPORT = "recording_support"
_SOURCE_ROOT = Path(__file__).parents[2]
_SUPPORT_FOLDERS = ("problems/captured", "runtime/tensors")
"""They are copied to the same paths, so that their imports of each other hold."""


@dataclass
class KeptCall:
    """A call that is kept."""

    kind: CallKind
    seen: SeenCall
    weight: int
    call: Any = None
    """Its arguments and keywords, as they were before it."""


def sample_calls(groups: Sequence[ModuleGroup], run: Callable[[], object]) -> dict[str, list[KeptCall]]:
    """By the group's name. `run` does the same work each time."""
    samples = _sample(groups, run)
    misread = [x for x in groups if x.index_names and not all(_only_numbers(x, each) for each in samples[x.name])]
    for group in misread:
        group.sort_instances([])
    return samples | (_sample(misread, run) if misread else {})


def _only_numbers(group: ModuleGroup, sample: KeptCall) -> bool:
    """Whether the call gives the same with every other instance's index, once its part of a cache is in that place."""
    trial = _Trial(group.instances[sample.seen.path], group.index_of[sample.seen.path], sample.call)
    others = ({name: settings_in(each)[name] for name in group.index_names} for each in group.instances.values())
    return all(trial.gives_the_same_as(settings, settings[group.index_names[0]]) for settings in others)


def _sample(groups: Sequence[ModuleGroup], run: Callable[[], object]) -> dict[str, list[KeptCall]]:
    """One run sees all calls, and a second copies a few."""
    counts = Counter[str]()

    def note(group: ModuleGroup, path: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        form, sizes = signature_of(parts_of(args, kwargs, group.index_of[path]))
        group.note(form, SeenCall(path, counts[path], [*sizes.values()]))
        counts[path] += 1
        return forward(*args, **kwargs)

    with intercepted(groups, note):
        run()
    samples = {group.name: _choose(group) for group in groups}
    wanted = {(each.seen.path, each.seen.number): each for chosen in samples.values() for each in chosen}
    counts.clear()

    def keep(group: ModuleGroup, path: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        sample = wanted.get((path, counts[path]))
        if sample and signature_of(parts_of(args, kwargs, group.index_of[path])).form == sample.kind.form:
            with suppress(TypeError, RuntimeError):  # It holds what cannot be copied, such as a lock.
                sample.call = clone_tensors([args, kwargs])
        counts[path] += 1
        return forward(*args, **kwargs)

    with intercepted(groups, keep):
        run()
    return {name: [each for each in chosen if each.call] for name, chosen in samples.items()}


def _choose(group: ModuleGroup) -> list[KeptCall]:
    """Of each kind the typical call, which is timed, and the smallest and the largest, each on another instance."""
    samples: dict[tuple[str, int], KeptCall] = {}
    for kind in group.commonest_kinds:
        paths = list(dict.fromkeys(call.path for call in kind.calls))
        for place, share in enumerate((0.5, 0.0, 1.0)):
            path = paths[round(share * (len(paths) - 1))]
            calls = sorted((call for call in kind.calls if call.path == path), key=kind.volume)
            seen = calls[round(share * (len(calls) - 1))]
            samples.setdefault((path, seen.number), KeptCall(kind, seen, weight=0 if place else len(kind.calls)))
    return list(samples.values())


def write_target(group: ModuleGroup, samples: list[KeptCall], folder: Path) -> None:
    folder.mkdir(parents=True)
    kinds = list({id(each.kind): each.kind for each in samples}.values())
    kind_facts = [
        {"configuration": x.configuration, "form": x.form, "sizes": x.ranges, "largest": max(map(x.volume, x.calls))}
        for x in kinds
    ]
    stems = {path: f"instance{at}" for at, path in enumerate(dict.fromkeys(each.seen.path for each in samples))}
    definitions: list[Any] = []
    for path, stem in stems.items():
        with without_output_hooks(group.instances[path]):
            save(group.instances[path], folder / stem, definitions)
    calls, keep_integers = {}, False
    for number, sample in enumerate(samples):
        path, kind = sample.seen.path, next(at for at, each in enumerate(kinds) if each is sample.kind)
        trial = _Trial(group.instances[path], group.index_of[path], sample.call)
        sample.call = trial.without_other_layers()
        keep_integers |= not trial.takes_redrawn()
        save(sample.call, folder / f"call{number}", definitions)
        facts = {"kind": kind, "instance": stems[path], "index": trial.index, "weight": sample.weight}
        calls[f"call{number}"] = facts | {"resizable": trial.takes_other_sizes(kind_facts[kind])}
    takes_objects = any(_objects_in(each.call) for each in samples)
    recording = {"class": group.class_name, "index_names": group.index_names, "configurations": group.configurations}
    recording |= {"kinds": kind_facts, "calls": calls, "takes_objects": takes_objects}
    recording["indices"] = sorted({settings_in(x)[y] for x in group.instances.values() for y in group.index_names})
    recording["parameters"] = _parameters_of(next(iter(group.instances.values())))
    (folder / RECORDING).write_text(json.dumps(recording, indent=1))
    (folder / "problem.py").write_text(_problem_source(group, samples, calls, definitions), encoding="utf-8")
    for name, content in local_sources(definitions).items():
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "source" / name).write_bytes(content)
    for name in _SUPPORT_FOLDERS:
        shutil.copytree(_SOURCE_ROOT / name, folder / _SUPPORT / name, ignore=shutil.ignore_patterns("__*"))
    files = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    manifest = {"files": files, "has_objects": takes_objects, "keep_integers": keep_integers}
    (folder / CAPTURE_MANIFEST).write_text(json.dumps(manifest, indent=1))


def _parameters_of(module: torch.nn.Module) -> list[str] | None:
    """The names that its `forward` takes, if it is as simple as that."""
    found = inspect.signature(module.forward).parameters.values()
    are_simple = all(each.kind is each.POSITIONAL_OR_KEYWORD and each.default is each.empty for each in found)
    return [each.name for each in found] if are_simple else None


class _Trial:
    """Finds out which changes to a recorded call its module puts up with."""

    def __init__(self, module: torch.nn.Module, index: int | None, call: Any) -> None:
        self._module, self.index, self._call = module, index, call
        self._usual: dict[str, torch.Tensor] | None = None

    def without_other_layers(self) -> Any:
        """A cache's other layers are taken out, or else emptied, unless the result shows that they are read.

        Each of them would be drawn, passed and compared in every call, and that work blurs the time of a quick one.
        """
        if self.index is None or not (before := self._result(self._call)):
            return self._call
        own = {id(part) for part in flatten(self._call, self.index)}
        emptied = map_tensors(lambda x: x if id(x) in own else x.new_empty(0), self._call)
        for trimmed in (_without_other_entries(emptied, self.index), emptied):
            if _are_equal(before, self._result(trimmed) or {}):
                self._call = trimmed
                break
        return self._call

    def gives_the_same_as(self, settings: dict[str, int], index: int) -> bool:
        self._usual = self._usual or self._result(self._call)
        other = self._result(_with_entry_moved(self._call, self.index or 0, index), settings, index)
        return self._usual is not None and other is not None and _are_equal(self._usual, other)

    def takes_redrawn(self) -> bool:
        structure, examples = pack(self._call)
        return self._result(unpack(structure, redrawer(examples)())) is not None

    def takes_other_sizes(self, kind: dict[str, Any]) -> bool:
        drawn = [draw_sizes(kind, random.Random(seed)) for seed in range(3)]
        calls = (resized(clone_tensors(self._call), self.index, all_sizes(kind["sizes"], sizes)) for sizes in drawn)
        try:
            return bool(drawn[0]) and all(self._result(call) is not None for call in calls)
        except (RuntimeError, IndexError):
            return False

    def _result(
        self, call: Any, settings: dict[str, int] | None = None, index: int | None = None
    ) -> dict[str, torch.Tensor] | None:
        """None if it fails. The module is a copy that shares its parameters, so that its state does not move."""
        module = copy.deepcopy(self._module, {id(each): each for each in self._module.parameters()})
        for name, value in (settings or {}).items():
            holder, _, last = name.rpartition(".")
            setattr(operator.attrgetter(holder)(module) if holder else module, last, value)
        args, kwargs = clone_tensors(call, index=index)
        torch.manual_seed(0)
        try:
            return tensors(module.forward(*args, **kwargs), outside=tuple(map(id, _objects_in([args, kwargs]))))
        except Exception:
            return None


def _without_other_entries(call: Any, index: int) -> Any:
    """With None for them in each list of an object. The first stays, since a cache is asked for its length there."""
    for holder in _objects_in(call := clone_tensors(call)):
        for entries in attributes(holder).values():
            if isinstance(entries, list) and index < len(entries):
                entries[1:] = [each if at == index else None for at, each in enumerate(entries[1 : index + 1], 1)]
    return call


def _with_entry_moved(call: Any, index: int, to: int) -> Any:
    """In each list of an object, two entries have changed places. Lists that are still too short are filled up."""
    call, holders = copy.deepcopy(call, {id(x): x for x in tensors(call).values()}), []
    for each in _objects_in(call):
        flatten(each, holders=holders)
    for entries in (each for each in holders if isinstance(each, list) and index < len(each)):
        entries += [copy.deepcopy(entries[index]) for _ in range(len(entries), to + 1)]
        entries[index], entries[to] = entries[to], entries[index]
    return call


def _objects_in(call: Any) -> list[Any]:
    """The arguments that hold data of their own, such as a KV cache."""
    return [x for x in (*call[0], *call[1].values()) if not isinstance(x, dict | tuple | list) and attributes(x)]


def _are_equal(one: dict[str, torch.Tensor], other: dict[str, torch.Tensor]) -> bool:
    return one.keys() == other.keys() and all(same_bits(one[path], other[path]) for path in one)


def _problem_source(group: ModuleGroup, samples: list[KeptCall], calls: dict[str, Any], definitions: list[Any]) -> str:
    template = Path(__file__).with_name("target.py.jinja").read_text(encoding="utf-8")
    modules = dict.fromkeys(repr(group.instances[each.seen.path]) for each in samples)
    return jinja2.Template(template, trim_blocks=True, undefined=jinja2.StrictUndefined).render(
        group=group,
        calls=calls,
        texts=dict.fromkeys(call_text(Inputs(*each.call)) for each in samples),
        listing="\n\n".join([*modules, *listing(definitions)])[:LONGEST_LISTING],
    )
