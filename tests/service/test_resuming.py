"""Runs that are taken up again, or repeat earlier work. Every verdict is scripted, and so is every endpoint."""

import contextlib
import json

import pytest
from kernelloop.agent.ledger import Outcome, Proposal
from kernelloop.agent.run.loop import run_loop
from kernelloop.agent.settings import HostSettings, RunSettings
from kernelloop.cli.actions.optimize import search
from kernelloop.cli.actions.workloads import WorkloadFlags
from kernelloop.sandbox.verdict import Notice, ProblemReport
from kernelloop.service.app.direct import DirectGateway
from kernelloop.service.app.hosting import RunHost
from kernelloop.service.ledger import RunLedger
from kernelloop.service.records.common import Caller
from kernelloop.service.store import runs
from service_doubles import WRONG, claim, correct, finish, judged
from service_harness import eventually

import kernelloop
from kernelloop.errors import ProblemError, Refused

STOPPED = Outcome(ending="stopped", message="")


@pytest.fixture
def database_url(tmp_path):
    return f"sqlite:///{tmp_path}/test.db"


@pytest.fixture(autouse=True)
def provider(serve_api, monkeypatch):
    """The endpoint that is asked unless a base URL is given."""
    endpoint = serve_api("openai")
    endpoint.script = ["No code."]
    monkeypatch.setenv("OPENAI_BASE_URL", endpoint.url)
    return endpoint


@pytest.fixture(autouse=True)
def verdicts(gateway, monkeypatch):
    """Those of the next attempts of runs, in turn."""
    waiting, submit = [], RunLedger.submit

    def judge(ledger, proposal, options):
        attempt = submit(ledger, proposal, options)
        finish(gateway, claim(gateway), waiting.pop(0).model_copy(update={"options": options}))
        return attempt

    monkeypatch.setattr(RunLedger, "submit", judge)
    monkeypatch.setattr(RunLedger, "describe", lambda *_, **__: ProblemReport(cases=["default"]))
    return waiting


@pytest.fixture
def optimize(gateway, monkeypatch, tmp_path, capsys):
    """`kernelloop optimize relu --json`, in this process."""
    monkeypatch.setattr(
        "kernelloop.cli.actions.optimize.open_gateway", lambda *_, **__: contextlib.nullcontext(gateway)
    )

    def optimize(*, resume=False, base_url=None, accept=(), **given):
        judging, how = {"accept_warnings": accept}, {"out": tmp_path, "run": None, "server": None, "as_json": True}
        search("relu", given, judging, HostSettings(base_url), WorkloadFlags(), resume=resume, **how)
        return gateway.runs.get(json.loads(capsys.readouterr().out.splitlines()[-1])["run"])

    return optimize


@pytest.fixture
def host(gateway):
    with contextlib.closing(RunHost(gateway.service)) as host:
        yield host


def warned(*codes):
    return correct().model_copy(update={"warnings": [Notice(code=code, message="") for code in codes]})


def test_a_run_with_a_base_url_is_never_resumed_at_another_endpoint(optimize, gateway, host, serve_api, provider):
    local = serve_api("openai")
    local.script = ["No code."]
    run = optimize(model=local.model, base_url=local.url, tools=False, attempts=1)
    with pytest.raises(ProblemError, match="--base-url"):
        optimize(resume=True, model=local.model, attempts=2)
    gateway.resume_run(run.id).finish(STOPPED)
    with pytest.raises(Refused, match="base URL"):
        host.resume(gateway.caller, run.id)
    assert local.url not in optimize(resume=True, base_url=local.url, attempts=2).model_dump_json()
    assert (len(local.requests), provider.requests) == (2, [])


def test_nor_is_a_study(gateway, write, tmp_path, serve_api, monkeypatch):
    def stopped(backend, study, *_):
        return backend.save(study.id, study.progress.ended(STOPPED))

    calling, local = "kernelloop.service.workloads.calling", serve_api("openai")
    monkeypatch.setattr(f"{calling}.open_gateway", lambda *_, **__: contextlib.nullcontext(gateway))
    monkeypatch.setattr(f"{calling}.carry_out", stopped)
    path, out = write("work.py", "def get_model(): ...\ndef run(model): ..."), tmp_path / "fast"
    study = kernelloop.optimize(path, out, model=local.model, base_url=local.url)
    with pytest.raises(ProblemError, match="--base-url"):
        kernelloop.optimize(path, out, resume=True)
    assert kernelloop.optimize(path, out, resume=True, base_url=local.url).id == study.id


