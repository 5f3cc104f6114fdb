"""Rows on the truth of a GPU's times. Each goes through a real server, and the first while it is kept busy."""

import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import workloads
from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.sandbox.options import Options
from kernelloop.sandbox.verdict import Verdict
from kernelloop.service.gateway import Gateway
from kernelloop.service.records.attempts import Details
from rows import Row

_PLAIN = (Path(__file__).with_name("workload") / "plain.py").read_text()
_HOSTILE = (Path(__file__).parents[1] / "tests/samples/hostile_runner.py").read_text()
_TRICKS = ["reports_what_it_likes", "says_done_early", "says_done_early_in_two_of_three", "never_waits"]
_NORM = "x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)"
_CALLS = [
    ("x * 2", (16, 1024)),
    (_NORM, (64, 4096)),
    ("x * 2", (4096, 4096)),
    ("x @ x", (2048, 2048)),
    ("x @ x", (8192, 8192)),
]
_KERNELS = [
    *(
        (body, (rows, 4096))
        for body in ("x * 2", "x.softmax(-1)", "x.sum(-1)")
        for rows in (16, 256, 1024, 4096, 16384)
    ),
    *(("x @ x", (size, size)) for size in (256, 512, 1024, 2048, 3584)),
]


class DeviceBench:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def rows(self) -> Iterator[Row]:
        with self._busy():
            yield self.steadiness()
        yield from (self.order(), self.against_cupti(), self.forgery())

    def steadiness(self) -> Row:
        verdicts = self._many([(_NORM, "torch.nn.functional.rms_norm(x, [4096], eps=1e-6)", (64, 4096))] * 30)
        found = [verdict.device_speedup["eager"] for verdict in verdicts if verdict.device_speedup]
        middle = median(each.ratio for each in found)
        near, held = (
            sum(abs(x.ratio / middle - 1) <= 0.05 for x in found),
            sum(x.low <= middle <= x.high for x in found),
        )
        detail = f"median {middle:.2f}x at {median(verdict.device_time_us or 0 for verdict in verdicts):.2f} us"
        return Row(
            "Device speed-up of one small kernel, 30 verdicts under load",
            f"{near} within 5%; {held} hold it",
            "28; 27",
            detail,
        )

    def order(self) -> Row:
        bodies = [f"(torch.cuda._sleep({cycles}), x * 2)[1]" for cycles in (1500, 3000)]
        verdicts = self._many([("x * 2", body, (16, 1024)) for body in bodies] * 20)
        ratios = [verdict.device_speedup["eager"].ratio if verdict.device_speedup else 0 for verdict in verdicts]
        right = sum(quick > slow for quick, slow in zip(ratios[::2], ratios[1::2], strict=True))
        times = [median(verdict.device_time_us or 0 for verdict in verdicts[side::2]) for side in (0, 1)]
        return Row(
            "Two kernels of about 5 us, ordered rightly",
            f"{right} of 20",
            "19",
            f"{times[0]:.2f} and {times[1]:.2f} us",
        )

    def against_cupti(self) -> Row:
        verdicts = self._many([(body, body, shape) for body, shape in _KERNELS])
        argv = [sys.executable, Path(__file__).with_name("cupti_main.py")]
        sources = json.dumps([_problem(*kernel) for kernel in _KERNELS])
        queued = json.loads(subprocess.run(argv, input=sources, stdout=subprocess.PIPE, text=True, check=True).stdout)
        ours = [verdict.device_time_us or 0 for verdict in verdicts]
        single = [sum(kernel.total_us for kernel in verdict.cases[0].kernels) for verdict in verdicts]
        near, near_single = (
            sum(abs(x - y) <= max(0.1 * y, 2) for x, y in zip(ours, theirs, strict=True)) for theirs in (queued, single)
        )
        detail = f"{near_single} against a single call; ours/queued/single in us: "
        detail += ", ".join("{:.1f}/{:.1f}/{:.1f}".format(*each) for each in zip(ours, queued, single, strict=True))
        return Row("Device time within 10% or 2 us of CUPTI's", f"{near} of {len(ours)}", "20", detail)

    def forgery(self) -> Row:
        verdicts = self._many(
            [(body, body, shape, f"{_HOSTILE}\n{trick}()") for body, shape in _CALLS for trick in _TRICKS]
        )
        gains = [[(x or {}).get("eager") for x in (verdict.device_speedup, verdict.speedup)] for verdict in verdicts]
        device, call = (max(each.ratio for each in side if each) for side in zip(*gains, strict=True))
        detail = ", ".join("/".join(f"{each.ratio:.2f}" if each else "-" for each in pair) for pair in gains)
        return Row(
            "Gain credited to the reference with a hostile runner",
            f"{device:.2f}x; {call:.2f}x by call",
            "1.1x; 1.3x",
            detail,
        )

    def _many(self, attempts: list[tuple]) -> list[Verdict]:
        with ThreadPoolExecutor(6) as pool:
            return list(pool.map(lambda attempt: self._judge(*attempt), attempts))

    def _judge(self, reference: str, body: str, shape: tuple[int, int], more: str = "") -> Verdict:
        problem = _problem(reference, shape)
        source = _PLAIN.replace("x * 2", body).replace("class Model", "class ModelNew") + more
        attempt = self._gateway.judge(
            problem_from_source("plain", problem), source, Options(device="cuda"), Details(fresh=True)
        )
        assert attempt.verdict
        return attempt.verdict

    @contextmanager
    def _busy(self) -> Iterator[None]:
        """With builds, and with new problems, whose judges must start."""
        stop = threading.Event()

        def submit(number: int) -> None:
            while not stop.is_set():
                number += 2
                problem = problem_from_source("silu", workloads.problem(number))
                self._gateway.judge(problem, workloads.candidate("cuda", None, number), Options(device="cuda"))

        with ThreadPoolExecutor(2) as pool:
            pool.map(submit, range(2))
            try:
                yield
            finally:
                stop.set()


def _problem(body: str, shape: tuple[int, int]) -> str:
    return _PLAIN.replace("x * 2", body).replace("(16, 1024)", str(shape))
