"""A workload's process: it does what the host asks, and sends back plain JSON."""

import functools
import importlib
import os
import sys
import time
import warnings
from contextlib import nullcontext, suppress
from functools import singledispatchmethod
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ...runtime.compile_cache import saved_compile_cache
from ...sandbox.compile import intercept
from ...sandbox.compile.request import BuildReply, BuildRequest
from ...sandbox.ipc.channel import Channel, ChannelClosed
from ...sandbox.isolation import libc
from ...sandbox.runner.compilers import allow_autotuning
from ...sandbox.runtime.heap import LargeBlocks
from ...sandbox.runtime.torch_setup import open_device, synchronize
from . import messages
from .covering import SEED
from .entries import installed, taps_for
from .failures import failure_text
from .loaded import LoadedWorkload
from .profiling import Exercises, profile_model, time_model
from .shares import count_work, measure_shares, seconds_of
from .state import SavedState
from .survey import take_survey
from .targets import groups_of
from .training import peak_bytes, profile_training
from .transcript import transcript_of
from .transcript_file import read_transcript, write_transcript


class WorkloadRunner:
    """`handle` has one method for each kind of request."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.folder = self._scratch = Path.cwd()
        self._large_blocks = LargeBlocks()
        self._opened: set[str] = set()
        self.descriptors: list[int] = []
        """To go with the next reply."""

    @singledispatchmethod
    def handle(self, request: messages.ToWorkload) -> Any:
        raise NotImplementedError(request)

    @handle.register
    def _open(self, request: messages.OpenWorkload) -> float:
        self._device, self.folder = open_device(request.device), request.file.parent
        sys.path[:0], sys.argv[:] = [str(self.folder), str(request.copy_folder)], [str(request.file)]
        with suppress(OSError):
            os.chdir(self.folder)
        if request.survey is None:
            sys.addaudithook(self._note_opened)
        intercept.install(self._ask_for_build, load=True)
        self._workload = workload = LoadedWorkload(
            request.file, request.copy_folder, self._device, self._show_life, backward=request.backward
        )
        self._groups, self._check, start = groups_of(workload.model), workload.new_check(), time.perf_counter()
        if request.package:
            self._accelerate(request.package, request.frozen_weights)
        seconds = time.perf_counter() - start
        if survey := request.survey:
            self._survey = survey
            workload.listen_at([entry.path for entry in survey.entries])
            workload.state = SavedState(workload.holders(), values=True) if survey.restores_state else None
        return seconds

    @handle.register
    def _take_survey(self, _: messages.SurveyWorkload) -> dict[str, Any]:
        self._survey = take_survey(self._workload)
        files = {getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()]}
        opened = sorted(x for x in self._opened | files if isinstance(x, str) and x.startswith(f"{self.folder}/"))
        return self._survey.model_dump() | {"opened": opened}

    @handle.register
    def _count_work(self, _: messages.CountWork) -> None:
        self._work = count_work(self._groups, self._plain_run)

    @handle.register
    def _time(self, _: messages.TimeWorkload) -> None:
        model, training = self._workload.model, None
        if self._survey.trains:
            peak = self.handle(messages.MeasureMemory())
            training = profile_training(model, self._groups, self._plain_run, self._device, peak)
        self._timings = time_model(model, self._plain_run, self._device, self._work, training)

    @handle.register
    def _profile(self, request: messages.ProfileWorkload) -> dict[str, Any]:
        workload, survey = self._workload, self._survey
        run, cover = (functools.partial(workload.run_with, SEED, each) for each in (None, survey.cover))
        exercises = Exercises(run, timed=run, untimed=[cover])
        is_planned = request.as_on_a_gpu and not (survey.trains or request.is_outline)
        if is_planned and (taps := taps_for(workload.model, survey)):
            planned_run, planned_cover = (installed(taps)(each) for each in (run, cover))
            with suppress(Exception):  # Then no plan has those settings either.
                planned_run(), planned_cover()  # pyright: ignore[reportUnusedExpression]
                # A call is made in the plain way too: before a fixed cache has agreed, or where no graph serves it.
                plain = [run, cover] * (survey.has_steps or not survey.has_images)
                exercises = Exercises(run, timed=planned_run, untimed=[planned_cover, *plain])
        with torch.set_grad_enabled(survey.trains):
            found, self._recordings = profile_model(
                workload.model, exercises, self._device, request.only, self._timings, is_outline=request.is_outline
            )
        torch.cuda.empty_cache()
        return found.model_dump()

    @handle.register
    def _record(self, request: messages.RecordTarget) -> str | None:
        with torch.no_grad():
            failure = self._recordings.write(request.name, self._scratch / "targets" / request.name)
        torch.cuda.empty_cache()  # The widest sizes took much, which the judge now needs.
        return failure

    @handle.register
    def _prepare_run(self, request: messages.PrepareRun) -> None:
        self._prepared, self._last = request, None
        self._workload.prepare(request.seed)

    @handle.register
    def _run_once(self, _: messages.RunWorkload) -> None:
        kept = self._large_blocks.kept() if self._device.type == "cpu" else nullcontext()
        # To copy each gradient would cost a training step much of its time. It is checked in runs of its own.
        is_recorded = self._prepared.cover or not self._survey.trains
        with kept, self._workload.transcriber.recording() if is_recorded else nullcontext([]) as calls:
            self._last = calls, self._workload.run(self._prepared.cover)
        synchronize(self._device)

    @handle.register
    def _send_transcript(self, _: messages.SendTranscript) -> None:
        assert self._last
        with self._attachment() as file:
            write_transcript(transcript_of(*self._last), file)

    @handle.register
    def _send_compile_cache(self, _: messages.SendCompileCache) -> None:
        with self._attachment() as file:
            file.write(saved_compile_cache())

    @handle.register
    def _check_transcript(self, request: messages.CheckTranscript) -> dict[str, Any]:
        assert self._last
        with os.fdopen(self._channel.take_descriptors()[0], "rb") as file:
            file.seek(0)
            try:
                got = read_transcript(file, self._device)
            except torch.OutOfMemoryError:
                return messages.Agreement(fault="its outputs do not fit on the device").model_dump()
            except Exception:
                return messages.Agreement(fault="its outputs cannot be read").model_dump()
        check = self._workload.new_check(cover) if (cover := self._prepared.cover) else self._check
        own = transcript_of(*self._last)
        found = check.compare(got, own, self._prepared.seed, thorough=request.thorough)
        del got, own
        self._free_cached_memory()
        return found.model_dump()

    @handle.register
    def _count(self, _: messages.CountCalls) -> dict[str, Any]:
        package, model = self._package, self._workload.model
        usage = {name: each._asdict() for name, each in package.usage_by_target(model).items()}
        return {
            "targets": usage,
            "whole": package.usage(model)._asdict(),
            "graph_replays": package.graph_replays(model),
        }

    @handle.register
    def _peak_bytes(self, _: messages.MeasureMemory) -> int:
        workload, self._last = self._workload, None
        workload.prepare(SEED)
        return peak_bytes(
            workload.model, workload.run, self._device, workload.state.byte_count if workload.state else 0
        )

    @handle.register
    def _time_targets(self, request: messages.TimeTargets) -> dict[str, float]:
        groups = [group for group in self._groups if group.name in request.names]
        run = functools.partial(self._workload.run_with, SEED)
        return measure_shares(groups, run, self._device, seconds_of(run, self._device)).of

    def _free_cached_memory(self) -> None:
        """The truth takes several times a run's memory, which others need. No timed run pays to get its own back."""
        if self._device.type == "cuda" and torch.cuda.memory_reserved() > 1.25 * self._survey.memory_bytes + 2**31:
            self._last = None
            torch.cuda.empty_cache()
            self._workload.run_with(SEED)

    def _plain_run(self) -> Any:
        return (self._workload.run_on if self._survey.trains else self._workload.run_with)(SEED)

    def _accelerate(self, package: Path, frozen_weights: bool) -> None:
        if self._device.type == "cpu":
            allow_autotuning()
        warnings.filterwarnings("ignore", "Using the reference")  # They are counted.
        sys.path.append(str(package.parent))
        self._package = importlib.import_module(package.name)
        self._package.build()
        self._package.accelerate(self._workload.model, frozen_weights=frozen_weights)

    def _attachment(self) -> BinaryIO:
        """What is written to it goes with the next reply."""
        self.descriptors = [libc.memory_file("reply")]
        return os.fdopen(self.descriptors[0], "wb", closefd=False)

    def _note_opened(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | os.PathLike):
            self._opened.add(os.path.abspath(arguments[0]))  # noqa: PTH100

    def _show_life(self) -> None:
        """The time limit is for one run, and a request may need many."""
        self._channel.send({"alive": True})

    def _ask_for_build(self, request: BuildRequest) -> BuildReply:
        self._channel.send({"build": request.model_dump_json()})
        return BuildReply.model_validate_json(self._channel.receive()["reply"])


def serve(channel: Channel) -> None:
    runner = WorkloadRunner(channel)
    with suppress(ChannelClosed):
        while True:
            request = channel.receive()
            try:
                reply = {"done": runner.handle(messages.ToWorkload.from_wire(request))}
            except BaseException as error:
                reply = {"failure": failure_text(error, runner.folder)}
            channel.send(reply, runner.descriptors)
            while runner.descriptors:
                os.close(runner.descriptors.pop())
