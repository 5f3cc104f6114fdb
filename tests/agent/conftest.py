import pytest
from kernelloop.agent.ledger import Entry, Proposal
from kernelloop.agent.run.loop import run_loop
from kernelloop.agent.settings import HostSettings, RunSettings
from kernelloop.sandbox.options import Options
from kernelloop.sandbox.times import Speedup
from kernelloop.sandbox.verdict import Verdict
from scripted_endpoint import KEY


@pytest.fixture(params=["openai", "responses", "anthropic"])
def endpoint(request, serve_api):
    return serve_api(request.param)


@pytest.fixture
def key():
    return KEY


@pytest.fixture
def run(gateway, wasteful):
    """Runs the loop on the CPU, and returns its outcome and entries."""

    def run(endpoint=None, problem=wasteful, host=None, **settings):
        defaults = {"options": Options(device="cpu"), "memory": False, **(endpoint.settings if endpoint else {})}
        ledger = gateway.start_run(problem, RunSettings(**defaults | settings))
        outcome = run_loop(ledger, host=host or HostSettings(endpoint and endpoint.url))
        return outcome, ledger.entries()

    return run


@pytest.fixture
def entry():
    """An entry of a history. With no `ratio` it is a failure."""

    def entry(number, ratio=None, *, parent=None, origin="model", source=None):
        source = source or f"x = {number}"
        parent = parent and f"attempt{parent}"
        proposal = Proposal(number=number, origin=origin, label="", parent=parent, source=source, reply=source)
        verdict = Verdict(status="incorrect", feedback=f"fault {number}")
        if ratio:
            speedup = Speedup(ratio=ratio, low=ratio * 0.98, high=ratio * 1.02)
            verdict = Verdict(status="correct", feedback="", speedup={"eager": speedup})
        return Entry(proposal=proposal, attempt=f"attempt{number}", verdict=verdict)

    return entry
