"""Rows that go through a real server: time to a verdict, verdicts an hour, and memory."""

import itertools
import os
import random
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import psutil
import workloads
from command import KERNELLOOP
from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.sandbox.compile.toolchain.compilers import find_toolchain
from kernelloop.sandbox.options import Options
from kernelloop.sandbox.verdict import Verdict
from kernelloop.service.gateway import Gateway
from kernelloop.service.library.connect import open_gateway
from rows import Row, ratio_row
from workloads import EXPECTED, Fault, Kind

_MIX_PROBLEMS = 50
_MIX_TIMEOUT = 10
_NIGHT_HOURS = 10
_LEAD_IN_SECONDS = 20


@dataclass(frozen=True)
class Order:
    kind: Kind
    fault: Fault | None = None
    problem: int = 0


class VerdictBench:
    def __init__(self, gateway: Gateway, server: psutil.Process, device: str, cores: int) -> None:
        self.gateway, self._server, self._device, self._cores = gateway, server, device, cores
        self._native: Kind = "cuda" if device == "cuda" else "cpp"

    def latencies(self, repeats: int) -> Iterator[Row]:
        native, where = self._native, f"on {self._device}"
        orders = {
            f"Submit to verdict, warm, small problem, {where}": (Order(native), 35),
            "Submit to compile_error, typo in a kernel": (Order(native, "kernel typo"), 10),
            "Submit to compile_error, typo in host code": (Order(native, "host typo"), 10),
            f"Submit to verdict with nothing to build, {where}": (Order("torch"), 3),
        }
        self._judge_as_expected(Order(native))
        # A stock build keeps two cores busy.
        with ThreadPoolExecutor(max(1, self._cores // 4)) as pool:
            baselines = list(pool.map(self._baseline, [order for order, _ in orders.values()]))
        for (measure, (order, target)), baseline in zip(orders.items(), baselines, strict=True):
            runs = [self._judge_as_expected(order) for _ in range(repeats)]
            stages = _by_stage([verdict for _, verdict in runs], median)
            yield ratio_row(measure, median(t for t, _ in runs), baseline, target, f"median of {repeats}; {stages}")

    def throughput(self, seconds: float) -> Row:
        self._judge_as_expected(Order(self._native))
        rate, detail = self._saturate(lambda: Order(self._native), seconds, self._device)
        return Row(f"Verdicts an hour, distinct small {self._native} kernels", f"{rate:,.0f}", "7,000", detail)

    def training_mix(self, seconds: float) -> Row:
        self._judge_as_expected(Order(self._native))
        rng = random.Random(0)

        def order() -> Order:
            kind = rng.choice([self._native, "triton" if self._device == "cuda" else "torch"])
            failures: list[Fault] = ["wrong", "kernel typo" if kind == self._native else "raises"]
            (fault,) = rng.choices([None, "hangs", *failures], [40, 2, 29, 29])
            return Order(kind, fault, rng.randrange(_MIX_PROBLEMS))

        rate, detail = self._saturate(order, seconds, self._device)
        needed = f"50,000 in {_NIGHT_HOURS} hours needs {50_000 / _NIGHT_HOURS / max(rate, 1):.1f} such machines"
        return Row("Verdicts an hour, training mix", f"{rate:,.0f}", "6,000", f"{detail}; {needed}")

    def memory(self, attempts: int) -> Row:
        """Each ten attempts hold one C++ build, and four failures."""
        faults: list[Fault | None] = [None] * 5 + ["wrong", "raises"] * 2
        orders = itertools.cycle([Order("cpp"), *(Order("torch", fault) for fault in faults)])
        first, sizes = attempts // 10, []
        for count in (first, attempts - first):
            with ThreadPoolExecutor(2) as pool:
                list(pool.map(lambda order: self._judge(order, "cpu"), itertools.islice(orders, count)))
            time.sleep(2)
            processes = [self._server, *self._server.children(recursive=True)]
            sizes.append(sum(process.memory_full_info().pss for process in processes) / 2**20)
        detail = f"{sizes[0]:.0f} MiB after {first}, {sizes[1]:.0f} MiB after {attempts} (PSS of every process)"
        return Row("Memory of server and warm workers", f"{100 * (sizes[1] / sizes[0] - 1):+.1f}%", "10%", detail)

    def _saturate(self, next_order: Callable[[], Order], seconds: float, device: str) -> tuple[float, str]:
        """Counts verdicts with the status that is deserved, from when the judges have started until submitting ends."""
        started = time.monotonic()
        results: list[tuple[Order, Verdict, float]] = []

        def client(_: int) -> None:
            while time.monotonic() < started + seconds:
                order = next_order()
                results.append((order, self._judge(order, device)[1], time.monotonic() - started))

        with ThreadPoolExecutor(self._cores + 2) as pool:
            list(pool.map(client, range(self._cores + 2)))
        elapsed, lead_in = time.monotonic() - started, min(_LEAD_IN_SECONDS, seconds / 3)
        verdicts = [verdict for _, verdict, _ in results]
        ends = [end for order, verdict, end in results if verdict.status == EXPECTED[order.fault]]
        odd = Counter(f"{v.status} for {o.fault}" for o, v, _ in results if v.status != EXPECTED[o.fault])
        detail = f"from a cold start to an empty queue, {len(ends) * 3600 / elapsed:,.0f}: "
        detail += f"{dict(Counter(x.status for x in verdicts))} in {elapsed:.0f} s; means {_by_stage(verdicts, fmean)}"
        detail += f"; device held alone {fmean(verdict.seconds_alone or 0 for verdict in verdicts):.2f} s"
        detail += f"; unexpected: {dict(odd)}" if odd else ""
        return sum(lead_in < end <= seconds for end in ends) * 3600 / (seconds - lead_in), detail

    def _judge(self, order: Order, device: str) -> tuple[float, Verdict]:
        problem = problem_from_source(f"silu{order.problem}", workloads.problem(order.problem))
        source = workloads.candidate(order.kind, order.fault, order.problem)
        options = Options(device=device, timeout=_MIX_TIMEOUT if order.fault == "hangs" else 180)
        started = time.monotonic()
        verdict = self.gateway.judge(problem, source, options).verdict
        assert verdict
        return time.monotonic() - started, verdict

    def _judge_as_expected(self, order: Order) -> tuple[float, Verdict]:
        seconds, verdict = self._judge(order, self._device)
        if verdict.status != EXPECTED[order.fault]:
            raise SystemExit(f"{order} got {verdict.status}: {verdict.feedback}")
        return seconds, verdict

    def _baseline(self, order: Order) -> float:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "problem.py").write_text(workloads.problem())
            Path(folder, "candidate.py").write_text(workloads.candidate(order.kind, order.fault))
            path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
            env = os.environ | find_toolchain().env | {"TORCH_EXTENSIONS_DIR": folder, "PATH": path}
            script = Path(__file__).resolve().with_name("baseline_main.py")
            argv = [sys.executable, script, "problem.py", "candidate.py", self._device]
            started = time.monotonic()
            finished = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True, check=False)
        if finished.stdout.split()[-1:] != [EXPECTED[order.fault]]:
            raise SystemExit(f"The baseline failed on {order}:\n{finished.stdout}{finished.stderr[-2000:]}")
        return time.monotonic() - started


