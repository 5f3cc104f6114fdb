"""Puts attempts with known verdicts through a server, while its processes are killed and its disk is filled.

    python benchmarks/soak.py [--attempts 2000] [--studies 20] [--seed 1]

The server's database, cache and scratch folders are on one small disk of its own. Only what descends from it is killed.
Exits with 1 if an attempt is lost or ends with a wrong verdict. An `infra_error` is no verdict, and is counted apart.
Then `soak_studies.py` does the like for studies.
"""

import argparse
import collections
import contextlib
import random
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))

from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.sandbox.options import Options
from kernelloop.service.client.gateway import Client
from service_harness import PROBLEM, TOKEN, Served, candidate, fill, sandboxed
from simulated_machine import on_machine
from soak_studies import soak_studies

from kernelloop.errors import Unavailable

_BUILDS = """from torch.utils.cpp_extension import load_inline
m = load_inline("m", "torch::Tensor f(torch::Tensor x) {{ return {body} + 0 * {number}; }}", functions=["f"])
"""
_RIGHT = "x.clamp(min=0) + 1"
KINDS = {
    "right": (30, "correct", lambda n: candidate(_RIGHT, n)),
    "writes a file": (8, "correct", lambda n: candidate(f"{_RIGHT} + 0 * open('f', 'wb', 0).write(bytes(9999))", n)),
    "wrong": (25, "incorrect", lambda n: candidate("x + 1", n)),
    "raises": (20, "runtime_error", lambda n: candidate("x.nothing()", n)),
    "kills itself": (
        9,
        "runtime_error",
        lambda n: "import os\n" + candidate(f"os.kill(os.getpid(), {9 + n % 2 * 6})", n),
    ),
    "builds": (5, "correct", lambda n: _BUILDS.format(body="x.relu() + 1", number=n) + candidate("m.f(x)")),
    "has a typo": (3, "compile_error", lambda n: _BUILDS.format(body="y", number=n) + candidate("m.f(x)")),
}
"""Each has its share in a hundred, its verdict, and its source."""


class Saboteur:
    def __init__(self, server, disk, chance):
        self._server, self._disk, self._chance = server, disk, chance
        self.done = collections.Counter()

    def run(self, finished, faults):
        while not finished.wait(self._chance.uniform(2, 12)):
            fault = self._chance.choice(faults)
            with contextlib.suppress(psutil.Error):
                self.done[fault.__name__] += bool(fault())

    def compiler(self):
        return self._strike(lambda: self._named("cc1plus", "c++", "as"))

    def linker(self):
        return self._strike(lambda: self._named("ld", "collect2"))

    def runner(self):
        return self._strike(lambda: sandboxed(self._server.process.pid)[1:])

    def judge(self):
        return self._strike(lambda: sandboxed(self._server.process.pid)[:1])

    def worker(self):
        return self._strike(lambda: [self._server.worker] if self._server.worker else [])

    def full_disk(self):
        ballast = fill(f"/proc/{self._server.process.pid}/root{self._disk}")
        time.sleep(self._chance.uniform(0.2, 3))
        ballast.unlink()
        return True

    def _named(self, *names):
        return [each for each in psutil.Process(self._server.process.pid).children(True) if each.name() in names]

    def _strike(self, find):
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            with contextlib.suppress(psutil.Error):
                if victims := find():
                    self._chance.choice(victims).send_signal(self._chance.choice([signal.SIGKILL, signal.SIGTERM]))
                    return True
            time.sleep(0.03)
        return False


def judge_once_there_is_room(client, source, options):
    """A full disk refuses a submission with an error that the client leaves to its caller."""
    while True:
        try:
            return client.judge("relu", source, options)
        except Unavailable as error:
            if error.code != "disk_full":
                raise
            time.sleep(0.5)


def soak(count, seed, folder):
    chance, disk, options = random.Random(seed), folder / "disk", Options(device="cpu", stop_after="check")
    kinds = chance.choices(list(KINDS), [share for share, _, _ in KINDS.values()], k=count)
    env = {name: f"{disk}/{name}" for name in ("KERNELLOOP_HOME", "KERNELLOOP_CACHE", "KERNELLOOP_LOCKS")}
    server = Served(folder, env=env | {"TMPDIR": str(disk)}, launcher=on_machine(f"small:1500:{disk}"))
    saboteur, finished = Saboteur(server, disk, chance), threading.Event()
    with contextlib.closing(server), Client(server.url, TOKEN, patience=600) as client, ThreadPoolExecutor(6) as pool:
        client.add_problem(problem_from_source("relu", PROBLEM))
        assert client.judge("relu", KINDS["builds"][2](-1), options).status == "correct"
        others = [saboteur.runner, saboteur.judge, saboteur.full_disk] * 4 + [saboteur.worker]
        sabotage = [
            pool.submit(saboteur.run, finished, each) for each in ([saboteur.compiler, saboteur.linker], others)
        ]
        try:
            sources = [KINDS[kind][2](number) for number, kind in enumerate(kinds)]
            judged = list(pool.map(lambda source: judge_once_there_is_room(client, source, options), sources))
        finally:
            finished.set()
        for each in sabotage:
            each.result()
        kept = sum(client.get(each.id).verdict == each.verdict for each in judged)
    print(f"Faults: {dict(saboteur.done)}")
    print(f"Tries that ended in an infra_error: {server.output.count('status=infra_error')}")
    return list(zip(kinds, judged, strict=True)), count - kept


def soak_attempts(count, seed):
    """Prints what happened, and returns whether all was well."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        judged, lost = soak(count, seed, Path(folder))
    unjudged = [attempt.code for _, attempt in judged if attempt.status == "infra_error"]
    wrong = [(kind, attempt) for kind, attempt in judged if attempt.status not in (KINDS[kind][1], "infra_error")]
    for kind, attempt in wrong:
        print(f"{kind}: {attempt.status} ({attempt.code})\n{attempt.verdict.feedback}")
    print(f"{len(judged)} attempts in {time.monotonic() - start:.0f} s: {lost} lost, {len(wrong)} wrong")
    print(f"Without a verdict after every retry: {dict(collections.Counter(unjudged))}")
    return not (lost or wrong)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--attempts", type=int, default=2000)
    parser.add_argument("--studies", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    parts = [(soak_attempts, arguments.attempts), (soak_studies, arguments.studies)]
    passed = [part(count, arguments.seed) for part, count in parts if count]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
