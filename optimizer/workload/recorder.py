"""Writes a problem folder for each target of a workload, from the calls that its instances really got."""

import bisect
import inspect
import itertools
import json
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import torch

from ...ops.matching.records import PROGRAMS_FILE, TargetPrograms
from ...problems.capture.sources import listing, local_sources
from ...problems.capture.writer import LONGEST_LISTING, call_text
from ...problems.captured.recording import RECORDING, all_sizes, elements_of, volume_of
from ...problems.captured.storage import save
from ...problems.formats.captured.format import CAPTURE_MANIFEST
from ...problems.task import Inputs
from ...problems.tensors.contents import byte_count
from ...runtime.guards.calls import parts_of, signature_of
from ...runtime.guards.modules import settings_in
from ...runtime.tensors.kinds import dtype_name
from ...runtime.tensors.tree import clone_tensors, objects_among
from ...runtime.transformers_adapter import without_output_hooks
from .stretching import ends_of, stretched
from .targets import CallKind, ModuleGroup, SeenCall, intercepted
from .trials import CallTrial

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


def sample_calls(
    groups: Sequence[ModuleGroup], run: Callable[[], object], untimed: Sequence[Callable[[], object]] = ()
) -> dict[str, list[KeptCall]]:
    """By the group's name. `run` and the others do the same work each time."""
    samples = _sample(groups, [run, *untimed])
    misread = [x for x in groups if x.index_names and not all(_only_numbers(x, each) for each in samples[x.name])]
    for group in misread:
        group.sort_instances([])
    return samples | (_sample(misread, [run, *untimed]) if misread else {})


def _only_numbers(group: ModuleGroup, sample: KeptCall) -> bool:
    """Whether the call gives the same with every other instance's index, once its part of a cache is in that place."""
    trial = CallTrial(group, sample.seen.path, sample.call)
    others = ({name: settings_in(each)[name] for name in group.index_names} for each in group.instances.values())
    return all(trial.gives_the_same_as(settings, settings[group.index_names[0]]) for settings in others)


def _sample(groups: Sequence[ModuleGroup], runs: Sequence[Callable[[], object]]) -> dict[str, list[KeptCall]]:
    """One pass sees all calls, and a second copies a few. The calls of the first run are the timed ones."""
    counts, is_timed = Counter[str](), True

    def note(group: ModuleGroup, path: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        signature = signature_of(parts := parts_of(args, kwargs, group.index_of[path]))
        group.autocast = group.autocast if group.kinds else _autocast()
        if _autocast() == group.autocast and not any(torch.is_tensor(x) and x.is_nested for x in parts):
            given = sum(x.numel() * x.element_size() for x in parts if torch.is_tensor(x))
            group.note(signature, SeenCall(path, counts[path], [*signature.sizes.values()], is_timed, given))
        counts[path] += 1
        return forward(*args, **kwargs)

    with intercepted(groups, note):
        for run in runs:
            run()
            is_timed = False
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
        for run in runs:
            run()
    return {name: [each for each in chosen if each.call] for name, chosen in samples.items()}


def _autocast() -> str | None:
    return next(
        (dtype_name(torch.get_autocast_dtype(x)) for x in ("cuda", "cpu") if torch.is_autocast_enabled(x)), None
    )


def _choose(group: ModuleGroup) -> list[KeptCall]:
    """Of each kind the typical call, and the smallest and the largest, each on another instance."""
    samples: dict[tuple[str, int], KeptCall] = {}
    for kind in group.commonest_kinds:
        paths = list(dict.fromkeys(call.path for call in kind.calls))
        for place, share in enumerate((0.5, 0.0, 1.0)):
            path = paths[round(share * (len(paths) - 1))]
            calls = sorted((call for call in kind.calls if call.path == path), key=kind.volume)
            seen = calls[round(share * (len(calls) - 1))] if place else _typical(calls, group.instances[path])
            samples.setdefault((path, seen.number), KeptCall(kind, seen, weight=0 if place else kind.timed_calls))
    return list(samples.values())


def _typical(calls: list[SeenCall], module: torch.nn.Module) -> SeenCall:
    """Of calls by rising size, the timed one in the middle of their memory traffic. A kernel is timed on it."""
    timed, weights = [call for call in calls if call.is_timed] or calls, byte_count([*module.parameters()])
    sums = [*itertools.accumulate(call.byte_count + weights for call in timed)]
    return timed[bisect.bisect_left(sums, sums[-1] / 2)]


def write_target(
    group: ModuleGroup,
    samples: list[KeptCall],
    programs: TargetPrograms | None,
    structures: list[str],
    device: torch.device,
    folder: Path,
) -> None:
    folder.mkdir(parents=True)
    if programs:
        (folder / PROGRAMS_FILE).write_text(programs.model_dump_json(indent=1), encoding="utf-8")
    stems = {path: f"instance{at}" for at, path in enumerate(dict.fromkeys(each.seen.path for each in samples))}
    definitions: list[Any] = []
    for path, stem in stems.items():
        with without_output_hooks(group.instances[path]):
            save(group.instances[path], folder / stem, definitions)
    calls: dict[str, Any] = {}
    kind_facts, keep_integers = [], False
    for number, kind in enumerate({id(each.kind): each.kind for each in samples}.values()):
        trials = {}
        for sample in (each for each in samples if each.kind is kind):
            trials[name := f"call{len(calls)}"] = trial = CallTrial(group, sample.seen.path, sample.call)
            sample.call = trial.without_other_layers()
            keep_integers |= not trial.takes_redrawn()
            save(sample.call, folder / name, definitions)
            calls[name] = {"kind": number, "instance": stems[sample.seen.path], "index": trial.index}
            calls[name] |= {"weight": sample.weight}
        kind_facts.append(_widen(kind, trials, calls, device))
    takes_objects = any(objects_among(*each.call) for each in samples)
    recording = {"class": group.class_name, "index_names": group.index_names, "configurations": group.configurations}
    recording |= {"kinds": kind_facts, "calls": calls, "takes_objects": takes_objects, "autocast": group.autocast}
    recording["indices"] = sorted({settings_in(x)[y] for x in group.instances.values() for y in group.index_names})
    recording["structures"] = structures
    recording["parameters"] = _parameters_of(next(iter(group.instances.values())))
    (folder / RECORDING).write_text(json.dumps(recording, indent=1))
    source = _problem_source(group, samples, calls, definitions, device)
    (folder / "problem.py").write_text(source, encoding="utf-8")
    for name, content in local_sources(definitions).items():
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "source" / name).write_bytes(content)
    for name in _SUPPORT_FOLDERS:
        shutil.copytree(_SOURCE_ROOT / name, folder / _SUPPORT / name, ignore=shutil.ignore_patterns("__*"))
    files = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    manifest = {"files": files, "has_objects": takes_objects, "keep_integers": keep_integers}
    (folder / CAPTURE_MANIFEST).write_text(json.dumps(manifest, indent=1))


