"""A program written against a release keeps working. `record.py` writes what each release promised."""

import contextlib
import json
import os

import pytest
import surface
from service_harness import TOKEN, Served
from surface import CANDIDATE, PROBLEM, broken_promises, kernelloop_in

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with contextlib.closing(Served(tmp_path_factory.mktemp("server"), "--slots", "0")) as served:
        yield served


def assert_kept(promised, current):
    assert promised and broken_promises(promised, current) == []


def test_a_loss_or_a_new_requirement_is_seen_and_an_addition_is_not():
    released = ["tool a", "tool a.x", "tool a.y", "needs tool a :: x"]
    assert broken_promises(released, ["tool a", "tool a.x", "tool a.y", "tool b", "needs tool b :: z"]) == []
    assert broken_promises(released, ["tool a", "tool a.x", "needs tool a :: z"]) == ["needs tool a :: z", "tool a.y"]


def test_python_names(promised):
    assert_kept(promised("python"), surface.python_names())


def test_commands_and_flags(promised):
    assert_kept(promised("command"), surface.commands())


@slow
def test_routes_and_their_fields(promised, served):
    # That cap could go wholly to a model's thinking. Its default is now higher, and the field is the same.
    kept = [line.replace("reply_tokens = 16000", "reply_tokens = 32000") for line in promised("route", "schema")]
    assert_kept(kept, surface.routes(served.http.get("/openapi.json").json()))


@slow
def test_links_to_the_dashboard(served):
    for path in ("/", "/attempts", "/runs", "/problems", "/problems/gibbs", "/login", "/static/page.css"):
        assert served.http.get(path, follow_redirects=True).status_code == 200, path


@slow
def test_mcp_tools(promised, tmp_path):
    assert_kept(promised("tool"), surface.mcp_tools(tmp_path))


@slow
def test_exit_codes_and_json_output(promised, tmp_path):
    assert_kept(promised("output"), surface.outputs(tmp_path))


@slow
def test_the_variables_that_set_up_judging(tmp_path):
    env = {
        "KERNELLOOP_CACHE": str(tmp_path / "cache"),
        "KERNELLOOP_CACHE_GB": "0.5",
        "KERNELLOOP_DATABASE_URL": f"sqlite:///{tmp_path}/other.db",
        "KERNELLOOP_LOCKS": str(tmp_path / "locks"),
        "KERNELLOOP_MEMORY_GB": "1.5",
        "KERNELLOOP_NAMESPACES": "0",
        "KERNELLOOP_WARM_PROBLEMS": "1",
    }
    (tmp_path / "greedy.py").write_text(f"import time\nkept = b'x' * 2**31\ntime.sleep(20)\n{CANDIDATE.read_text()}")
    done = kernelloop_in(tmp_path, "check", PROBLEM, "greedy.py", "--device", "cpu", "--json", env=env)
    verdict = json.loads(done.stdout)
    assert verdict["code"] == "resource_limit" and "namespaces" not in verdict["environment"]["isolation"]
    assert {"cache", "home", "locks", "other.db"} <= set(os.listdir(tmp_path))  # noqa: PTH208
    assert not (tmp_path / "home/kernelloop.db").exists()


@slow
def test_the_variables_that_name_a_server(served, tmp_path):
    def listed(token):
        return kernelloop_in(
            tmp_path, "problems", "list", env={"KERNELLOOP_URL": served.url, "KERNELLOOP_TOKEN": token}
        )

    served.http.post("/v1/problems", json={"name": "only-there", "source": PROBLEM.read_text()}).raise_for_status()
    assert "only-there" in listed(TOKEN).stdout and listed("another-token").returncode == 2
