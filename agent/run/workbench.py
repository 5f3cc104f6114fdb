"""The work that a run has underway: drafts being written and attempts being judged."""

import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any

from ...sandbox.options import Options
from ..history import History, needs_judging, speedup
from ..ledger import Entry, Ledger, Proposal, Reservation
from ..models.base import Tokens
from ..proposers.base import NO_EXTRAS, Draft, Intent
from ..wording import outcome_of
from .observer import Observer

POLL_SECONDS = 0.5
STAGES = {None: "queued", "build": "building", "wait": "waiting for the device", "check": "checking", "time": "timing"}


class Workbench:
    """Tracks the drafts and attempts underway.

    Other threads only write drafts and wait for verdicts: the thread that owns this changes the history.
    """

    def __init__(self, ledger: Ledger, observer: Observer) -> None:
        self.ledger = ledger
        self.history = History([*map(self._as_ranked, ledger.entries())])
        self._observer = observer
        self._started = time.monotonic() - self.history.seconds
        self._pool = ThreadPoolExecutor(thread_name_prefix="loop", max_workers=ledger.settings.parallel)
        self._give_up = threading.Event()
        self._writing: dict[Future[Draft | None], tuple[Intent, str | None]] = {}
        self._judging: set[Future[Entry]] = set()
        for lost in ledger.abandoned():
            self._charge_for(lost)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def writing(self) -> list[Intent]:
        return [plan for plan, _ in self._writing.values()]

    @property
    def load(self) -> int:
        return len(self._writing) + len(self._judging)

    def start(self, plan: Intent) -> None:
        if isinstance(plan.write, Draft):
            self._take(plan, plan.write)
            return
        ticket = secrets.token_hex(8) if any(plan.most_tokens) else None
        if ticket:
            asked, written = plan.most_tokens
            self.ledger.reserve(Reservation(ticket=ticket, label=plan.label, input_tokens=asked, output_tokens=written))
        activity = f"{plan.label}: waiting for the reply" if ticket else plan.label
        self._writing[self._pool.submit(self._write, activity, plan.write)] = (plan, ticket)

    def judge(self, proposal: Proposal) -> None:
        entry = Entry(proposal=proposal, attempt=self.ledger.submit(proposal, self._options(proposal)))
        self.history.put(entry)
        self._judging.add(self._pool.submit(self._await_verdict, entry))

    def collect(self) -> list[Entry]:
        """Wait a moment, move along whatever is ready, and return the entries that got a verdict."""
        futures: list[Future[Any]] = [*self._writing, *self._judging]
        wait(futures, POLL_SECONDS, FIRST_COMPLETED)
        for future in [future for future in self._writing if future.done()]:
            plan, ticket = self._writing.pop(future)
            if draft := future.result():
                self._take(plan, draft, ticket)
        done = {future for future in self._judging if future.done()}
        self._judging -= done
        judged = [self._as_ranked(entry) for future in done if (entry := future.result()).verdict is not None]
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

    def is_accepted_since(self, entry: Entry) -> bool:
        """Whether its verdict has warnings that bar it, all of which the run has accepted since."""
        barring = {risk.code for risk in entry.verdict.risks} if entry.verdict else set()
        return bool(barring) and barring <= {*self.ledger.settings.options.accept_warnings}

    def _as_ranked(self, entry: Entry) -> Entry:
        """With the warnings that the run accepts now. A confirmation keeps its own, since an export goes by those."""
        verdict, options = entry.verdict, self.ledger.settings.options
        if verdict is None or not verdict.risks or entry.proposal.origin == "confirmation":
            return entry
        accepting = (verdict.options or options).model_copy(update={"accept_warnings": options.accept_warnings})
        return entry.model_copy(update={"verdict": verdict.model_copy(update={"options": accepting})})

    def _charge_for(self, lost: Reservation) -> None:
        """Records a request that a killed process left behind.

        It may have been billed, so under a budget it is charged in full.
        """
        settings = self.ledger.settings
        spent = Tokens(lost.input_tokens, lost.output_tokens) if settings.tokens or settings.dollars else Tokens()
        draft = Draft(skipped="The run was killed while this request was underway.", spent=spent)
        self._take(Intent("model", lost.label, draft), draft, lost.ticket)

    def _take(self, plan: Intent, draft: Draft, ticket: str | None = None) -> None:
        is_plain = plan.origin != "confirmation" and draft.extras == NO_EXTRAS
        earlier = self.history.first_with(draft.source) if draft.source and is_plain else None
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
            input_tokens=draft.spent.input,
            output_tokens=draft.spent.output,
            cached_tokens=draft.spent.cache_read,
            cost=self.ledger.settings.cost(*draft.spent),
            ticket=ticket,
            seconds=self.seconds,
            **{name: value for name, value in vars(draft).items() if name != "spent"},
        )
        self.ledger.save(proposal)
        entry = Entry(proposal=proposal)
        self.history.put(entry)
        if not needs_judging(entry):
            self._observer.finished(entry)
        elif not self._give_up.is_set():
            self.judge(proposal)

    def _options(self, proposal: Proposal) -> Options:
        options = self.ledger.settings.options
        if proposal.origin == "confirmation":
            return options.model_copy(update={"build": "stock", "counters": False})
        # Only a model can act on counters.
        is_models, extras = proposal.origin == "model", proposal.extras
        best = max([1.0, *map(speedup, self.history.ranking()[:1])]) if is_models else None
        if is_models and self.ledger.settings.against_compile:
            extras = extras.model_copy(update={"against_compile": True})
        return extras.applied_to(options.model_copy(update={"baselines": ("eager",), "counters_above": best}))

    def _write(self, activity: str, write: Callable[[threading.Event], Draft | None]) -> Draft | None:
        self._observer.working(write, activity)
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
