"""The work that a run has underway: drafts being written and attempts being judged."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import asdict, replace
from typing import Any

from ...sandbox.options import Options
from ..history import History, needs_judging
from ..ledger import Entry, Ledger, Proposal
from ..proposers.base import Draft, Plan
from ..wording import outcome_of
from .observer import Observer

POLL_SECONDS = 0.5
STAGES = {None: "queued", "build": "building", "wait": "waiting for the device", "check": "checking", "time": "timing"}


class Workbench:
    """Other threads only write drafts and wait for verdicts. The thread that owns this changes the history."""

    def __init__(self, ledger: Ledger, observer: Observer) -> None:
        self.ledger = ledger
        self.history = History(ledger.entries())
        self._observer = observer
        self._started = time.monotonic() - self.history.seconds
        self._pool = ThreadPoolExecutor(thread_name_prefix="loop", max_workers=ledger.settings.parallel)
        self._give_up = threading.Event()
        self._writing: dict[Future[Draft], Plan] = {}
        self._judging: set[Future[Entry]] = set()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def writing(self) -> list[Plan]:
        return list(self._writing.values())

    @property
    def load(self) -> int:
        return len(self._writing) + len(self._judging)

    def start(self, plan: Plan) -> None:
        if isinstance(plan.write, Draft):
            self._take(plan, plan.write)
        else:
            self._writing[self._pool.submit(self._write, plan.label, plan.write)] = plan

    def judge(self, proposal: Proposal) -> None:
        entry = Entry(proposal=proposal, attempt=self.ledger.submit(proposal, self._options(proposal)))
        self.history.put(entry)
        self._judging.add(self._pool.submit(self._await_verdict, entry))

    def collect(self) -> list[Entry]:
        """Wait a moment, move along whatever is ready, and return the entries that got a verdict."""
        futures: list[Future[Any]] = [*self._writing, *self._judging]
        wait(futures, POLL_SECONDS, FIRST_COMPLETED)
        for future in [future for future in self._writing if future.done()]:
            self._take(self._writing.pop(future), future.result())
        done = {future for future in self._judging if future.done()}
        self._judging -= done
        judged = [entry for future in done if (entry := future.result()).verdict is not None]
        for entry in judged:
            self.history.put(entry)
            self._observer.finished(entry)
        return judged

    def give_up(self) -> None:
        """End what is underway. Replies that have arrived are still saved, for a resumed run to judge."""
        self._give_up.set()
        while self.load:
            self.collect()
        self._give_up.clear()

    def close(self) -> None:
        self._give_up.set()
        self._pool.shutdown()

    def _take(self, plan: Plan, draft: Draft) -> None:
        earlier = self.history.first_with(draft.source) if draft.source and plan.origin != "confirmation" else None
        if earlier is not None:
            repeat = (
                f"It repeats attempt {earlier.proposal.number} ({outcome_of(earlier)}), so it was not judged again."
            )
            draft = replace(draft, skipped=repeat)
        proposal = Proposal(
            number=self.history.next_number,
            origin=plan.origin,
            label=plan.label,
            parent=plan.parent,
            cost=self.ledger.settings.cost(draft.input_tokens, draft.output_tokens),
            seconds=self.seconds,
            **asdict(draft),
        )
        self.ledger.save(proposal)
        entry = Entry(proposal=proposal)
        self.history.put(entry)
        if not needs_judging(entry):
            self._observer.finished(entry)
        elif not self._give_up.is_set():
            self.judge(proposal)

    def _options(self, proposal: Proposal) -> Options:
        confirming = proposal.origin == "confirmation"
        change = {"build": "stock", "counters": False} if confirming else {"baselines": ("eager",)}
        return self.ledger.settings.options.model_copy(update=change)

    def _write(self, label: str, write: Callable[[threading.Event], Draft]) -> Draft:
        self._observer.working(write, f"{label}: waiting for the reply")
        try:
            return write(self._give_up)
        finally:
            self._observer.working(write, None)

    def _await_verdict(self, entry: Entry) -> Entry:
        assert entry.attempt is not None
        try:
            while (progress := self.ledger.wait(entry.attempt, POLL_SECONDS)).verdict is None:
                if self._give_up.is_set():
                    self.ledger.cancel(entry.attempt)
                    break
                self._observer.working(entry.attempt, f"{entry.proposal.label}: {STAGES[progress.stage]}")
            return entry.model_copy(update={"verdict": progress.verdict})
        finally:
            self._observer.working(entry.attempt, None)
