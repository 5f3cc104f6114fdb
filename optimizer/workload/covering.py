"""Chooses the untimed calls that a study adds to a workload's own, and tests on them whether its cache may be fixed."""

from collections.abc import Sequence
from typing import NamedTuple

from ...runtime.stand_in import StandIn
from .entries import EntryLog, RepeatingTap, installed
from .loaded import LoadedWorkload
from .messages import Agreement, Cover, DecodingStyle
from .traffic import prompts_for
from .training import suits_trainer

SEED = 1


class Covers(NamedTuple):
    """The fields of a `Survey` of these names."""

    cover: Cover
    short_cover: Cover
    fixed_cache_fault: str | None = None


def log_calls(workload: LoadedWorkload, logs: list[EntryLog], cover: Cover | None) -> None:
    with installed(logs):
        workload.run_with(SEED, cover)


def decoding_covers(
    workload: LoadedWorkload, logs: list[EntryLog], own: Cover, decoding: DecodingStyle | None
) -> Covers:
    """With those of our prompts on which the plain model passes its own check.

    It makes them on fixed caches first. A package compares only one step in each of those, and loosely, so it may keep
    a fault from the plan's check and still let it through at another length.
    """
    model = workload.model.get_submodule(decoding.path) if decoding else None
    taps = [RepeatingTap(log.model, workload.holders()) for log in logs]
    prompts = prompts_for(model, workload.device) if hasattr(model, "config") else []
    cover = own.model_copy(update={"decoding": decoding, "prompts": prompts})
    if not (found := _check(workload, logs, cover, taps)).passes:
        prompts = [x for x in prompts if _check(workload, logs, Cover(decoding=decoding, prompts=[x])).passes]
        found = _check(workload, logs, cover := cover.model_copy(update={"prompts": prompts}), taps)
    fault = found.fault or _check(workload, logs, None, taps).fault
    if any(tap.leaves_a_trace for tap in taps):
        fault = "a step changes more than its cache, so it cannot be made twice"
    return Covers(cover, _shortened(workload, logs, cover), fault)


def training_covers(workload: LoadedWorkload, logs: list[EntryLog], own: Cover) -> Covers:
    """With a step as transformers' `Trainer` makes it, if the model suits that."""
    for log in logs:
        cover = Cover(trains=True, as_trainer=log.path)
        has_labels = any("labels" in form for form in log.forms)
        if has_labels and suits_trainer(log.model) and _check(workload, logs, cover).passes:
            log_calls(workload, logs, cover)
            own = cover.model_copy(update={"has_own": own.has_own})
            break
    return Covers(own, own)


def _shortened(workload: LoadedWorkload, logs: list[EntryLog], cover: Cover) -> Cover:
    """With the prompts that bring a new form of call. The logs learn those."""
    needed = []
    for prompt in cover.prompts:
        alone, forms = Cover(decoding=cover.decoding, prompts=[prompt]), sum(len(log.forms) for log in logs)
        log_calls(workload, trial := [log.for_trial() for log in logs], alone)
        if sum(len(log.forms) for log in trial) > forms:
            needed.append(prompt)
            log_calls(workload, logs, alone)
    return cover.model_copy(update={"prompts": needed})


def _check(
    workload: LoadedWorkload, logs: list[EntryLog], cover: Cover | None, taps: Sequence[StandIn] = ()
) -> Agreement:
    """The whole-model check, of the plain model with these taps."""
    if cover and cover.is_empty:
        return Agreement()
    paths = [log.path for log in logs]
    try:
        with installed(taps):
            workload.listen_at(paths)
            got = workload.transcribe(SEED, cover=cover)
        return workload.new_check(cover).compare(got, got, SEED, thorough=True)
    except Exception as error:
        return Agreement(fault=f"{type(error).__name__}: {str(error)[:200]}")
    finally:
        workload.listen_at([])
