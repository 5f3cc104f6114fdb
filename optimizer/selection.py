"""Keeps a kernel only if the whole workload gets faster with it, and still gives the same outputs."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kernelloop.folders import write_folder

from ..agent.wording import ratio_text
from ..sandbox.times import Speedup
from .bench.bench import EAGER, OURS, Race, WorkloadBench
from .bench.process import WorkloadFailed, WorkloadProcess, closed_on_failure
from .journal import StudyJournal
from .packaging.kernel_export import KernelExport
from .packaging.package import package_files
from .records import Decision, EndToEnd
from .workload.messages import CallCounts, Served

_BEFORE = "before"
_COMPILE_MODES = {"cpu": ("default",), "cuda": ("reduce-overhead", "default")}


class _Tried(NamedTuple):
    process: WorkloadProcess
    race: Race
    gain: Speedup | None
    """Over what has been kept. None if its outputs are wrong."""
    counts: CallCounts


class Selection:
    def __init__(self, bench: WorkloadBench, journal: StudyJournal) -> None:
        self._bench, self._journal, self._settings = bench, journal, journal.study.settings
        self._exports: list[KernelExport] = []
        self._best: WorkloadProcess | None = None
        """The model with all that has been kept."""
        self._numbers = itertools.count()

    def consider(self, decision: Decision, export: KernelExport) -> Decision:
        exports = [*self._exports, export]
        try:
            process, race, gain, counts = self._try(exports, cuda_graphs=False)
        except WorkloadFailed as failure:
            return decision.model_copy(update={"reason": f"The model fails with it. {failure}"})
        usage = counts.targets.get(decision.target, Served(kernel_calls=0, reference_calls={}))
        served = usage.kernel_calls / max(usage.kernel_calls + sum(usage.reference_calls.values()), 1)
        causes = Counter(usage.reference_calls).most_common(1) or [("none reaches it", 0)]
        is_kept = bool(gain and gain.is_gain and served)
        if gain is None:
            reason = f"It changes the model's outputs: {race.agreement.fault}."
        elif not served:
            reason = f"It serves no call in the model: {causes[0][0]}."
        else:
            reason = f"The whole run is {'' if is_kept else 'not clearly '}faster with it: {ratio_text(gain)}."
        if is_kept:
            self._exports, self._best, process = exports, process, self._best
        if process:
            process.close()
        return decision.model_copy(update={"kept": is_kept, "reason": reason, "gain": gain, "served": served})

    def conclude(self) -> str:
        """The best of many measurements is too good, so all that was kept is measured again, in a new process."""
        journal, graphs = self._journal, self._gain_of_graphs()
        if not (self._exports or graphs):
            return "No gain found: no kernel made the whole workload faster."
        compiled = self._compiled_baselines()
        journal.step("measuring the exported package")
        self._note_shares()
        try:
            with self._start(self._exports, cuda_graphs=graphs is not None) as process:
                race = self._bench.race(process, compiled)
        except WorkloadFailed as failure:
            return self._withdraw(f"When it was measured again, the model failed. {failure}")
        if race.agreement.fault:
            return self._withdraw(f"When it was checked again, {race.agreement.fault}.")
        if not (eager := race.speedup(OURS, EAGER)).is_gain:
            return self._withdraw(f"Measured again, the whole workload is {ratio_text(eager)} against eager.")
        mode = min(compiled, key=race.seconds, default=None)
        journal.update(
            end_to_end=EndToEnd(eager=eager, compile=race.speedup(OURS, mode) if mode else None),
            compile_mode=mode,
            cuda_graphs=graphs,
            seconds_before=race.seconds(EAGER),
            seconds_after=race.seconds(OURS),
            error=race.agreement.error,
            error_bound=race.agreement.bound,
        )
        over_compile = f", and {ratio_text(race.speedup(OURS, mode))} against torch.compile ({mode})" if mode else ""
        apart = (
            f" Of that, CUDA graphs give {graphs.ratio:.2f}x and kernels {eager.ratio / graphs.ratio:.2f}x."
            if graphs
            else ""
        )
        return f"The whole workload is {ratio_text(eager)} as fast as eager{over_compile}.{apart}"

    def _try(self, exports: Sequence[KernelExport], *, cuda_graphs: bool) -> _Tried:
        """The caller closes its process."""
        process = self._start(exports, cuda_graphs=cuda_graphs)
        with closed_on_failure(process):
            race = self._bench.race(process, {_BEFORE: self._best} if self._best else {})
            gain = None if race.agreement.fault else race.speedup(OURS, _BEFORE if self._best else EAGER)
            return _Tried(process, race, gain, self._bench.counts(process))

    def _start(self, exports: Sequence[KernelExport], *, cuda_graphs: bool) -> WorkloadProcess:
        folder = self._bench.folder / f"package{next(self._numbers)}" / "accelerated"
        write_folder(package_files(exports, whole_model=True, cuda_graphs=cuda_graphs), folder)
        return self._bench.accelerated(folder, frozen_weights=self._settings.frozen_weights, cuda_graphs=cuda_graphs)

    def _gain_of_graphs(self) -> Speedup | None:
        if self._bench.device.kind != "cuda":
            return None
        self._journal.step("trying CUDA graphs")
        try:
            process, race, gain, counts = self._try(self._exports, cuda_graphs=True)
            process.close()
        except WorkloadFailed as failure:
            self._journal.note(f"The model fails with CUDA graphs. {failure}")
            return None
        if gain and gain.is_gain and counts.graph_replays:
            return gain
        cause = (
            "they bring no gain" if counts.graph_replays else "no call leaves the model and its arguments as they were"
        )
        self._journal.note(f"CUDA graphs are not used: {race.agreement.fault or cause}.")
        return None

    def _compiled_baselines(self) -> dict[str, WorkloadProcess]:
        if "compile" not in self._settings.search.options.baselines:
            return {}
        self._journal.step("compiling the model with torch.compile, to compare with")
        found = {}
        for mode, process in self._bench.compiled(_COMPILE_MODES[self._bench.device.kind]).items():
            if isinstance(process, WorkloadFailed):
                self._journal.note(f"torch.compile ({mode}) was not timed. {str(process)[-500:]}")
            else:
                found[mode] = process
        return found

    def _note_shares(self) -> None:
        if self._best and (profile := self._journal.progress.profile):
            kept = {export.manifest["name"] for export in self._exports}
            names = [target.name for target in profile.targets if kept.isdisjoint(target.inside)]
            self._journal.update(shares_after=self._bench.shares(self._best, names))
            self._best.close()

    def _withdraw(self, reason: str) -> str:
        changes = {"kept": False, "reason": reason}
        self._journal.update(
            decisions=[x.model_copy(update=changes) if x.kept else x for x in self._journal.progress.decisions]
        )
        return f"No gain found. {reason}"
