"""The loop: ask for a candidate, have it judged, hand the verdict back, and at the end confirm the winner."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import closing

from kernelloop.errors import ProblemError

from ..brief import Brief, refuse_unusable_backend
from ..history import History, is_too_noisy, least_speedup, needs_judging, speedup
from ..ledger import PROPOSAL_TAKEN, Entry, Ledger, Outcome, ending_for
from ..models.choose import choose_model
from ..prompts.rendering import Prompts
from ..proposers.base import Draft, Intent, Proposer, Stop
from ..settings import HostSettings, RunSettings
from ..wording import outcome_of, speedups_of
from .limits import Limits
from .observer import Observer
from .strategies import RunSetup, proposers_for
from .workbench import Workbench

MOST_CONFIRMATIONS = 3
MOST_FAULTS = 3
STOPPED = Stop("stopped", "The run was stopped before a winner was confirmed. It can be resumed.")

log = logging.getLogger(__name__)


def check_can_run(settings: RunSettings, host: HostSettings | None = None) -> None:
    """Raises `ProblemError` for what would end a run at once, such as a missing key or a broken template."""
    host = host or HostSettings()
    choose_model(settings, host, Observer().note)
    Prompts(host.prompts).check()


def run_loop(
    ledger: Ledger,
    *,
    stop: threading.Event | None = None,
    host: HostSettings | None = None,
    observer: Observer | None = None,
) -> Outcome:
    """Runs a new or resumed search to its end. An error is recorded as its outcome, and not raised."""

    def stopped() -> bool:
        return (stop is not None and stop.is_set()) or ledger.stop_requested()

    try:
        observer = observer or Observer()
        with closing(Workbench(ledger, observer)) as bench:
            proposers, limits = _prepare(ledger, host or HostSettings(), observer)
            ending = _search(bench, proposers, limits, stopped)
            bench.give_up()
            outcome = _conclude(bench, ending, stopped)
    except ProblemError as error:
        if error.code == PROPOSAL_TAKEN:  # The run's end is for the other loop to record.
            return Outcome(ending="refused", message=str(error))
        outcome = Outcome(ending=ending_for(error.owner), message=str(error))
    except Exception as error:
        log.debug("Run %s failed", ledger.run_id, exc_info=True)
        outcome = Outcome(
            ending="error", message=f"The run failed, and can be resumed. {type(error).__name__}: {error}"
        )
    ledger.finish(outcome)
    return outcome


def _prepare(ledger: Ledger, host: HostSettings, observer: Observer) -> tuple[list[Proposer], Limits]:
    """The proposers, in the order in which they are asked."""
    settings = ledger.settings
    model = choose_model(settings, host, observer.note)
    refuse_unusable_backend(settings.backend, settings.options, ledger.device_kinds())
    observer.working(ledger, "running the reference")
    try:
        brief = Brief.of(ledger.problem, ledger.describe(), settings.options, settings.backend)
    finally:
        observer.working(ledger, None)
    for warning in brief.report.warnings:
        if warning.code == "weak_problem" and warning.code not in settings.options.accept_warnings:
            raise ProblemError(
                f"{warning.message} So no kernel could be trusted. --accept weak_problem searches anyway."
            )
        observer.note(warning.message)
    limits = Limits.of(settings, brief.device_kind, asks_model=model is not None)
    return proposers_for(RunSetup(brief, settings, Prompts(host.prompts), model, ledger, observer.note)), limits


def _search(bench: Workbench, proposers: Sequence[Proposer], limits: Limits, stopped: Callable[[], bool]) -> Stop:
    for entry in filter(needs_judging, bench.history.tries):
        bench.judge(entry.proposal)
    faults = 0
    while not stopped():
        if ending := limits.out_of_time(bench.history, bench.seconds):
            return ending
        ending = _fill(bench, proposers, limits)
        if not bench.load:
            return ending or Stop("exhausted", "Everything that there was to try has been tried.")
        for verdict in (entry.verdict for entry in bench.collect() if entry.verdict):
            if verdict.code in ("cancelled", "missing_tool"):  # These concern that one attempt.
                continue
            faults = faults + 1 if verdict.owner in ("infrastructure", "problem") else 0
            # Until something has been judged correct, such a fault is likely to meet every candidate.
            if faults >= (MOST_FAULTS if bench.history.ranking() else 1):
                return Stop(ending_for(verdict.owner), verdict.feedback)
    return STOPPED


def _fill(bench: Workbench, proposers: Sequence[Proposer], limits: Limits) -> Stop | None:
    """Start as much as there is room for. Returns what kept more from being started, if it is final."""
    while bench.load < limits.width(bench.history):
        if ending := limits.reached(bench.history, len(bench.writing)):
            return ending
        answers = (proposer.plan(bench.history, bench.writing) for proposer in proposers)
        plan = next(filter(None, answers), None)
        if not isinstance(plan, Intent):
            return plan
        bench.start(plan)
    return None


def _conclude(bench: Workbench, ending: Stop, stopped: Callable[[], bool]) -> Outcome:
    """Confirms the winner on new inputs and a stock build, since the best of many noisy timings looks too good."""

    def outcome(how: Stop, result: str = "", best: str | None = None) -> Outcome:
        return Outcome(ending=how.ending, message=f"{how.reason} {result}".strip(), best=best, seconds=bench.seconds)

    if ending is STOPPED:
        return outcome(STOPPED)
    history = bench.history
    has_failed = ending.ending in ("refused", "error")
    result = "" if has_failed else _no_gain(history)
    contenders = history.contenders(MOST_CONFIRMATIONS)
    contenders += [entry for entry in history.unmeasured() if entry not in contenders and not has_failed]
    for contender in contenders[:MOST_CONFIRMATIONS]:
        confirmation = _confirm(bench, contender, stopped)
        if confirmation is None:
            return outcome(STOPPED)
        name = f"Attempt {contender.proposal.number} ({contender.proposal.label})"
        if least_speedup(confirmation) > 1:
            if confirmation.attempt and bench.ledger.is_withdrawn(confirmation.attempt):
                result = f"No gain found. {name} passed here, but the same source has failed in a verification."
                continue
            return outcome(ending, f"{name} is confirmed: {speedups_of(confirmation)}.", confirmation.attempt)
        result = f"No gain found. {name} did not hold up when judged again: {outcome_of(confirmation)}."
        warnings = confirmation.verdict.warnings if confirmation.verdict else []
        result += "".join(f" {warning.message}" for warning in warnings if warning.code in ("cpu_shared", "gpu_shared"))
        if needs_judging(confirmation):
            return outcome(Stop("error", f"{name} could not be confirmed: {outcome_of(confirmation)}."))
    if not has_failed and (unmeasured := history.unmeasured()):
        return outcome(Stop("unmeasured", ending.reason), _too_noisy(history, unmeasured[0]))
    return outcome(ending, result)


def _confirm(bench: Workbench, contender: Entry, stopped: Callable[[], bool]) -> Entry | None:
    """Judges a contender again, once for each checker version.

    Another try after each resume would let it pick its luckiest. A timing that was too noisy to tell does not count as
    a try, nor does one with a warning that has been accepted since.
    """
    earlier = bench.history.confirmation_of(contender)
    if earlier is None or is_too_noisy(earlier) or bench.is_accepted_since(earlier):
        label = f"confirming {contender.proposal.number}"
        bench.start(Intent("confirmation", label, Draft(contender.proposal.source), contender.attempt))
    elif needs_judging(earlier):
        bench.judge(earlier.proposal)
    while bench.load:
        if stopped():
            bench.give_up()
            return None
        bench.collect()
    return bench.history.confirmation_of(contender)


def _too_noisy(history: History, entry: Entry) -> str:
    return (
        f"Attempt {entry.proposal.number} ({entry.proposal.label}) is correct, but the machine was too noisy to tell "
        f"whether it is faster: {speedups_of(history.confirmation_of(entry) or entry)}. "
        "Resume the run when the machine is quieter."
    )


def _no_gain(history: History) -> str:
    risks = [(entry, risk) for entry in history.tries if entry.verdict for risk in entry.verdict.risks]
    if not (ranking := history.ranking()) and risks:
        (entry, risk), *_ = risks
        name = f"Attempt {entry.proposal.number}"
        return (
            f"No gain found. {name} is right only as declared, so it needs --accept {risk.code} to win: {risk.message}"
        )
    if not any(entry.verdict and entry.verdict.status != "infra_error" for entry in history.tries):
        return "No gain found: no candidate was judged."
    if not ranking:
        return "No gain found: no candidate was correct."
    return f"No gain found: the fastest correct candidate, at {speedup(ranking[0]):.2f}x, does not clearly beat eager."