@pytest.mark.parametrize("moment", ["_admit", "_drive"])
def test_a_model_that_is_slipped_into_a_run_as_it_resumes_is_not_asked(gateway, host, provider, monkeypatch, moment):
    ann, step = DirectGateway(gateway.service, Caller(name="ann", role="submit")), getattr(host, moment)
    monkeypatch.setattr("kernelloop.service.store.tokens.named", lambda *_: ann.caller)
    monkeypatch.setattr("kernelloop.agent.run.loop.run_loop", lambda x: models.append(x.settings.model) or STOPPED)
    ann.runs.finish(run := ann.runs.create("relu", RunSettings()).id, STOPPED)
    models = []

    def slip_in(*arguments):
        ann.runs.finish(run, STOPPED)
        ann.runs.reopen(run, RunSettings(model=provider.model))
        step(*arguments)

    monkeypatch.setattr(host, moment, slip_in)
    host.resume(ann.caller, run)
    eventually(lambda: not host._live)
    stored = gateway.runs.get(run)
    assert not any(models) and not (stored.hosted and stored.settings.model)


@pytest.mark.parametrize("first", [[warned("folds_weights")], [correct(), warned("folds_weights")]])
def test_accepting_a_warning_on_resuming_lets_the_barred_kernel_win(optimize, verdicts, write, gateway, first):
    verdicts += [*first, warned("folds_weights")]
    assert optimize(start_from=write("mine.py", "x = 1"), attempts=1).result == "no gain"
    assert optimize(resume=True).result == "no gain"
    run = optimize(resume=True, accept=["folds_weights"])
    assert run.result == "winner" and not gateway.get(run.best.id).verdict.risks and not verdicts


def test_warnings_that_are_accepted_one_by_one_add_up(optimize, verdicts, write):
    verdicts += [warned("folds_weights", "narrow_domain")] * 2
    assert "--accept folds_weights" in optimize(start_from=write("mine.py", "x = 1"), attempts=1).outcome.message
    assert "--accept narrow_domain" in optimize(resume=True, accept=["folds_weights"]).outcome.message
    assert optimize(resume=True, accept=["narrow_domain"]).result == "winner"


def test_a_kernel_that_was_wrong_in_a_verification_wins_no_later_run(optimize, verdicts, write, gateway):
    gateway.verify(judged(gateway, correct(), "x = 1"))
    finish(gateway, claim(gateway), WRONG)
    verdicts += [correct()] * 2
    run = optimize(start_from=write("mine.py", "x = 1"), attempts=1)
    assert run.result == "no gain" and "failed in a verification" in run.outcome.message


def test_a_run_is_resumed_only_once_its_loop_is_silent(optimize, gateway, problem, verdicts, monkeypatch):
    monkeypatch.setattr(runs, "SILENT_SECONDS", 0.5)
    gateway.start_run(problem, RunSettings(start_from="x = 1", attempts=1))
    verdicts.append(WRONG)
    with monkeypatch.context() as patch, pytest.raises(ProblemError, match="still going"):
        patch.setattr(runs, "is_silent", lambda _: False)
        optimize(resume=True)
    assert optimize(resume=True).result == "no gain"


def test_of_two_loops_on_one_run_the_later_ends_and_leaves_the_run_to_the_other(gateway, problem, verdicts):
    first = gateway.start_run(problem, RunSettings(start_from="x = 1", attempts=1))
    second = gateway.resume_run(first.run_id)
    second.entries = list
    first.save(Proposal(number=1, origin="model", label="other", source="x = 2"))
    verdicts += [correct()] * 2
    outcome = run_loop(second)
    assert outcome.result == "failed" and "Another loop" in outcome.message
    assert gateway.runs.get(first.run_id).state == "running" and not gateway.attempts().items
