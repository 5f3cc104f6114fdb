"""A real server that really judges."""

import json
import signal
import subprocess
import sys

import pytest
from kernelloop.service.library.connect import open_gateway
from kernelloop.service.server import main as serving
from kernelloop.service.server.supervisor import Supervisor
from service_harness import PROBLEM, TOKEN, candidate, eventually

import kernelloop
from kernelloop.errors import Refused, Unavailable

CHECK_ONLY = {"stop_after": "check"}


def submit(server, source, **fields):
    reply = server.http.post("/v1/attempts", json={"problem": "relu", "source": source} | fields)
    assert reply.status_code == 202, reply.text
    return reply.json()["id"]


def test_an_attempt_is_followed_judged_and_verified(server):
    attempt = submit(server, candidate())
    with server.http.stream("GET", f"/v1/attempts/{attempt}/events") as stream:
        events = [block.split("\ndata: ") for block in "".join(stream.iter_text()).split("\n\n") if "data: " in block]
    assert [name for name, _ in events[-2:]] == ["event: progress", "event: done"]
    assert "time" in [json.loads(data)["stage"] for _, data in events]
    done = server.http.get(f"/v1/attempts/{attempt}", params={"wait": 5, "include": "source"}).json()
    assert (done["state"], done["verdict"]["status"], done["source"]) == ("done", "correct", candidate())
    assert done["hardware"] and done["verdict"]["environment"]["software"]["torch"]

    result = server.command("verify", attempt, "--json")
    verification = json.loads(result.stdout)
    assert verification["verdict"]["status"] == "correct" and verification["verdict"]["seed"] != done["verdict"]["seed"]
    recorded = server.http.get(f"/v1/attempts/{attempt}").json()["verifications"]
    assert [each["held"] for each in recorded] == [verification["held"]] == [result.returncode == 0]


def test_a_command_uses_the_running_server_and_imports_little(server):
    script = f"""
import sys, kernelloop
verdict = kernelloop.check({PROBLEM!r}, {candidate("x")!r})
print(verdict.status, *sorted({{"sqlalchemy", "fastapi", "torch"}} & set(sys.modules)))
"""
    env = {name: value for name, value in server.env.items() if name != "KERNELLOOP_TOKEN"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True) == "incorrect\n"


def test_a_hosted_run_is_started_followed_and_stopped(server):
    body = {"problem": "relu", "attempts": 50, "start_from": candidate(), "parallel": 1, "device": "cpu"}
    run = server.http.post("/v1/runs", json=body).json()["id"]
    eventually(lambda: server.http.get(f"/v1/runs/{run}").json()["judged"], 300)
    server.http.post(f"/v1/runs/{run}/stop")
    assert server.http.get(f"/v1/runs/{run}", params={"wait": 120}).json()["outcome"]["ending"] == "stopped"
    first = server.http.get(f"/v1/runs/{run}/proposals").json()["items"][0]
    assert (first["proposal"]["source"], first["verdict"]["status"]) == (candidate(), "correct")


def test_sigterm_finishes_what_runs_and_the_next_server_does_the_rest(start_server):
    server = start_server("--slots", "1")
    server.http.post("/v1/problems", json={"name": "relu", "source": PROBLEM})
    running, waiting = (submit(server, candidate(note=note), options=CHECK_ONLY) for note in "ab")
    eventually(lambda: server.http.get(f"/v1/attempts/{running}").json()["state"] == "running")
    run = server.http.post("/v1/runs", json={"problem": "relu", "start_from": "x = 1", "attempts": 1}).json()["id"]
    worker = server.worker
    assert server.stop(signal.SIGTERM) == 0 and not worker.is_running()
    stored = [json.loads(line) for line in server.command("attempts", "dump").stdout.splitlines()]
    assert {each["id"]: each["status"] for each in stored if not each["run"]} == {running: "correct", waiting: None}
    server.start()
    assert server.http.get(f"/v1/attempts/{waiting}", params={"wait": 200}).json()["status"] == "correct"
    assert server.http.get(f"/v1/runs/{run}", params={"wait": 200}).json()["outcome"]["ending"] == "attempts"


@pytest.mark.parametrize(("missing", "allow_unconfined"), [("seccomp", ""), ("seccomp", "1"), ("landlock", "1")])
def test_serve_keeps_to_loopback_without_the_sandbox_or_with_a_weak_token(monkeypatch, missing, allow_unconfined):
    monkeypatch.setenv("KERNELLOOP_ALLOW_UNCONFINED", allow_unconfined)
    monkeypatch.setattr("kernelloop.sandbox.isolation.layers.missing_base_layers", lambda: [missing])
    monkeypatch.setattr(serving.socket, "socket", None)  # Should a guard fail, still nothing is opened.
    with pytest.raises(Refused, match=f"lacks {missing}"):
        serving._listen(serving.ServeSettings("0.0.0.0", 0), TOKEN)
    monkeypatch.setattr("kernelloop.sandbox.isolation.layers.missing_base_layers", list)
    with pytest.raises(Refused, match="16 characters"):
        serving._listen(serving.ServeSettings("0.0.0.0", 0), "short")


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_the_worker_gets_neither_the_keys_nor_the_endpoints_of_models(gateway, database, monkeypatch):
    names, passed = {f"{x}_{y}" for x in ("OPENAI", "ANTHROPIC") for y in ("API_KEY", "BASE_URL")}, set()

    def start(_, env, **__):
        passed.update(env)
        raise OSError

    for name in names:
        monkeypatch.setenv(name, "private")
    monkeypatch.setattr(subprocess, "Popen", start)
    with pytest.raises(Unavailable):
        Supervisor(database, gateway.service.changes, None, None, []).start()
    assert "PATH" in passed and not names & passed


def test_serve_names_a_port_that_is_taken(server):
    result = server.command("serve", "--port", server.port)
    assert result.returncode == 2 and "Choose another" in result.stderr


@pytest.mark.slow
def test_check_takes_files_or_strings_and_records_without_a_server(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELLOOP_HOME", str(tmp_path / "home"))
    (tmp_path / "my problem.py").write_text(PROBLEM)
    (tmp_path / "kernel.py").write_text(candidate().replace("\n", "\r\n"), encoding="utf-16")
    verdict = kernelloop.check(tmp_path / "my problem.py", str(tmp_path / "kernel.py"), device="cpu", **CHECK_ONLY)
    assert isinstance(verdict, kernelloop.Verdict) and verdict.status == "correct", verdict.feedback
    with open_gateway() as gateway:
        assert gateway.get(gateway.attempts().items[0].id).verdict == verdict
    assert kernelloop.check(PROBLEM, "#" * 3_000_000).status == "invalid"
    assert kernelloop.check(candidate(), PROBLEM).code == "swapped_arguments"
    assert kernelloop.check("no such problem", candidate()).status == "problem_error"
    with pytest.raises(FileNotFoundError):
        kernelloop.check(PROBLEM, "missing.py")
    with pytest.raises(ValueError, match="devise"):
        kernelloop.check(PROBLEM, candidate(), devise="cpu")
