"""Starts a plan's process, races it against others, and checks it on the calls that are not timed."""

import functools
import itertools
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kernelloop.folders import write_folder

from ..sandbox.machine_faults import OUT_OF_MEMORY, code_of_words
from ..sandbox.times import Speedup
from .bench.process import WorkloadFailed
from .bench.protocol import Bench, PlanProcess
from .bench.race import EAGER, OURS, Race
from .compiling import Prepare
from .journal import StudyJournal
from .packaging.kernel_export import KernelExport
from .packaging.package import package_files
from .plans import Plan
from .standings import Entrant, Standings
from .workload.messages import CallCounts, Served


class Heat(NamedTuple):
    """One entrant's race."""

    race: Race
    counts: CallCounts

    def gain_over(self, rival: Entrant | None) -> Speedup:
        return self.race.speedup(OURS, _lane(rival) if rival else EAGER)


class RivalFailed(NamedTuple):
    """It says nothing of the entrant."""

    rival: Entrant
    fault: str


class Heats:
    def __init__(self, bench: Bench[Any], journal: StudyJournal, standings: Standings) -> None:
        self._bench, self._journal, self._standings = bench, journal, standings
        self.exports: dict[str, KernelExport] = {}
        """By target."""
        self._entrants: list[Entrant] = []
        self._numbers = itertools.count()
        self._crowded_out: set[Plan] = set()

    def restore(self, exports: Mapping[str, KernelExport]) -> None:
        self.exports |= exports
        self._entrants += self._standings.timed.values()

    def entrant(self, plan: Plan) -> Entrant:
        self._entrants.append(entrant := Entrant(plan, [self.exports[name] for name in plan.kernels]))
        return entrant

    def preparing(self, entrant: Entrant) -> Prepare:
        """Writes its package, and returns what starts it."""
        return functools.partial(self._start_package, self._write_package(entrant, warms_up=False), entrant)

    def preparing_cover(self, entrant: Entrant) -> Prepare:
        """Takes its process, and returns what compiles that for the calls that are not timed."""
        process, entrant.process = self.start(entrant), None

        def compile_cover(cancel: threading.Event) -> PlanProcess:
            self._bench.compile_cover(process, entrant.plan, cancel)
            return process

        return compile_cover

    def start(self, entrant: Entrant, *, is_final: bool = False) -> PlanProcess:
        """Unless it runs already. Raises `WorkloadFailed`."""
        entrant.process = entrant.process or self._start_package(
            self._write_package(entrant, warms_up=is_final), entrant
        )
        return entrant.process

    def run(self, entrant: Entrant, rivals: Sequence[Entrant], *, is_final: bool = False) -> Heat | RivalFailed | str:
        """Against eager and the rivals. A text says why it is out."""
        lanes = {}
        for rival in rivals:
            try:
                lanes[_lane(rival)] = self.start(rival)
            except WorkloadFailed as failure:
                return _blame(rival, str(failure))
        try:
            race = self._bench.race(process := self.start(entrant, is_final=is_final), lanes)
            if failed := next((rival for rival in rivals if _lane(rival) in race.failures), None):
                return _blame(failed, race.failures[_lane(failed)])
            counts = self._bench.counts(process)
            entrant.peak_bytes = self._bench.peak_bytes(process) if self._bench.survey.trains else None
        except WorkloadFailed as failure:
            entrant.close()
            return f"The model fails with it. {failure}"
        if fault := _fault_of(entrant.plan, race, counts):
            return fault
        entrant.speedup, entrant.seconds = race.speedup(OURS, EAGER), race.seconds(OURS)
        entrant.agreement = race.agreement
        self._standings.note_eager(race.seconds(EAGER))
        return Heat(race, counts)

    def cover_fault(self, entrant: Entrant) -> str | None:
        """Checks it on the calls that are not timed, and keeps what it has then compiled."""
        if entrant.is_covered:
            return None
        compiles = entrant.plan.compile_mode or (
            self._bench.device.kind == "cuda" and entrant.plan.parts != ["CUDA graphs"]
        )
        try:
            found = self._bench.check_cover(process := self.start(entrant), entrant.plan)
            entrant.compile_cache = self._bench.compile_cache_of(process) if compiles else None
        except WorkloadFailed as failure:
            if self.has_another_try(entrant, str(failure)):
                return self.cover_fault(entrant)
            return f"The model fails with it on other calls than those of run(model). {failure}"
        if found.fault:
            return f"It changes the model's outputs on other calls than those of run(model): {found.fault}."
        entrant.is_covered = True
        return None

    def has_another_try(self, entrant: Entrant, fault: str) -> bool:
        """Whether it ran out of memory for the first time. Other plans may have held that memory."""
        entrant.close()
        if code_of_words(fault) != OUT_OF_MEMORY or entrant.plan in self._crowded_out:
            return False
        self._crowded_out.add(entrant.plan)
        self._journal.announce(f"{entrant.plan.name}: it ran out of memory, and is tried again")
        return True

    def close_idle(self) -> None:
        """Each process holds a copy of the model."""
        for entrant in self._entrants:
            if entrant not in (self._standings.base, self._standings.best, self._standings.peer):
                entrant.close()

    def _write_package(self, entrant: Entrant, *, warms_up: bool) -> Path:
        """A trial is warmed up by the run itself, which spares it the compiling for calls that only a winner needs."""
        entries = [x if warms_up else x.model_copy(update={"warm_up": []}) for x in self._bench.survey.entries]
        folder = self._bench.folder / f"package{next(self._numbers)}" / "accelerated"
        write_folder(package_files(entrant.exports, entrant.recipe(entries)), folder)
        return folder

    def _start_package(self, package: Path, entrant: Entrant, cancel: threading.Event | None = None) -> PlanProcess:
        how = {"frozen_weights": self._journal.study.settings.frozen_weights}
        return self._bench.accelerated(package, entrant.plan, entrant.compile_cache, **how, cancel=cancel)


def commonest_cause(usage: Served) -> str:
    return next((cause for cause, _ in Counter(usage.reference_calls).most_common(1)), "none reaches it")


def _blame(rival: Entrant, failure: str) -> RivalFailed | str:
    """A rival has fitted before, so the memory that it lacks now is the entrant's doing."""
    rival.close()
    if code_of_words(failure) == OUT_OF_MEMORY:
        return f"Beside it, {rival.plan.name} fails. {failure}"
    return RivalFailed(rival, f"The model fails with it. {failure}")


def _fault_of(plan: Plan, race: Race, counts: CallCounts) -> str | None:
    if race.agreement.fault:
        return f"It changes the model's outputs: {race.agreement.fault}."
    if plan.cuda_graphs and not counts.graph_replays:
        return "No call could be replayed: each waits for the GPU, or changes the model or its arguments."
    is_idle = counts.whole.kernel_calls <= 0 or "torch.compile failed" in counts.whole.reference_calls
    if (plan.compile_mode or plan.loss_head) and is_idle:
        return f"It serves no call: {commonest_cause(counts.whole)}."
    return None


def _lane(rival: Entrant) -> str:
    return repr(rival.plan)
