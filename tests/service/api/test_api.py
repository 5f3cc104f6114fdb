"""The API of a real server whose queue is paused, so that attempts stay as they were left."""

import base64
import contextlib
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from kernelloop.agent.settings import RunSettings
from kernelloop.problems.spec import Problem
from kernelloop.sandbox.options import Options
from kernelloop.service.client.gateway import Client
from kernelloop.service.records.attempts import AttemptFilter, Details, Submission
from prometheus_client.parser import text_string_to_metric_families
from service_harness import PROBLEM, TOKEN, Served

from kernelloop.errors import NotFound, Refused, Unavailable

ATTEMPT = {"problem": "relu", "source": "pass"}


@pytest.fixture(scope="module")
def paused(tmp_path_factory):
    env = {"CUDA_VISIBLE_DEVICES": "", "OPENAI_API_KEY": "", "OPENAI_BASE_URL": ""}
    with contextlib.closing(Served(tmp_path_factory.mktemp("paused"), "--slots", "0", env=env)) as served:
        served.http.post("/v1/problems", json={"name": "relu", "source": PROBLEM}).raise_for_status()
        yield served


@pytest.fixture(scope="module")
def bearers(paused):
    tokens = {role: paused.command("tokens", "create", role, "--role", role).stdout for role in ("read", "submit")}
    return {role: {"Authorization": f"Bearer {token.strip()}"} for role, token in tokens.items()}


@pytest.fixture
def client(paused):
    with Client(paused.url, TOKEN) as client:
        yield client


def error_of(response):
    assert set(response.json()) == {"error"} and response.json()["error"]["message"]
    return response.status_code, response.json()["error"]["code"]


def test_only_health_is_open(paused):
    paths = paused.http.get("/openapi.json").json()["paths"]
    routes = [(method, re.sub(r"{\w+}", "1", path)) for path in paths for method in paths[path]]
    with httpx.Client(base_url=paused.url) as stranger:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer"}):
            replies = {path: stranger.request(method, path, headers=headers) for method, path in routes}
            assert replies.pop("/health").status_code == 200
            assert {error_of(reply) for reply in replies.values()} == {(401, "unauthorized")}
        assert stranger.get("/openapi.json").status_code == 401


def test_roles(paused, bearers):
    def post(role, path, **body):
        return paused.http.post(path, json=body, headers=bearers[role])

    owners = paused.http.post("/v1/attempts", json=ATTEMPT).json()["id"]
    assert paused.http.get(f"/v1/attempts/{owners}", headers=bearers["read"]).status_code == 200
    assert error_of(post("read", "/v1/attempts", **ATTEMPT)) == (403, "forbidden")
    own = post("submit", "/v1/attempts", **ATTEMPT).json()["id"]
    assert post("submit", f"/v1/attempts/{own}/cancel").json()["code"] == "cancelled"
    assert error_of(post("submit", f"/v1/attempts/{owners}/cancel")) == (403, "forbidden")
    assert error_of(post("submit", "/v1/runs", problem="relu", model="openai/x")) == (403, "forbidden")
    assert post("submit", "/v1/runs", problem="relu", model="openai/x", hosted=False).status_code == 202
    owners_run = paused.http.post("/v1/runs", json={"problem": "relu", "hosted": False}).json()["id"]
    assert error_of(post("submit", f"/v1/runs/{owners_run}/stop")) == (403, "forbidden")


