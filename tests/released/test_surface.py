"""A program that follows the user docs of version 0.2 keeps working: the names that they show still exist."""

import asyncio
import contextlib
import inspect
import json
import os

import pytest
from command_flags import flags_by_command
from service_harness import TOKEN, Served
from surface import CANDIDATE, KERNELLOOP, PROBLEM, kernelloop_in

import kernelloop

slow = pytest.mark.slow

READING = "--rng --tolerance --allow-tf32 --no-tf32 --allow-reused-outputs --precision --size --backward --weights"
JUDGING = f"--device --timeout --rank --server --require-custom-kernel {READING}"
FLAGS = {
    "check": f"""{JUDGING} --json --baseline --build --stop-after --sanitize --counters --seed --parent --show-output
        --trace --score-times --candidate-class""",
    "optimize": f"""{JUDGING} --json --out --resume --run --eager-only --frozen-weights --model --base-url --api --from
        --no-tools --no-memory --command --backend --prompts --attempts --seconds --tokens --dollars --input-price
        --output-price --cached-price --cache-write-price --target --plateau --parallel --beam --repairs --counters
        --reply-tokens --prompt-tokens --reply-seconds --effort --thinking --only --allow-read --candidate-class""",
    "mcp": f"{JUDGING} --problem",
    "profile": "--out --timeout --allow-read --server --json",
    "export": "--rank --json",
    "bench": "--kernelbench --json",
    "serve": "--host --port --ray --slots --max-queue --rate --drain",
    "attempts dump": "--status",
    "attempts prune": "--older-than --yes",
    "tokens create": "--role",
    "problems import": "--name",
} | dict.fromkeys(["doctor", "skill", "verify", "tokens list", "tokens revoke"], "")
FLAGS |= {f"problems {name}": "" for name in ("list", "show", "audit", "new")}
ROUTES = {
    "get": """problems problems/{id} audits/{id} attempts attempts/{id} attempts/{id}/events batches/{id} leaderboard
        batches/{id}/events runs runs/{id} runs/{id}/proposals runs/{id}/events workloads workloads/{id} memory devices
        workloads/{id}/export workloads/{id}/events queue whoami""",
    "post": """problems audits attempts attempts/{id}/cancel attempts/{id}/verify batches batches/{id}/cancel runs
        runs/{id}/stop runs/{id}/resume workloads workloads/{id}/stop""",
}
TOOLS = {
    "read_problem": "problem backend compiled",
    "search_knowledge": "query",
    "compile_kernel": "kernel_code problem file stop_after parent against_compile sanitize counters",
    "edit_kernel": "old_text new_text id",
    "profile_kernel": "id",
    "wait_for_verdict": "id",
    "get_attempt": "id problem",
    "export_attempt": "folder id problem",
    "list_problems": "match",
    "add_problem": "name source path",
    "profile_workload": "workload",
    "optimize_workload": "workload only attempt",
    "wait_for_workload": "id",
    "export_workload": "id folder",
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with contextlib.closing(Served(tmp_path_factory.mktemp("server"), "--slots", "0")) as served:
        yield served


def missing(promised, current):
    """The pairs of a place and a name that `promised` lists and `current` lacks. A lost place raises `KeyError`."""
    return [(place, name) for place, names in promised.items() for name in set(names.split()) - set(current[place])]


def test_python_names():
    promised = {
        "kernelloop": """check capture profile optimize Options Verdict Client Submission Details AttemptFilter Refused
            Unavailable""",
        "Client": "problem_id find_problem judge submit submit_batch wait_batch attempts",
        "Submission": "problem source labels hardware options priority fresh parent licence",
        "Options": "device timeout baselines require_custom_kernel seed",
        "Verdict": "status code feedback warnings speedup device_speedup time_us device_time_us builds seconds_alone",
        "optimize": "on_step",
    }
    current = {name: getattr(kernelloop, name).model_fields for name in ("Submission", "Options", "Verdict")}
    current |= {"Client": dir(kernelloop.Client), "optimize": inspect.signature(kernelloop.optimize).parameters}
    current["kernelloop"] = [name for name in kernelloop.__all__ if getattr(kernelloop, name)]
    assert missing(promised, current) == []


def test_commands_and_flags():
    assert missing(FLAGS, flags_by_command()) == []


@slow
def test_routes(served):
    paths = served.http.get("/openapi.json").json()["paths"]
    current = {verb: [path.removeprefix("/v1/") for path in paths if verb in paths[path]] for verb in ROUTES}
    assert missing(ROUTES, current) == [] and {"/health", "/metrics", "/kernelgym/{token}/evaluate"} <= set(paths)


@slow
def test_links_to_the_dashboard(served):
    for path in ("/", "/attempts", "/runs", "/problems", "/problems/gibbs", "/login", "/static/page.css"):
        assert served.http.get(path, follow_redirects=True).status_code == 200, path


@slow
def test_mcp_tools(tmp_path):
    from mcp import Client, StdioServerParameters

    async def listed():
        env = os.environ | {"KERNELLOOP_HOME": str(tmp_path)}
        async with Client(StdioServerParameters(command=KERNELLOOP[0], args=[*KERNELLOOP[1:], "mcp"], env=env)) as one:
            return (await one.list_tools()).tools

    assert missing(TOOLS, {tool.name: tool.input_schema["properties"] for tool in asyncio.run(listed())}) == []


@slow
def test_exit_codes_and_json_output(tmp_path):
    def run(*arguments):
        done = kernelloop_in(tmp_path, *arguments, "--device", "cpu", "--json")
        return done.returncode, json.loads(done.stdout)

    (tmp_path / "wrong.py").write_text(CANDIDATE.read_text().replace("return", "return 1 +"))
    checks = [
        run("check", PROBLEM, CANDIDATE),
        run("check", PROBLEM, "wrong.py"),
        run("check", "nothing", CANDIDATE),
        run("check", PROBLEM, CANDIDATE, "--server", "http://127.0.0.1:1"),
        run("check", PROBLEM, CANDIDATE, "--stop-after", "build"),
    ]
    statuses = ["correct", "incorrect", "problem_error", "infra_error", "built"]
    assert [(code, verdict["status"]) for code, verdict in checks] == list(enumerate(statuses))
    assert {"ratio", "low", "high"} <= set(checks[0][1]["speedup"]["eager"])
    code, result = run("optimize", PROBLEM, "--from", CANDIDATE, "--attempts", "1", "--eager-only")
    assert code == 0 and "best" in result and {"id", "verdict", "confirmation"} <= set(result["attempts"][0])
    assert run("optimize", "nothing")[0] == 2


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
