import pytest
from fastapi.testclient import TestClient
from kernelloop.sandbox.verdict import Verdict
from kernelloop.service.api.context import Server
from kernelloop.service.app.access import Access
from kernelloop.service.server.app import create_app
from service_doubles import WRONG, claim, correct, finish
from service_harness import PROBLEM, TOKEN, candidate

BASE = f"/kernelgym/{TOKEN}"
OUR_FAULT = Verdict(status="infra_error", code="internal", feedback="Oops.")


def task(task_id, kernel, **fields):
    """As KernelGYM's trainer sends it."""
    sent = {"task_id": task_id, "reference_code": PROBLEM, "kernel_code": kernel, "backend": "triton", "timeout": 300}
    return sent | {"num_correct_trials": 5, "is_valid": None, "detect_decoy_kernel": False} | fields


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (task("right", candidate()), {"status": "completed", "compiled": True, "correctness": True}),
        (
            task("wrong", candidate("x")),
            {"status": "completed", "correctness": False, "error_code": "CORRECTNESS_ERROR"},
        ),
        (
            task("broken", "class ModelNew(:"),
            {"status": "failed", "compiled": False, "error_code": "COMPILATION_ERROR"},
        ),
        (task("decoy", candidate(), detect_decoy_kernel=True), {"status": "completed", "decoy_kernel": True}),
        (task("bad/reference", candidate(), reference_code="def ("), {"status": "failed", "correctness": None}),
        (
            task(
                "named",
                candidate("x").replace("Model", "Net"),
                reference_code=PROBLEM.replace("Model", "Net"),
                entry_point="Net",
            ),
            {"error_code": "CORRECTNESS_ERROR"},
        ),
    ],
    ids=lambda value: value.get("task_id", ""),
)
def test_the_trainer_gets_what_it_reads(server, fields, expected):
    posted = server.http.post(f"{BASE}/evaluate", json=fields)
    assert posted.status_code == 200
    result = server.http.get(f"{BASE}/results/{fields['task_id']}").json()
    assert result == posted.json() == server.http.post(f"{BASE}/evaluate", json=fields).json()
    assert result == result | expected and (result["speedup"] > 0) == (result["correctness"] is True)


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        ([OUR_FAULT, correct(2)], {"status": "completed", "speedup": 2, "reference_runtime": 0.02}),
        ([OUR_FAULT, OUR_FAULT, WRONG], {"status": "completed", "correctness": False}),
        ([OUR_FAULT] * 3, {"status": "failed", "error_code": "SYSTEM_ERROR", "compiled": None, "correctness": None}),
    ],
)
def test_our_own_failure_is_run_again_and_never_called_a_bad_kernel(gateway, database, verdicts, expected):
    http = TestClient(create_app(Server(gateway.service, Access(database, [TOKEN]), host=None)))
    http.post(f"{BASE}/evaluate", json=task("t", "pass", timeout=0.01))
    for verdict in verdicts:
        assert http.get(f"{BASE}/status/t").json()["status"] == "pending"
        finish(gateway, claim(gateway), verdict)
    result = http.get(f"{BASE}/status/t").json()
    assert result == result | expected


def test_its_own_tolerance_is_the_owners_choice(server, start_server):
    fields = task("close", candidate("x.clamp(min=0) + 1.005"))
    lenient = start_server(env={"KERNELLOOP_KERNELGYM_TOLERANCE": "1e-2", "CUDA_VISIBLE_DEVICES": ""})
    passes = [each.http.post(f"{BASE}/evaluate", json=fields).json()["correctness"] for each in (server, lenient)]
    assert passes == [False, True]
