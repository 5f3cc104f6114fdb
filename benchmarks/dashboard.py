"""How long a run of 5,000 attempts takes to open in Chromium, beside one of 50: `python benchmarks/dashboard.py`.

The attempts are made up, and stored through the same calls as a real run's.
"""

import contextlib
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))

from kernelloop.agent.ledger import Outcome, Proposal
from kernelloop.agent.settings import RunSettings
from kernelloop.sandbox.options import Options
from kernelloop.service.app.changes import Changes
from kernelloop.service.app.core import Service
from kernelloop.service.app.direct import DirectGateway
from kernelloop.service.records.common import OWNER
from kernelloop.service.store.db.database import Database
from service_doubles import WRONG, IdleWorker, claim, correct, finish
from service_harness import TOKEN, Served, candidate

SIZES = (50, 5000)
LOADS = 7
PAINTED = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def store_run(gateway: DirectGateway, size: int) -> str:
    rng, run = random.Random(0), gateway.runs.create("gibbs", RunSettings()).id
    parents: list[str | None] = [None]
    for number in range(1, size + 1):
        texts = {"source": candidate(note=str(number)), "prompt": "word " * 2000, "reply": "word " * 500}
        proposal = Proposal(number=number, origin="model", label="refinement", parent=rng.choice(parents[-5:]), **texts)
        gateway.runs.save(run, proposal)
        parents.append(gateway.runs.submit(run, number, Options()))
        ratio = number**0.3 * rng.uniform(0.3, 1)
        finish(gateway, claim(gateway), WRONG if rng.random() < 0.4 else correct(ratio))
    gateway.runs.finish(run, Outcome(ending="attempts", message="Made up for a benchmark."))
    return run


def seconds_to_open(page: Page, url: str, dots: int) -> float:
    page.goto("about:blank")
    started = time.perf_counter()
    page.goto(url)
    page.evaluate(PAINTED)
    seconds = time.perf_counter() - started
    merged = "".join(path.get_attribute("d") or "" for path in page.locator(".crowd .dots").all())
    assert page.locator(".history circle").count() + merged.count("M") == dots
    return seconds


def main() -> None:
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = f"sqlite:///{home}/runs.db"
        with contextlib.closing(Database(url)) as database:
            gateway = DirectGateway(Service(database, IdleWorker(), Changes()), OWNER)
            runs = {size: store_run(gateway, size) for size in SIZES}
        served = Served(home, "--slots", "0", env={"KERNELLOOP_DATABASE_URL": url})
        server = stack.enter_context(contextlib.closing(served))
        page = (
            stack.enter_context(sync_playwright()).chromium.launch(executable_path=shutil.which("chromium")).new_page()
        )
        page.goto(f"{server.url}/login?token={TOKEN}")
        loads = [[seconds_to_open(page, f"{server.url}/runs/{runs[n]}", n) for n in SIZES] for _ in range(LOADS)]
    medians = []
    for size, times in zip(SIZES, zip(*loads, strict=True), strict=True):
        medians.append(statistics.median(times))
        print(f"{size:5} attempts: median {medians[-1]:.2f} s, slowest {max(times):.2f} s, of {LOADS} loads")
    print(f"{SIZES[1] // SIZES[0]} times the attempts take {medians[1] / medians[0]:.1f} times as long")


if __name__ == "__main__":
    main()
