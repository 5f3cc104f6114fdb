"""Writes a problem folder for each target of a workload, from the calls that its instances really got."""

import copy
import inspect
import json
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

from ..captured.recording import RECORDING, all_sizes, draw_sizes, resized
from ..captured.redraw import redrawer
from ..captured.signatures import form_of, is_object, parts_of, sizes_of
from ..captured.storage import pack, save, unpack
from ..formats.captured.format import CAPTURE_MANIFEST
from ..task import Inputs
from ..tensors.kinds import same_bits
from ..tensors.tree import clone_tensors, map_tensors, tensors
from .sources import listing, local_sources
from .targets import CallKind, ModuleGroup, SeenCall, intercepted
from .writer import LONGEST_LISTING, call_text

_SUPPORT = "recording_support"


@dataclass
class KeptCall:
    """A call that is kept."""

    kind: CallKind
    seen: SeenCall
    weight: int
    call: Any = None
    """Its arguments and keywords, as they were before it."""


def sample_calls(groups: Sequence[ModuleGroup], run: Callable[[], object]) -> dict[str, list[KeptCall]]:
    """By the group's name. `run` does the same work each time: once to see all calls, and once to copy a few."""
    counts = Counter[str]()

    def note(group: ModuleGroup, path: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        parts = parts_of([args, kwargs], group.index_of[path], [])
        group.note(form_of(parts), SeenCall(path, counts[path], sizes_of(parts)))
        counts[path] += 1
        return forward(*args, **kwargs)

    with intercepted(groups, note):
        run()
    samples = {group.name: _choose(group) for group in groups}
    wanted = {(each.seen.path, each.seen.number): each for chosen in samples.values() for each in chosen}
    counts.clear()

    def keep(group: ModuleGroup, path: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        sample = wanted.get((path, counts[path]))
        if sample and form_of(parts_of([args, kwargs], group.index_of[path], [])) == sample.kind.form:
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
    takes_objects = any(is_object(x) for each in samples for x in (*each.call[0], *each.call[1].values()))
    recording = {"class": group.class_name, "index_names": group.index_names, "configurations": group.configurations}
    recording |= {"kinds": kind_facts, "calls": calls, "takes_objects": takes_objects}
    recording["parameters"] = _parameters_of(next(iter(group.instances.values())))
    (folder / RECORDING).write_text(json.dumps(recording, indent=1))
    (folder / "problem.py").write_text(_problem_source(group, samples, calls, definitions), encoding="utf-8")
    for name, content in local_sources(definitions).items():
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "source" / name).write_bytes(content)
    support = Path(__file__).parents[1] / "captured"
    (folder / _SUPPORT).mkdir()
    for file in support.glob("*.py"):
        shutil.copyfile(file, folder / _SUPPORT / file.name)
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

    def without_other_layers(self) -> Any:
        """A cache's other layers are taken out, or else emptied, unless the result shows that they are read.

        Each of them would be drawn, passed and compared in every call, and that work blurs the time of a quick one.
        """
        if self.index is None or not (before := self._result(self._call)):
            return self._call
        own = {id(part) for part in parts_of(self._call, self.index, [])}
        emptied = map_tensors(lambda x: x if id(x) in own else x.new_empty(0), self._call)
        for trimmed in (_without_other_entries(emptied, self.index), emptied):
            after = self._result(trimmed) or {}
            if before.keys() == after.keys() and all(same_bits(before[x], after[x]) for x in before):
                self._call = trimmed
                break
        return self._call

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

    def _result(self, call: Any) -> dict[str, torch.Tensor] | None:
        """None if it fails. The module is a copy that shares its parameters, so that its state does not move."""
        module = copy.deepcopy(self._module, {id(each): each for each in self._module.parameters()})
        args, kwargs = clone_tensors(call)
        torch.manual_seed(0)
        try:
            return tensors(module.forward(*args, **kwargs))
        except Exception:
            return None


def _without_other_entries(call: Any, index: int) -> Any:
    """With None for them in each list of an object. The first stays, since a cache is asked for its length there."""
    args, kwargs = call = clone_tensors(call)
    for holder in filter(is_object, (*args, *kwargs.values())):
        for entries in vars(holder).values():
            if isinstance(entries, list) and index < len(entries):
                entries[1:] = [each if at == index else None for at, each in enumerate(entries[1 : index + 1], 1)]
    return call


def _problem_source(group: ModuleGroup, samples: list[KeptCall], calls: dict[str, Any], definitions: list[Any]) -> str:
    template = Path(__file__).with_name("target.py.jinja").read_text(encoding="utf-8")
    modules = dict.fromkeys(repr(group.instances[each.seen.path]) for each in samples)
    return jinja2.Template(template, trim_blocks=True, undefined=jinja2.StrictUndefined).render(
        group=group,
        calls=calls,
        texts=dict.fromkeys(call_text(Inputs(*each.call)) for each in samples),
        listing="\n\n".join([*modules, *listing(definitions)])[:LONGEST_LISTING],
    )
