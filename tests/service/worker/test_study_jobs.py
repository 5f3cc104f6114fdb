"""A hosted study as a job in the queue. A test plays the part of whatever carries it out."""

import contextlib
import threading
import time

import pytest
from kernelloop.agent.ledger import Outcome
from kernelloop.agent.settings import RunSettings
from kernelloop.optimizer.budget import StudyBudget
from kernelloop.optimizer.plans import Plan
from kernelloop.optimizer.records import Decision, PlanTrial, StudyProgress, StudySettings, TargetSearch
from kernelloop.optimizer.workload.report import WorkloadTarget
from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.service.app.direct import DirectGateway
from kernelloop.service.records.common import Caller
from kernelloop.service.store import queue
from kernelloop.service.store.db.schema import plan_trials
from kernelloop.service.worker.recovery import MAX_LOSSES, count_loss
from kernelloop.service.worker.worker import Worker
from service_doubles import H100, WRONG, ScriptedPool, claim
from service_harness import eventually
from tiny_studies import workload_source

from kernelloop.errors import Refused

SETTINGS = StudySettings(optimize=True, only=["First"], search=RunSettings(model="openai/any", attempts=6))
FINISHED = StudyProgress(outcome=Outcome(ending="exhausted", message="No gain found."))


@pytest.fixture
def studies(gateway, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    gateway.add_problem(problem_from_source("tiny", workload_source()))
    return gateway.studies


def lease(database):
    with database.write() as connection:
        return queue.claim(connection, "worker", queue.STUDY_POOL, "cuda", [H100])


def lose(database, times):
    for _ in range(times):
        job = lease(database)
        with database.write() as connection:
            count_loss(connection, job, "its worker died")


def working(database, run_study):
    pool = ScriptedPool(lambda *_: WRONG)
    return contextlib.closing(Worker(database, pool, lambda _: None, shared=True, slots=1, run_study=run_study))


def test_a_queued_study_says_what_it_waits_for_and_can_be_stopped_and_resumed(studies, gateway, database):
    first, second = (studies.create("tiny", SETTINGS, hosted=True).id for _ in range(2))
    assert claim(gateway) is None and lease(database).id == first and studies.get(first).result == "running"
    waiting = studies.get(second)
    assert waiting.result == "queued" and f"a GPU ({H100}). Other studies: 1 running" in waiting.waits_for
    for act in (lambda: gateway.delete_study(second), lambda: studies.save(second, FINISHED)):
        with pytest.raises(Refused, match=r"going on|by the server"):
            act()
    assert (studies.stop(second).result, studies.stop(first).result, lease(database)) == ("stopped", "stopping", None)
    assert studies.resume(second).settings == SETTINGS and studies.resume(second).result == "queued"
    assert (lease(database).id, lease(database)) == (second, None)


def test_a_study_that_keeps_losing_its_worker_fails_and_stops_its_run(studies, gateway, database):
    study = studies.create("tiny", SETTINGS).id
    run = gateway.runs.create("relu", RunSettings()).id
    studies.save(
        study, StudyProgress(run=run).ended(Outcome(ending="stopped", message="")).model_copy(update={"run": run})
    )
    assert studies.resume(study).hosted and gateway.runs.get(run).state == "running"
    lose(database, 1)
    assert "its last one was lost" in studies.get(study).waits_for
    lose(database, MAX_LOSSES - 1)
    failed = studies.get(study)
    assert (failed.result, failed.can_resume) == (
        "failed",
        True,
    ) and "never finished" in failed.progress.outcome.message
    assert (gateway.runs.get(run).study, gateway.runs.get(run).state) == (study, "stopping")


@pytest.mark.slow
def test_a_study_takes_no_slot_from_attempts_and_is_tried_again_after_a_fault(studies, gateway, database):
    study, tries = studies.create("tiny", SETTINGS, hosted=True).id, []
    lose(database, 2)

    def run_study(job, cancel):
        tries.append(gateway.judge("relu", f"pass # {len(tries)}").status)
        return FINISHED if tries[1:] else StudyProgress(outcome=Outcome(ending="error", message="Killed."))

    with working(database, run_study):
        eventually(lambda: studies.get(study).state == "done")
    assert (studies.get(study).result, tries) == ("no gain", ["incorrect"] * 2)


def test_a_draining_worker_puts_its_study_back_with_no_outcome(studies, database):
    study, started = studies.create("tiny", SETTINGS, hosted=True).id, threading.Event()

    def run_study(job, cancel):
        started.set()
        cancel.wait()
        return StudyProgress(outcome=Outcome(ending="stopped", message=""))

    with working(database, run_study) as worker:
        assert started.wait(30)
        worker.drain()
        eventually(lambda: worker.is_idle)
    assert studies.get(study).result == "queued" and lease(database).losses == 0


def test_to_resume_is_to_go_on_with_the_same_study_and_its_settings(studies, gateway, monkeypatch):
    again = StudySettings(optimize=True, resume=True)
    with pytest.raises(Refused, match="no study of tiny to resume"):
        studies.create("tiny", again)
    ends = {"First": "attempts", "Second": "refused"}
    searches = {x: TargetSearch(run=x, outcome=Outcome(ending=ending, message="")) for x, ending in ends.items()}
    decisions = [Decision(target=name, class_name=name, reason="", run=name) for name in ends]
    study = studies.create("tiny", SETTINGS).id
    studies.save(study, StudyProgress(chosen=[*ends], searches=searches, decisions=decisions, seconds_used=9))
    with pytest.raises(Refused, match="still going on"):
        studies.create("tiny", again)
    monkeypatch.setattr("kernelloop.service.store.runs.SILENT_SECONDS", 0)
    time.sleep(0.01)
    same = studies.create("tiny", again)
    assert (same.id, same.settings, same.progress.decisions) == (study, SETTINGS, decisions[:1])
    assert (same.progress.searches, same.progress.seconds_used) == (searches, 9)
    more = studies.create("tiny", again.model_copy(update={"search": RunSettings(attempts=9)}))
    assert (more.id, more.settings.search.model, more.settings.search.attempts) == (study, "openai/any", 9)
    assert (more.settings.only, more.progress.searches, more.progress.decisions) == (["First"], searches, [])


def test_a_studys_trials_are_rows_that_go_with_it(studies, gateway, database):
    def rows():
        with database.read() as connection:
            return len(connection.execute(plan_trials.select()).all())

    study, other = (studies.create("tiny", SETTINGS).id for _ in range(2))
    first, second = (PlanTrial(plan=Plan(compile_mode=mode), is_out=False) for mode in ("default", "max-autotune"))
    for trials in ([first], [first, second], [second, first.model_copy(update={"is_out": True})]):
        studies.save(study, StudyProgress(trials=trials))
        assert (studies.get(study).progress.trials, rows()) == (trials, len(trials))
    assert studies.get(other).progress.trials == []
    studies.save(other, FINISHED)
    studies.save(study, FINISHED.model_copy(update={"trials": trials}))
    gateway.delete_study(study)
    assert rows() == 0


def test_only_an_admin_resumes_a_study_on_the_servers_key(studies, gateway):
    own = DirectGateway(gateway.service, Caller(name="ann", role="submit")).studies
    study = own.create("tiny", SETTINGS).id
    own.save(study, StudyProgress(outcome=Outcome(ending="stopped", message="")))
    for act in (lambda: own.resume(study), lambda: own.create("tiny", StudySettings(resume=True), hosted=True)):
        with pytest.raises(Refused, match="spend the server's model key"):
            act()
    assert own.get(study).result == "stopped"


def test_what_was_spent_before_an_interruption_still_counts():
    done, halfway = TargetSearch(run="a", attempts=6, tokens=700), TargetSearch(run="b", attempts=1, tokens=100)
    budget = StudyBudget.of(RunSettings(attempts=10, tokens=1000), None, [done, halfway], asks_model=True)
    budget.refund(halfway)
    last = WorkloadTarget(name="B", class_name="B", instances=1, calls=1, share=0.3, most_gain=2)
    assert (budget.portion([last]).attempts, budget.portion([last]).tokens) == (4, 300)
