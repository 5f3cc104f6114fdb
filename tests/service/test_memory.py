"""What is sent to a model's provider holds nothing of another submitter's."""

import json

import pytest
from kernelloop.agent.ledger import Proposal
from kernelloop.agent.settings import RunSettings
from kernelloop.problems.spec import Problem
from kernelloop.sandbox.options import Options
from kernelloop.service.app.direct import DirectGateway
from kernelloop.service.app.memory import recall
from kernelloop.service.mcp.tool_context import GatewayToolContext
from kernelloop.service.records.common import Caller
from kernelloop.service.store import tokens
from service_doubles import WRONG, claim, correct, finish, judged

from kernelloop.errors import NotFound


@pytest.fixture
def ada_and_bob(gateway):
    """Ada has the faster kernel and a failure, which Bob has verified."""
    with gateway.service.database.write() as connection:
        for name in ("ada", "bob"):
            tokens.create(connection, name, "submit")
    ada, bob = (DirectGateway(gateway.service, Caller(name=name, role="submit")) for name in ("ada", "bob"))
    secret = WRONG.model_copy(update={"feedback": "ada's mistake"})
    for verdict, source in ((correct(5), "ada = 1"), (secret, "ada = 2")):
        bob.verify(judged(ada, verdict, source))
        finish(bob, claim(bob), verdict)
    judged(bob, correct(2), "bob = 1")
    return ada, bob


def test_memory_holds_only_the_submitters_own_work(gateway, ada_and_bob):
    with gateway.service.database.read() as connection:
        ada, bob = (recall(connection, gateway.problem_summary("relu"), "cuda", name) for name in ("ada", "bob"))
    assert [winner.source for winner in ada.winners] == ["ada = 1"] and "ada's mistake" in ada.failures[0]
    assert [winner.source for winner in bob.winners] == ["bob = 1"] and not bob.failures
    judged(gateway, correct(9), "owner = 1")
    told = ada_and_bob[1].memory("relu", "cuda").model_dump_json()
    assert "bob = 1" in told and "ada" not in told and "owner" not in told


def test_a_structure_recalls_only_written_kernels_of_the_submitters_own(gateway, ada_and_bob):
    ada, bob = ada_and_bob
    facts = dict.fromkeys(("class", "parameters", "index_names", "configurations", "kinds", "takes_objects"), ())
    recording = json.dumps(facts | {"structures": ["prefill", "step"]}).encode()
    layer = Problem(name="layer", format="captured", files={"problem.py": b"", "recording.json": recording})
    ada.submit(layer, "written = 1")
    finish(ada, claim(ada), correct(2))
    run = ada.runs.create(ada.problem_id(layer), RunSettings()).id
    ada.runs.save(run, Proposal(number=1, origin="starter", label="library", source="generated = 1"))
    ada.runs.submit(run, 1, Options())
    finish(ada, claim(ada), correct(5))
    assert [each.source for each in ada.winners_by_structure(["other", "step"], "cuda")] == ["written = 1"]
    assert not ada.winners_by_structure(["other"], "cuda") and not ada.winners_by_structure(["step"], "cpu")
    assert not bob.winners_by_structure(["step"], "cuda")


def test_an_agents_best_attempt_is_its_own(gateway, ada_and_bob):
    ada, bob, owner = (GatewayToolContext(each, "relu", Options(), 1) for each in (*ada_and_bob, gateway))
    assert [tool_context.attempt(None, None, "best").source for tool_context in (ada, bob)] == ["ada = 1", "bob = 1"]
    with pytest.raises(NotFound, match="of yours"):
        owner.attempt(None, None, "last")
