"""`kernelloop optimize`, as a user runs it."""

import json
import re
import signal
import subprocess
import time

import httpx
import pytest
from kernelloop.service.library.local import LocalGateway
from service_doubles import fall_silent


def printed(done, code=0):
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def finish(process, code=0):
    output, errors = process.communicate()
    return printed(subprocess.CompletedProcess(process.args, process.returncode, output, errors), code)


def test_a_compile_error_is_repaired_and_both_attempts_outlast_the_process(command, serve_api, samples, tmp_path):
    endpoint, good = serve_api("openai"), (samples / "slow_double.py").read_text()
    endpoint.script = [f"```python\n{source}```" for source in (good.replace("* from[at]", "* frum[at]"), good)]
    flags = ["--device", "cpu", "--model", endpoint.model, "--base-url", endpoint.url, "--attempts", 2, "--json"]
    result = json.loads(finish(command("optimize", samples / "double.py", *flags)))
    assert [attempt["verdict"]["status"] for attempt in result["attempts"]] == ["compile_error", "correct"]
    message = result["attempts"][0]["verdict"]["feedback"]
    assert "frum" in message and message in endpoint.prompts[1]
    assert result["best"] is None and not list(tmp_path.rglob("kernel.py")), "It is right, but no gain."
    with LocalGateway() as restarted:
        first, second = (restarted.get(attempt["id"], source=True) for attempt in result["attempts"])
    assert (first.status, second.status, second.parent, second.source) == ("compile_error", "correct", first.id, good)


@pytest.mark.parametrize(
    ("api", "how"), [("openai", signal.SIGKILL), ("anthropic", signal.SIGKILL), ("openai", signal.SIGINT)]
)
def test_resuming_does_not_pay_for_a_reply_twice(
    command, cli, serve_api, gateway, samples, wasteful, direct, tmp_path, api, how
):
    endpoint, earlier_run = serve_api(api), gateway.latest_run(wasteful)
    endpoint.script = [direct]
    optimize = ["optimize", samples / "wasteful.py", "--base-url", endpoint.url, "--out", "out", "--json"]
    first = command(*optimize, "--device", "cpu", "--model", endpoint.model, "--attempts", 1, "--eager-only")
    while (run := gateway.latest_run(wasteful)) == earlier_run or not gateway.runs.entries(run):
        assert first.poll() is None, first.communicate()
        time.sleep(0.05)
    first.send_signal(how)
    finish(first, 130 if how == signal.SIGINT else -how)
    fall_silent(gateway, run)

    result = json.loads(printed(cli(*optimize, "--resume")))
    assert (result["run"], result["tokens"], len(endpoint.requests)) == (run, 1100, 1)
    assert result["attempts"] == [result["best"]] and result["best"]["verdict"]["options"]["build"] == "stock"
    assert (tmp_path / "out/kernel.py").read_text() == direct


def test_runs_in_a_server_and_through_it(command, cli, serve_api, samples, direct, tmp_path, monkeypatch):
    endpoint = serve_api("openai")
    endpoint.script = ["No code.", endpoint.hang, direct]
    monkeypatch.setenv("KERNELLOOP_TOKEN", "a-token-for-this-test-only")
    monkeypatch.setenv("KERNELLOOP_HOME", str(tmp_path / "server"))
    monkeypatch.setenv("OPENAI_BASE_URL", endpoint.url)
    server = command("serve", "--port", 0)
    url = re.search(r"http://[\d.:]+", server.stdout.readline())[0]
    with httpx.Client(base_url=url, headers={"Authorization": "Bearer a-token-for-this-test-only"}, timeout=60) as http:
        http.post("/v1/problems", json={"name": "wasteful", "source": (samples / "wasteful.py").read_text()})
        run = http.post("/v1/runs", json={"problem": "wasteful", "model": endpoint.model, "parallel": 1}).json()
        while len(endpoint.requests) < 2:
            assert http.get(f"/v1/runs/{run['id']}").json()["state"] == "running"
            time.sleep(0.2)
        http.post(f"/v1/runs/{run['id']}/stop").raise_for_status()
        while (run := http.get(f"/v1/runs/{run['id']}").json())["state"] != "done":
            time.sleep(0.2)
    assert (run["outcome"]["ending"], run["tokens"]) == ("stopped", 1100)

    monkeypatch.setenv("KERNELLOOP_HOME", str(tmp_path / "laptop"))
    flags = ["--server", url, "--model", endpoint.model, "--attempts", 1, "--eager-only"]
    output = printed(cli("optimize", "wasteful", *flags))
    assert "is confirmed" in output and f"{url}/runs/" in output
    printed(cli("export", "wasteful", "fast", "--server", url))
    assert (tmp_path / "fast/kernel.py").read_text() == (tmp_path / "kernelloop-out/wasteful/kernel.py").read_text()
    assert json.loads((tmp_path / "fast/evidence.json").read_text())["confirmed"]
    server.terminate()
    server.communicate()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "gpt"], "openai/NAME"),
        (["--dollars", "1"], "price"),
        (["--from", "missing.py"], "missing.py"),
        (["--resume"], "no run on rotary"),
    ],
)
def test_wrong_usage_is_named(cli, flags, cause):
    done = cli("optimize", "rotary", "--json", *flags)
    assert json.loads(printed(done, 2))["best"] is None and cause in done.stderr


def test_a_slower_run_leaves_the_faster_kernel_in_its_file(cli, samples, direct, write, tmp_path):
    slower = direct.replace("        return", "        for _ in range(100):\n            x = -(-x)\n        return")
    flags = ["--attempts", 1, "--eager-only", "--device", "cpu", "--out", "out"]
    for source in (direct, slower):
        output = printed(cli("optimize", samples / "wasteful.py", "--from", write("mine.py", source), *flags))
    assert (tmp_path / "out/kernel.py").read_text() == direct and "faster kernel" in " ".join(output.split())
