"""A run's record behaves alike in this process and over REST."""

import contextlib

import pytest
from kernelloop.agent.ledger import Outcome, Proposal
from kernelloop.agent.settings import RunSettings
from kernelloop.sandbox.options import Options
from kernelloop.service.client.gateway import Client
from kernelloop.service.store import runs
from service_doubles import claim, correct, finish
from service_harness import TOKEN

from kernelloop.errors import Refused


@pytest.fixture(params=["direct", pytest.param("rest", marks=pytest.mark.slow)])
def entry_point(request, gateway, database_url):
    """Leads to the database of `gateway`, through which the test plays the worker."""
    if request.param == "direct":
        yield gateway
        return
    env = {"KERNELLOOP_DATABASE_URL": database_url, "CUDA_VISIBLE_DEVICES": ""}
    server = request.getfixturevalue("start_server")("--slots", "0", env=env)
    with contextlib.closing(Client(server.url, TOKEN)) as client:
        yield client


def test_a_ledger_saves_once_submits_once_and_resumes(entry_point, gateway, problem):
    options = Options(device="cpu")
    ledger = entry_point.start_run(problem, RunSettings(attempts=3, options=options))
    first = Proposal(number=1, origin="model", label="a", source="pass", prompt="\0", reply="r", input_tokens=5, cost=1)
    ledger.save(first)
    ledger.save(first)
    with pytest.raises(Refused, match="Another loop"):
        ledger.save(first.model_copy(update={"reply": "other"}))
    cancelled = ledger.submit(first, options)
    assert ledger.submit(first, options) == cancelled and ledger.wait(cancelled, 0).verdict is None
    ledger.cancel(cancelled)
    attempt = ledger.submit(first, options)
    finish(gateway, job := claim(gateway, "cpu", [device.hardware for device in entry_point.devices()]), correct())
    assert job.id == attempt != cancelled and job.place.hardware
    assert not ledger.stop_requested() and entry_point.runs.stop(ledger.run_id).state == "stopping"
    assert ledger.stop_requested()
    with pytest.raises(Refused, match="winner"):
        ledger.finish(Outcome(ending="stopped", message="", best=cancelled))
    ledger.finish(Outcome(ending="stopped", message="Stopped.", best=attempt))
    run = entry_point.runs.get(ledger.run_id)
    assert (run.state, run.proposals, run.judged, run.tokens, run.cost, run.best.id) == ("done", 1, 1, 5, 1, attempt)

    resumed = entry_point.resume_run(entry_point.latest_run(problem), RunSettings(attempts=9, options=options))
    assert [(entry.proposal, entry.verdict) for entry in resumed.entries()] == [(first, correct())]
    assert resumed.problem == problem and resumed.settings.attempts == 9 and not resumed.stop_requested()
    with gateway.service.database.read() as connection:
        assert [step.attempt.id for step in runs.steps(connection, run.id)] == [attempt]


def test_half_a_character_in_a_reply_is_stored_as_a_question_mark(entry_point, problem):
    ledger = entry_point.start_run(problem, RunSettings())
    ledger.save(Proposal(number=1, origin="model", label="a", source="pass", reply="half \ud83d"))
    assert [entry.proposal.reply for entry in ledger.entries()] == ["half ?"]
