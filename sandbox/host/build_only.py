"""Compiles for a GPU that will not run the candidate, and reports exactly what was compiled."""

from dataclasses import replace
from importlib import metadata
from pathlib import Path

from ..compile.toolchain.targets import DEFAULT_ARCH
from ..compile.triton_record import TritonRecord, write_target
from ..devices.inventory import Device
from ..devices.targets import TargetGpu, find_target
from ..ipc.messages import Failure
from ..languages import LANGUAGES, may_build
from ..options import Options
from ..verdict import BuildReport, Notice, Verdict


class BuildTarget:
    """Which GPU one attempt is compiled for: its device, or on the CPU the one that its options name."""

    def __init__(self, device: Device, options: Options) -> None:
        self._device, self._stop_after = device, options.stop_after
        self._named = find_target(options.target_gpu) if options.target_gpu else None
        self._absent = self._named if device.kind == "cpu" else None
        self._record: TritonRecord | None = None
        self.arch = self._absent.arch if self._absent else device.arch

    def compiles_triton(self, source: str) -> bool:
        """Whether the first pass compiles the source's Triton kernels. If not, they are only interpreted."""
        return bool(self.arch or self._stop_after == "build") and LANGUAGES["triton"].appears_in(source)

    def ends_with_build(self, source: str) -> bool:
        """Whether the attempt stops after its build.

        The CPU is far too slow for sizes meant for a GPU, so with a target GPU, torch and Triton's interpreter run only
        under `--stop-after check`.
        """
        runs_in_python = self.compiles_triton(source) or not may_build(source)
        is_for_gpu = _compiled_at_launch(source) or (runs_in_python and self._stop_after != "check")
        return self._stop_after == "build" or bool(self._absent and is_for_gpu)

    def prepare(self, source: str, scratch: Path) -> Device:
        """Returns the device as the first pass is to see it."""
        if self._device.kind == "cuda" or not (self._absent or self.compiles_triton(source)):
            return self._device
        write_target(scratch, gpu := self._target)
        return replace(self._device, arch=gpu.arch)

    def collect(self, source: str, scratch: Path) -> None:
        """Reads what Triton compiled. It is skipped where a GPU will run the kernels, since their profile says more."""
        if self.compiles_triton(source) and (self._device.kind == "cpu" or self._stop_after == "build"):
            self._record = TritonRecord.read(scratch)

    @property
    def reports(self) -> list[BuildReport]:
        if not (self._record and self._record.kernels):
            return []
        found = self._record.model_dump(exclude={"is_whole", "failed"})
        return [BuildReport(name="triton", ok=True, cuda=False, path="triton", **found)]

    @property
    def warnings(self) -> list[Notice]:
        if not self._named or self._named.arch == self.arch:
            return []
        message = f"It was built for this {self._device.hardware}. To compile for {self._named.name}, choose the CPU."
        return [Notice(code="other_gpu", message=message)]

    def verdict(self, source: str, extensions: list[BuildReport], failure: Failure | None = None) -> Verdict:
        """For a candidate that met no compiler's error, and is not run. `failure` is what ended its first pass."""
        why = "there is no GPU to run it on, or the CPU was chosen"
        unchecked = f"It has not been checked: {'only a build was asked for' if self._stop_after == 'build' else why}."
        built = [report for report in extensions if report.ok] + self.reports
        if not built:
            feedback = f"Nothing was compiled. {self._why_not(source, failure)}\n{unchecked}"
            has_kernels = any(language.appears_in(source) for language in LANGUAGES.values())
            return Verdict(status="built", code="not_compiled" if has_kernels else None, feedback=feedback)
        where = f" for {self._label}" if self.reports or any(report.cuda for report in built) else ""
        if self._misses_triton(source) or _compiled_at_launch(source):
            names = ", ".join(kernel.name for kernel in self._record.kernels[:8]) if self._record else ""
            done = f"Only a part was compiled{where}: {names or built[0].name}."
            feedback = f"{done} {self._why_not(source, failure)}\n{unchecked}"
            return Verdict(status="built", code="partly_compiled", feedback=feedback)
        which = ", with the Triton kernels that its first case launches" if self.reports else ""
        version = f" Another Triton than this {metadata.version('triton')} may refuse it." if self.reports else ""
        return Verdict(status="built", feedback=f"It compiles{where}{which}.{version} {unchecked}")

    def _misses_triton(self, source: str) -> bool:
        record = self._record or TritonRecord()
        is_compiled = record.kernels and record.is_whole and not record.failed
        return LANGUAGES["triton"].appears_in(source) and not is_compiled

    def _why_not(self, source: str, failure: Failure | None) -> str:
        if language := _compiled_at_launch(source):
            return f"{language} is compiled when it is launched, which needs a GPU."
        if failure and failure.code == "crash":
            return "Its trial call crashed, or ran out of time."
        if failure:
            return (
                f"Its trial call, on tensors that have no data and are on the device `meta`, raised:\n{failure.message}"
            )
        if not LANGUAGES["triton"].appears_in(source):
            return "It asks for no build."
        if self._record is None:
            return "Its Triton kernels are compiled once a target GPU is named."
        if self._record.failed:
            return (
                f"It went on after {', '.join(self._record.failed)[:300]} failed to compile. Do not catch that error."
            )
        if self._record.is_whole:
            return "Its trial call, on tensors that are on the device `meta`, launched no Triton kernel."
        return "Its trial call ended at the extension, which is not loaded, so later Triton kernels were not reached."

    @property
    def _target(self) -> TargetGpu:
        return self._absent or find_target(DEFAULT_ARCH)

    @property
    def _label(self) -> str:
        return f"sm_{(self.arch or '').replace('.', '')}" if self._device.kind == "cuda" else self._target.label


def _compiled_at_launch(source: str) -> str | None:
    """The language of such kernels, if it has any."""
    languages = (each for each in LANGUAGES.values() if not each.built_ahead and each.name != "triton")
    return next((each.prompt_name for each in languages if each.appears_in(source)), None)