def _by_stage(verdicts: list[Verdict], typical: Callable[[list[float]], float]) -> dict[str, float]:
    stages = dict.fromkeys(stage for verdict in verdicts for stage in verdict.seconds)
    return {stage: round(typical([verdict.seconds.get(stage, 0) for verdict in verdicts]), 2) for stage in stages}


@contextmanager
def serving(folder: Path, device: str, cores: int) -> Iterator[VerdictBench]:
    """A server with a database of its own, and the cache under `folder`."""
    os.environ["KERNELLOOP_TOKEN"] = secrets.token_urlsafe(24)
    env = os.environ | {"KERNELLOOP_HOME": str(folder / "home"), "KERNELLOOP_CACHE": str(folder / "cache")}
    env.pop("KERNELLOOP_DATABASE_URL", None)
    argv = [*KERNELLOOP, "serve", "--port", "0"]
    with (
        (folder / "server.log").open("w") as log,
        subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            assert server.stdout
            url = re.search(r"http://[^/]+", server.stdout.readline())
            if not url:
                raise SystemExit(f"The server did not start:\n{(folder / 'server.log').read_text()}")
            with open_gateway(url[0]) as gateway:
                yield VerdictBench(gateway, psutil.Process(server.pid), device, cores)
        finally:
            server.terminate()
