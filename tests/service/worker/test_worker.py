import contextlib
import dataclasses
import threading
import time

import pytest
from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.sandbox.devices import inventory as devices
from kernelloop.sandbox.options import Options
from kernelloop.sandbox.verdict import Environment, Verdict
from kernelloop.service.library.local import LocalGateway
from kernelloop.service.records.attempts import Details
from kernelloop.service.store.db import schema
from kernelloop.service.worker import execution, recovery, worker
from kernelloop.service.worker.machine import MachinePool
from service_doubles import A100, DEVICES, H100, WRONG, ScriptedPool, correct
from service_harness import candidate, eventually
from sqlalchemy import update

from kernelloop.errors import Unavailable

OUR_FAULT = Verdict(status="infra_error", code="internal", feedback="Oops.")
KILLED = Verdict(status="infra_error", code="killed", feedback="Killed.")
CANCELLED = Verdict(status="infra_error", code="cancelled", feedback="Cancelled.")

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@pytest.fixture(autouse=True)
def quick_clock(monkeypatch):
    monkeypatch.setattr(worker, "_TICK_SECONDS", 0.05)
    monkeypatch.setattr(worker, "_SWEEP_SECONDS", 0.05)
    monkeypatch.setattr(execution, "RETRY_DELAYS", (0.0, 0.0, 0.1))


@contextlib.contextmanager
def working(gateway, pool):
    announce = gateway.service.changes.announce
    with contextlib.closing(worker.Worker(gateway.service.database, pool, announce, shared=True)) as running:
        yield running


def until_cancelled(_, cancel):
    cancel.wait()
    return CANCELLED


@pytest.mark.parametrize(
    ("verdicts", "final"),
    [([OUR_FAULT, KILLED, WRONG], WRONG), ([OUR_FAULT] * 4, OUR_FAULT), ([KILLED] * 4, KILLED), ([WRONG], WRONG)],
)
def test_only_what_may_be_our_fault_is_tried_again(gateway, verdicts, final):
    left = list(verdicts)
    with working(gateway, ScriptedPool(lambda *_: left.pop(0))):
        assert gateway.judge("relu", "pass").verdict == final
    assert not left


def test_a_worker_goes_on_with_the_problem_that_it_has_warm(gateway, problem):
    gateway.add_problem(problem_from_source("other", f"{problem.source}\nother = 1"))
    sent = [gateway.submit(name, f"x = {at}") for at, name in enumerate(["relu", "other"] * 2)]
    sources, pool = [], ScriptedPool(lambda source, _: sources.append(source) or WRONG)
    pool.slots = lambda _: 1
    with working(gateway, pool):
        eventually(lambda: all(gateway.summary(each.id).status for each in sent))
    assert sources == ["x = 0", "x = 2", "x = 1", "x = 3"]


def test_a_bug_in_the_worker_is_an_infra_error(gateway):
    with working(gateway, ScriptedPool(lambda *_: 1 / 0)):
        verdict = gateway.judge("relu", "pass").verdict
    assert (verdict.status, verdict.code) == ("infra_error", "worker_error")


def test_cancelling_stops_a_running_attempt(gateway):
    with working(gateway, ScriptedPool(until_cancelled)) as running:
        attempt = gateway.submit("relu", "pass")
        eventually(lambda: gateway.summary(attempt.id).stage == "check")
        assert gateway.cancel(attempt.id).code == "cancelled"
        eventually(lambda: running.is_idle)


def test_a_worker_that_stops_puts_its_jobs_back(gateway):
    attempt = gateway.submit("relu", "pass")
    with working(gateway, ScriptedPool(until_cancelled)):
        eventually(lambda: gateway.summary(attempt.id).state == "running")
    assert gateway.summary(attempt.id).state == "queued"


def test_a_job_that_saw_workers_die_runs_alone(gateway, database):
    active, company = set(), {}

    def script(source, _):
        active.add(source)
        time.sleep(0.2)
        company[source] = active - {source}
        active.remove(source)
        return WRONG

    sent = [gateway.submit("relu", name) for name in ("before", "suspect", "after", "last")]
    with database.write() as connection:
        connection.execute(update(schema.jobs).filter_by(id=sent[1].id).values(losses=2))
    with working(gateway, ScriptedPool(script)):
        assert all(gateway.wait(each.id).status == "incorrect" for each in sent)
    assert not company["suspect"] and not company["before"] and (company["after"] or company["last"])