def test_a_revoked_token_stops_at_once_and_no_token_is_written_down(paused):
    token = paused.command("tokens", "create", "leaver").stdout.strip()
    assert paused.http.get(f"/kernelgym/{token}/health").json() == {"status": "healthy"}
    assert paused.command("tokens", "revoke", "leaver").returncode == 0
    assert paused.http.get(f"/kernelgym/{token}/health").status_code == 401
    assert re.search(r"leaver +submit .* revoked", paused.command("tokens", "list").stdout)
    written = b"".join(path.read_bytes() for path in paused.home.iterdir() if path.is_file())
    for secret in (token, TOKEN):
        assert secret.encode() not in written + paused.http.get("/metrics").content


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("/v1/attempts", ATTEMPT | {"source": "#" * 2_000_001}, (413, "too_large")),
        ("/v1/attempts", ATTEMPT | {"problem": "/etc/passwd"}, (404, "unknown_problem")),
        ("/v1/attempts", ATTEMPT | {"parent": "nobody"}, (404, "unknown_parent")),
        ("/v1/attempts", ATTEMPT | {"device": "cuda"}, (400, "no_such_device")),
        ("/v1/attempts", ATTEMPT | {"evidence": "verified"}, (422, "invalid_request")),
        ("/v1/attempts", ATTEMPT | {"labels": {"a": "\0"}}, (422, "invalid_request")),
        ("/v1/attempts", ATTEMPT | {"options": {"sizes": {"n": [1] * 10_000}}}, (413, "too_large")),
        ("/v1/attempts", ATTEMPT | {"licence": "\ud800"}, (422, "invalid_request")),
        ("/v1/attempts", ATTEMPT | {"options": {"timeout": float("nan")}}, (422, "invalid_request")),
        ("/v1/batches", {"attempts": [ATTEMPT] * 1001}, (422, "invalid_request")),
        ("/v1/problems", {"name": "p", "source": "def ("}, (400, "syntax_error")),
        ("/v1/problems", {"name": "p", "files": {"problem.py": "!"}}, (400, "bad_file")),
        (
            "/v1/problems",
            {"name": "p", "format": "captured", "files": {"problem.py": "", "../x": ""}},
            (400, "bad_problem"),
        ),
        ("/v1/runs", {"problem": "relu", "base_url": "http://127.0.0.1:9/v1"}, (422, "invalid_request")),
        ("/v1/runs", {"problem": "relu", "command": "true"}, (422, "invalid_request")),
        ("/v1/nothing", {}, (404, "not_found")),
    ],
)
def test_bad_requests_get_one_shape_of_error(paused, path, body, expected):
    reply = paused.http.post(path, content=json.dumps(body), headers={"Content-Type": "application/json"})
    assert error_of(reply) == expected and len(reply.content) < 2000


def test_bodies_that_are_huge_deep_or_not_json_are_refused(paused):
    def post(content, kind="application/json"):
        return error_of(paused.http.post("/v1/attempts", content=content, headers={"Content-Type": kind}))

    assert post(b" " * 17_000_000) == post(b" " * 1_000_000 for _ in range(17)) == (413, "too_large")
    assert post(b"[" * 100_000) == post(b'{"source": "\xff"}') == (400, "bad_json")
    assert post(b"{") == post(json.dumps(ATTEMPT), "text/plain") == (422, "invalid_request")


def test_a_full_queue_and_a_hasty_token_are_told_when_to_retry(start_server):
    server = start_server("--slots", "0", "--max-queue", "1", "--rate", "3")
    replies = [server.http.post("/v1/attempts", json=ATTEMPT | {"problem": "gibbs"}) for _ in range(2)]
    assert replies[0].status_code == 202 and error_of(replies[1]) == (429, "queue_full")
    hasty = next(reply for reply in (server.http.get("/v1/whoami") for _ in range(500)) if reply.is_error)
    assert error_of(hasty) == (429, "rate_limited")
    assert (replies[1].headers["Retry-After"], hasty.headers["Retry-After"]) == ("5", "1")
    with Client(server.url, TOKEN) as client:
        assert all(client.devices() for _ in range(3))


def test_simultaneous_submissions_each_get_their_own_answer(paused, bearers):
    def post(number):
        body = ATTEMPT | {"source": f"x = {number % 30}", "parent": "nobody" if number % 30 == 7 else None}
        headers = {"Idempotency-Key": f"together {number % 30}"} | (bearers["submit"] if number % 2 else {})
        return paused.http.post("/v1/attempts", json=body, headers=headers).json().get("id")

    with ThreadPoolExecutor(20) as pool:
        ids = list(pool.map(post, range(60)))
    assert ids[:30] == ids[30:] and len(set(ids)) == 30 and ids[7] is None
    for number in set(range(30)) - {7}:
        stored = paused.http.get(f"/v1/attempts/{ids[number]}", params={"include": "source"}).json()
        assert (stored["source"], stored["submitter"]) == (f"x = {number}", "submit" if number % 2 else "owner")