def _widen(kind: CallKind, trials: dict[str, CallTrial], calls: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Returns the kind's facts with wider ranges. Their ends become calls, which every verdict checks."""
    name, typical = next(iter(trials.items()))
    facts: dict[str, Any] = {"configuration": kind.configuration, "form": kind.form, **kind.size_facts()}
    if typical.takes_other_sizes(facts):
        wider = stretched(kind.ranges, lambda sizes: typical.cost_at(kind.ranges, sizes), device.type)
        facts = facts | {"sizes": wider} if typical.takes_other_sizes(facts | {"sizes": wider}) else facts
    for end in ends_of(facts["sizes"]):
        elements = elements_of(facts["tensors"], all_sizes(facts["sizes"], end))
        facts["largest"] = max(facts["largest"], volume_of(end.values()) // 4)
        facts["most_elements"] = max(facts["most_elements"], elements // 4)
    for each, trial in trials.items():
        calls[each]["resizable"] = trial.takes_other_sizes(facts)
    # Each case costs a verdict seconds, so the smallest and the largest call give way to the new ends.
    spare = [each for each in trials if each != name and calls[each]["resizable"]]
    for sizes in ends_of(facts["sizes"]) if facts["sizes"] != kind.ranges else ():
        own = spare.pop(0) if spare else f"call{len(calls)}"
        calls.setdefault(own, calls[name] | {"weight": 0, "like": name, "resizable": False})
        calls[own] |= {"sizes": sizes, "tensors": trials.get(own, typical).tensors_at(facts["sizes"], sizes)}
    return facts


def _parameters_of(module: torch.nn.Module) -> list[str] | None:
    """The names that its `forward` takes, if it is as simple as that."""
    found = inspect.signature(module.forward).parameters.values()
    are_simple = all(each.kind is each.POSITIONAL_OR_KEYWORD and each.default is each.empty for each in found)
    return [each.name for each in found] if are_simple else None


def _problem_source(
    group: ModuleGroup, samples: list[KeptCall], calls: dict[str, Any], definitions: list[Any], device: torch.device
) -> str:
    template = Path(__file__).with_name("target.py.jinja").read_text(encoding="utf-8")
    modules = dict.fromkeys(repr(group.instances[each.seen.path]) for each in samples)
    return jinja2.Template(template, trim_blocks=True, undefined=jinja2.StrictUndefined).render(
        group=group,
        calls=calls,
        device=device.type,
        texts=dict.fromkeys(call_text(Inputs(*each.call)) for each in samples),
        listing="\n\n".join([*modules, *listing(definitions)])[:LONGEST_LISTING],
    )
