"""A few plain runs of a workload: whether it repeats, where and how it calls the model, and what else to try on it."""

import functools

import torch

from ...problems.tensors.contents import byte_count
from .backward import BACKWARD
from .covering import SEED, Covers, decoding_covers, log_calls, training_covers
from .entries import EntryLog, harmless_calls
from .loaded import LoadedWorkload
from .messages import Cover, DecodingStyle, Survey
from .own_loop import verified_loop
from .state import SavedState
from .targets import groups_of
from .traffic import decoding_of, noting_generate
from .training import find_loss_head, peak_bytes

_OTHER_SEED = SEED + 1


def take_survey(workload: LoadedWorkload) -> Survey:
    own_cover = Cover(has_own=workload.has_cover)
    paths, trains = _called_paths(workload, own_cover)
    workload.listen_at(paths)
    if trains:
        workload.state = SavedState(workload.holders(), values=True)
    obstacle = _obstacle(workload, None) or (_obstacle(workload, own_cover) if own_cover.has_own else None)
    workload.transcribe(SEED)
    seconds, logs = workload.seconds, [EntryLog(workload.model, path) for path in paths]
    workload.listen_at([])
    log_calls(workload, logs, None)
    if any(log.written for log in logs):
        log_calls(workload, logs := [EntryLog(workload.model, log.path, log.written) for log in logs], None)
    decoding = _decoding(workload, logs)
    calls, has_steps = sum(log.calls for log in logs), any(log.first_step for log in logs)
    if own_cover.has_own:
        log_calls(workload, logs, own_cover)
    if trains:
        covers = training_covers(workload, logs, own_cover)
    elif has_steps and not obstacle:
        covers = decoding_covers(workload, logs, own_cover, decoding)
    else:
        covers = Covers(own_cover, own_cover)
    run = functools.partial(workload.run_with, SEED)
    heads = [find_loss_head(log.model, run) if trains else None for log in logs]
    holders = workload.holders()
    warm_ups = [[] if workload.state else harmless_calls(log, holders, workload.device) for log in logs]
    entries = [log.entry(calls, head) for log, calls, head in zip(logs, warm_ups, heads, strict=True)]
    for log, entry in zip(logs, entries, strict=True):
        # With calls that are fit for a warm-up, a step that is made in vain leaves no trace either.
        if decoding and decoding.cache_name is None and decoding.path == log.path and entry.warm_up:
            entry.generate_loop = verified_loop(log.model)
    memory_bytes, checking_bytes = _memory(workload, covers.cover)
    return Survey(
        seconds=seconds,
        calls=calls,
        entries=entries,
        trains=trains,
        has_steps=has_steps,
        has_calls_without_cache=any(log.has_calls_without_cache for log in logs),
        has_images=not trains and _has_images(logs),
        **covers._asdict(),
        restores_state=workload.state is not None,
        obstacle=obstacle,
        memory_bytes=memory_bytes,
        checking_bytes=checking_bytes,
    )


def _memory(workload: LoadedWorkload, cover: Cover) -> tuple[int, int]:
    """What a process takes that runs the model, and one that also finds the truth, as this one has."""
    if workload.device.type != "cuda":
        return (weights := 2 * byte_count(workload.model.state_dict())), weights
    so_far = torch.cuda.max_memory_reserved()

    def run_both() -> None:
        for each in (None, cover):
            workload.run_with(SEED, each)

    plain = peak_bytes(workload.model, run_both, workload.device, own_bytes=0)
    return plain, max(so_far, 2 * plain)


def _has_images(logs: list[EntryLog]) -> bool:
    """One convolution alone, such as a transformer's first, gains nothing from another order."""
    calls = [each for log in logs for each in log.image_calls]
    convolutions = sum(isinstance(module, torch.nn.Conv2d) for log in logs for module in log.model.modules())
    return convolutions > 1 and bool(calls) and all(calls)


def _called_paths(workload: LoadedWorkload, cover: Cover) -> tuple[list[str], bool]:
    """Also whether it trains."""
    workload.listen_at([path for group in groups_of(workload.model) for path in group.instances])
    transcripts = [workload.transcribe(_OTHER_SEED, cover=each) for each in (None, cover)]
    callers = {step.caller for transcript in transcripts for step in transcript[:-1]}
    paths = [path for path, _ in workload.model.named_modules() if f"model.{path}".rstrip(".") in callers]
    return paths, BACKWARD in callers


def _obstacle(workload: LoadedWorkload, cover: Cover | None) -> str | None:
    """Why two runs with one seed differ, even with the state put back."""

    def difference(*, exactly: bool) -> str | None:
        first = workload.transcribe(SEED, cover=cover)
        workload.transcribe(_OTHER_SEED)  # It may leave something behind.
        return workload.new_check(cover).unrepeatable(first, SEED, exactly=exactly)

    if (found := difference(exactly=workload.state is None)) and workload.state is None:
        workload.state = _changing_state(workload, cover)
        found = difference(exactly=False)
    return found and (
        f"Two runs with one seed differ: {found}. Draw all that varies from torch, numpy or `random`, inside "
        f"{'cover' if cover else 'run'}(model), and not from a clock or an iterator."
    )


def _changing_state(workload: LoadedWorkload, cover: Cover | None) -> SavedState | None:
    """None if no run changes it. A GPU's kernels may add in another order each time, which needs no state."""
    state = SavedState(workload.holders(), values=True)
    for seed, calls in ((SEED, cover), (_OTHER_SEED, None)):
        workload.run_with(seed, calls)
        if state.restore():
            return state
    return None


def _decoding(workload: LoadedWorkload, logs: list[EntryLog]) -> DecodingStyle | None:
    """How the run decodes, if it does."""
    if (log := next((log for log in logs if log.first_step), None)) is None or log.first_step is None:
        return None
    workload.prepare(SEED)
    with noting_generate(log.model) as calls:
        workload.run()
    return decoding_of(log.path, log.first_step, next(iter(calls), None))