def test_a_folder_uploads_and_an_inline_problem_is_stored_once(paused, client):
    files = {"problem.py": f"from helper import SIZE\n{PROBLEM}".encode(), "helper.py": b"SIZE = 1\n"}
    folder = {"name": "level/1 é", "files": {path: base64.b64encode(data).decode() for path, data in files.items()}}
    assert paused.http.post("/v1/problems", json=folder).json()["version"] == 1
    assert client.problem("level/1 é").files == files and "level/1 é" in [each.name for each in client.problems()]
    sent = [paused.http.post("/v1/attempts", json=ATTEMPT | {"problem": {"source": PROBLEM}}) for _ in range(2)]
    assert len({reply.json()["problem_id"] for reply in sent}) == 1
    weights = Problem(name="mine", format="captured", files={"problem.py": b"", "w": bytes(range(256))})
    assert client.problem(client.submit(weights, "pass").problem_id).digest == weights.digest


def test_the_client_submits_lists_waits_and_cancels(paused, client):
    one = client.submit("relu", "x = 1", Options(timeout=5), Details(labels={"who": "é &"}, licence="MIT"), key="é")
    assert client.attempts(AttemptFilter(label=["who=é &"])).items == [one]
    assert client.wait(one.id, 0.1).state == "queued" and client.get(one.id).source is None
    assert client.get(one.id, source=True).source == "x = 1"
    batch = client.submit_batch([Submission(**ATTEMPT)] * 3)
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(client.wait, one.id), pool.submit(client.wait_batch, batch.id)]
        client.cancel(one.id), client.cancel_batch(batch.id)
        assert [wait.result().state for wait in waits] == ["done", "done"]
    for unknown in ("nothing", "..", "a/b", ""):
        with pytest.raises(NotFound):
            client.get(unknown)


def test_the_client_names_a_wrong_token_and_a_missing_server(paused):
    with Client(paused.url, "wrong") as client, pytest.raises(Refused, match="unknown or has been revoked"):
        client.devices()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with Client(f"127.0.0.1:{unused.getsockname()[1]}") as client, pytest.raises(Unavailable, match="Cannot reach"):
            client.devices()


def test_metrics_and_the_log_follow_an_attempt(paused):
    def queued():
        families = text_string_to_metric_families(paused.http.get("/metrics").text)
        return next(each.value for family in families for each in family.samples if each.labels == {"state": "queued"})

    before = queued()
    attempt = paused.http.post("/v1/attempts", json=ATTEMPT).json()["id"]
    assert queued() == before + 1 and f"attempt={attempt}" in (paused.home / "server.log").read_text()


def test_attempts_are_dumped_and_pruned_from_the_command_line(paused, client):
    sent = [client.submit("relu", f"x = {number}", details=Details(labels={"dump": "me"})).id for number in range(2)]
    client.cancel(sent[0])

    def dumped():
        lines = paused.command("attempts", "dump", "--label", "dump=me").stdout.splitlines()
        return [(line["id"], line["source"]) for line in map(json.loads, lines)]

    assert "would be removed" in paused.command("attempts", "prune", "--older-than", "0s").stdout
    assert dumped() == [(sent[1], "x = 1"), (sent[0], "x = 0")]
    assert paused.command("attempts", "prune", "--older-than", "0s", "--yes").returncode == 0
    assert dumped() == [(sent[1], "x = 1")]


@pytest.mark.parametrize(("asked", "stored"), [({}, 360), ({"timeout": 180}, 180)])
def test_a_timeout_that_is_given_beats_the_tasks_own_even_if_it_is_the_default(client, samples, asked, stored):
    task = client.find_problem(str(samples / "gpumode/set/scale_py"))
    assert client.get(client.submit(task, "pass", Options(**asked)).id).options.timeout == stored
    assert client.start_run(task, RunSettings(options=Options(**asked))).settings.options.timeout == stored
