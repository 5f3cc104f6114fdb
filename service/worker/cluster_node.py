"""The Ray actor that stands for one device. It needs no database and no shared disk: it is sent what a job needs."""

import importlib.metadata
import os
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from kernelloop.capacity import usable_cores
from kernelloop.settings import cache_folder

from ...problems.spec import Problem
from ...sandbox.compile.transfer import export_builds, import_builds
from ...sandbox.isolation.layers import require_confined_files
from ...sandbox.options import Options, Stage
from ...sandbox.verdict import CHECKER_VERSION, ProblemReport, Verdict
from ..records.common import DeviceState
from ..records.placement import Place
from .device_pool import Assignment
from .machine import MachinePool
from .node_benches import NodeBench
from .node_blobs import NodeBlobs


def version() -> str:
    return f"{importlib.metadata.version('kernelloop')} (checker {CHECKER_VERSION})"


class DeviceActor:
    """Like any worker, it runs no submitted code itself."""

    def __init__(self, place: Place, wanted_version: str, cores: int) -> None:
        """`cores` is what the node offers to Ray."""
        if version() != wanted_version:
            raise RuntimeError(f"This node has kernelloop {version()}, and the server has {wanted_version}.")
        if place.lane == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray shows every GPU to an actor that asks for none.
        require_confined_files("a network")
        # Ray gives one thread to an actor that reserves no CPU, and references would run slower than they do locally.
        os.environ["OMP_NUM_THREADS"] = str(min(cores or usable_cores(), usable_cores()))
        self._place = place
        self._blobs = NodeBlobs()
        self._device_pool = MachinePool(warm=True)
        self._device_pool.warm_up()
        self._cancels: dict[str, threading.Event] = {}
        self._benches: dict[str, NodeBench] = {}
        self._builds = threading.Semaphore(max(1, usable_cores() // 2))

    def device(self) -> DeviceState | None:
        """Named as the node names it. To the actor itself, its one GPU is `cuda:0`."""
        found = next(filter(self._place.has, self._device_pool.devices()), None)
        index = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        return found.model_copy(update={"name": f"cuda:{index}"}) if found and index.isdecimal() else found

    def missing_blobs(self, digests: list[str]) -> list[str]:
        return self._blobs.missing(digests)

    def receive_blob(self, transfer: str, piece: bytes, digest: str | None) -> None:
        self._blobs.receive(transfer, piece, digest)

    def prebuild(self, problem: Problem, source: str, options: Options, arch: str) -> tuple[Verdict, bytes]:
        with self._builds:
            verdict = self._device_pool.evaluator().prebuild(self._blobs.with_copies(problem), source, options, arch)
        return verdict, export_builds(cache_folder(), [build.key for build in verdict.builds if build.key])

    def evaluate(
        self, call: str, problem: Problem, source: str, options: Options, builds: bytes | None
    ) -> Iterator[Stage | Verdict]:
        """Each stage as it is reached, and then the verdict."""
        cancel, stages = self._cancels.setdefault(call, threading.Event()), queue.SimpleQueue[Stage | None]()
        try:
            if builds:
                import_builds(cache_folder(), builds)
            with ThreadPoolExecutor(1) as pool:
                job = self._assignment(call, problem, options)
                outcome = pool.submit(self._device_pool.evaluate, job, source, cancel, stages.put)
                outcome.add_done_callback(lambda _: stages.put(None))
                while stage := stages.get():
                    yield stage
            yield outcome.result()
        finally:
            del self._cancels[call]

    def describe(self, problem: Problem, options: Options) -> ProblemReport:
        return self._device_pool.describe(self._assignment("audit", problem, options))

    def open_bench(self, bench_id: str, workload: Problem, options: Options, models: list[str]) -> None:
        assignment = self._assignment(bench_id, workload, options)
        self._benches[bench_id] = NodeBench(partial(self._device_pool.open_bench, assignment, models))

    def ask_bench(self, bench_id: str, name: str, *arguments: Any) -> Any:
        return self._benches[bench_id].ask(name, *arguments)

    def close_bench(self, bench_id: str) -> None:
        self._benches.pop(bench_id).ask("close")

    def cancel(self, call: str) -> None:
        """It may overtake the call that it cancels."""
        self._cancels.setdefault(call, threading.Event()).set()

    def _assignment(self, call: str, problem: Problem, options: Options) -> Assignment:
        device = options.device.partition(":")[0]
        return Assignment(
            call, self._blobs.with_copies(problem), options.model_copy(update={"device": device}), self._place
        )