def test_a_job_whose_device_has_gone_does_not_wait_for_ever(gateway, monkeypatch):
    monkeypatch.setattr(recovery, "STRANDED_SECONDS", 0.2)
    pool = ScriptedPool(lambda *_: correct())
    pool.present = [device for device in DEVICES if device.hardware != A100]
    with working(gateway, pool):
        assert gateway.judge("relu", "pass", details=Details(hardware=A100)).code == "no_device"
        assert gateway.judge("relu", "pass", details=Details(hardware=H100)).status == "correct"


def test_a_problem_is_audited_once_for_each_setting_and_hardware(gateway):
    with working(gateway, pool := ScriptedPool(None)):
        assert gateway.describe("relu").cases == gateway.describe("relu", Options(timeout=5)).cases == [H100]
        assert gateway.describe("relu", hardware="A100").cases == [A100]
        gateway.describe("relu", Options(precision="fp16"))
    assert pool.audits == 3


def test_a_sick_gpu_is_taken_out_of_service_and_its_attempt_runs_elsewhere(database_url, problem, monkeypatch):
    gpus = [devices.Device(f"cuda:{index}", "cuda", H100, "9.0", uuid=f"GPU-{index}") for index in range(2)]
    sick, asked = set(), []

    class Evaluator:
        def evaluate(self, _problem, source, options, **_):
            asked.append(options.device)
            name = "cuda:0" if options.device == "auto" else options.device
            if name == "cuda:1" and source != "breaks":
                return correct()
            sick.add(name)
            where = Environment(device=name, hardware=H100)
            return Verdict(status="runtime_error", feedback="Launch failure.", environment=where)

    monkeypatch.setattr(devices, "list_devices", lambda: [*gpus, dataclasses.replace(gpus[0], name="cpu", kind="cpu")])
    monkeypatch.setattr(devices, "device_fault", lambda device: "it fell off the bus" if device.name in sick else None)
    monkeypatch.setattr(MachinePool, "evaluator", lambda *_: Evaluator())
    monkeypatch.setattr(recovery, "STRANDED_SECONDS", 0.2)
    with LocalGateway(database_url=database_url) as local:
        assert local.judge(problem, "pass").status == "correct"
        assert asked == ["auto", "cuda:1"]
        assert [device.fault for device in local.devices()] == ["it fell off the bus", None, None]
        assert local.judge(problem, "breaks").code == "no_device"
        with pytest.raises(Unavailable, match="fell off the bus"):
            local.submit(problem, "pass")


def test_a_command_judges_only_its_own_attempts_and_cancels_them_on_exit(gateway, database_url):
    others, started = gateway.submit("relu", "pass"), threading.Event()
    pool = ScriptedPool(lambda source, cancel: started.set() or until_cancelled(source, cancel))
    with LocalGateway(database_url=database_url, device_pool=pool) as local:
        own = local.submit("relu", "pass")
        assert started.wait(30)
    assert (gateway.summary(others.id).state, gateway.summary(own.id).code) == ("queued", "cancelled")
    with LocalGateway(database_url=database_url, device_pool=ScriptedPool(lambda *_: WRONG)) as local:
        assert local.wait(others.id).status == "incorrect"


@pytest.mark.slow
def test_a_priority_attempt_does_not_wait_behind_hanging_ones(database_url, problem):
    with LocalGateway(database_url=database_url) as gateway:
        options = Options(device="cpu", timeout=600, stop_after="check")
        hanging = [gateway.submit(problem, candidate("time.sleep(999)", note), options).id for note in "abc"]
        eventually(lambda: any(gateway.get(each).stage == "check" for each in hanging))
        urgent = gateway.submit(problem, candidate(), options, Details(priority=10)).id
        assert gateway.wait(urgent, 300).status == "correct"
        assert [gateway.get(each).status for each in hanging] == [None] * 3
