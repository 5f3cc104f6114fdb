"""Stand-ins for devices, so that tests of the queue can choose each verdict and its moment."""

from typing import get_args

from kernelloop.agent.ledger import Proposal
from kernelloop.runtime.manifest import Property
from kernelloop.sandbox.options import Options
from kernelloop.sandbox.times import Speedup
from kernelloop.sandbox.verdict import Environment, ProblemReport, Verdict, Verified, VerifiedCall
from kernelloop.service.records.common import DeviceState
from kernelloop.service.records.techniques import find_techniques
from kernelloop.service.store import queue, results, runs

H100, A100 = "NVIDIA H100 80GB", "NVIDIA A100 40GB"
DEVICES = [
    DeviceState(node="a", name="cuda:0", kind="cuda", hardware=H100, arch="9.0"),
    DeviceState(node="a", name="cuda:1", kind="cuda", hardware=A100, arch="8.0"),
    DeviceState(node="a", name="cpu", kind="cpu", hardware="Some CPU"),
]
WRONG = Verdict(status="incorrect", code="mismatch", feedback="Wrong.")


def correct(ratio=2.0, hardware=H100):
    call = VerifiedCall(case="default", init={}, modules=[], form={}, sizes={}, draws=False)
    return Verdict(
        status="correct",
        feedback="Correct.",
        speedup={"eager": Speedup(ratio=ratio, low=ratio * 0.98, high=ratio * 1.02)},
        time_us=10.0,
        seed=1,
        coverage={"default": dict.fromkeys(get_args(Property), "held")},
        verified=Verified(modules=[], calls=[call], stateful=False),
        environment=Environment(device="cuda:0", hardware=hardware),
    )


def claim(gateway, lane="cuda", models=(H100, A100), **more):
    with gateway.service.database.write() as connection:
        return queue.claim(connection, "worker", queue.SHARED_POOL, lane, models, **more)


def finish(gateway, job, verdict):
    """Whether the result was taken."""
    tags = find_techniques(gateway.get(job.id, source=True).source)
    with gateway.service.database.write() as connection:
        if taken := queue.complete(connection, job):
            results.record_verdict(connection, job.id, verdict, tags)
            results.share_verdict(connection, job, verdict, tags)
        return taken


def judged(gateway, verdict, source="pass", options=None, details=None):
    gateway.submit("relu", source, options, details)
    finish(gateway, job := claim(gateway), verdict)
    return job.id


def propose(gateway, run, number, verdict, **fields):
    """A step of a run. With no verdict it stays in the queue."""
    gateway.runs.save(run, Proposal(**{"number": number, "origin": "model", "label": "try", "source": "pass"} | fields))
    attempt = gateway.runs.submit(run, number, Options())
    if verdict:
        finish(gateway, claim(gateway), verdict)
    return attempt


def fall_silent(gateway, run):
    """As if its loop had been killed long ago, which spares a resume its wait."""
    with gateway.service.database.write() as connection:
        runs.hand_over(connection, run)


class IdleWorker:
    pool = queue.SHARED_POOL

    def devices(self):
        return DEVICES

    def wake(self):
        pass


class ScriptedPool:
    """`script(source, cancel)` gives each verdict."""

    shares_fate = True

    def __init__(self, script):
        self.script, self.present, self.audits = script, DEVICES, 0

    def devices(self):
        return self.present

    def slots(self, devices):
        return 2 * len(devices)

    def evaluate(self, assignment, source, cancel, on_stage):
        on_stage("check")
        return self.script(source, cancel)

    def describe(self, assignment):
        self.audits += 1
        return ProblemReport(cases=[assignment.place.hardware])

    def close(self):
        pass
