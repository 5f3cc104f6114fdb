import base64
import hashlib
import json
import random

import pytest
from kernelloop.problems.spec import Problem
from kernelloop.service.client.gateway import Client
from service_harness import PROBLEM, TOKEN, candidate

from kernelloop.errors import Refused

WEIGHTS = random.Random(0).randbytes(2**21 + 1)
BLOB = f"/v1/blobs/{hashlib.sha256(WEIGHTS).hexdigest()}"


def test_weights_are_streamed_judged_kept_from_others_and_freed(server):
    tokens = {name: server.command("tokens", "create", name, "--role", "submit").stdout for name in ("ann", "bob")}
    tokens = {name: next(word for word in text.split() if word.startswith("kl_")) for name, text in tokens.items()}
    as_ann, as_bob = ({"Authorization": f"Bearer {token}"} for token in tokens.values())
    source = PROBLEM.replace("torch.relu(x) + 1", "x + LAST") + 'LAST = open(__file__[:-10] + "w", "rb").read()[-1]\n'
    problem = Problem(name="weighted", files={"problem.py": source.encode(), "w": WEIGHTS})
    with Client(server.url, tokens["ann"]) as ann, Client(server.url, tokens["bob"]) as bob:
        ann.add_problem(problem)
        attempt = ann.judge("weighted", candidate(f"x + {WEIGHTS[-1]}"))
        assert attempt.status == "correct" and ann.problem("weighted").files["w"] == WEIGHTS
        whole = server.http.get("/v1/problems/weighted?include=files", headers=as_ann).json()
        assert {path: base64.b64decode(text) for path, text in whole["files"].items()} == problem.files

        with pytest.raises(Refused, match="another token"):
            bob.problem("weighted").files["w"]
        by_digest = {"name": "x", "format": "captured", "files": {"problem.py": ""}, "blobs": {"w": BLOB[-64:]}}
        for method, path, body, status in (
            ("PUT", BLOB, "a guess", 400),
            ("POST", f"{BLOB}/claim", None, 404),
            ("GET", BLOB, None, 404),
            ("POST", "/v1/problems", by_digest, 404),
            ("GET", "/v1/problems/weighted?include=files", None, 403),
            ("GET", f"/attempts/{attempt.id}/export", None, 403),
            ("POST", "/v1/attempts", {"problem": "weighted", "source": "pass"}, 403),
            ("DELETE", "/v1/problems/weighted", None, 403),
        ):
            assert server.http.request(method, path, json=body, headers=as_bob).status_code == status, path
    assert "1 problem, 1 attempt would go" in server.command("problems", "delete", "weighted").stdout
    assert "freed 2.1 MB" in server.command("problems", "delete", "weighted", "--yes").stdout
    assert server.http.get(BLOB).status_code == 404


READS = """
from pathlib import Path
def get_model():
    def text(path):
        try:
            return Path(path).read_text()
        except OSError:
            return None
    raise ValueError([*filter(None, map(text, PATHS))])
def run(model): ...
"""


def test_a_hosted_workload_reads_only_the_shared_models(start_server, tmp_path):
    hub, paths = tmp_path / "hub", []
    for name in ("open", "open2", "private"):
        paths.append(hub / f"models--org--{name}/snapshots/a/weights")
        paths[-1].parent.mkdir(parents=True)
        (hub / "blobs").mkdir(exist_ok=True)
        (hub / "blobs" / name).write_text(f"weights of {name}")
        paths[-1].symlink_to(hub / "blobs" / name)
    # On Python's path, all the rest of that folder is readable.
    server = start_server("--share-model", "org/open", env={"HF_HUB_CACHE": str(hub), "PYTHONPATH": str(tmp_path)})
    workload = {"source": READS.replace("PATHS", json.dumps([*map(str, paths)]))}
    study = server.http.post("/v1/workloads", json={"workload": workload}).json()["id"]
    outcome = server.http.get(f"/v1/workloads/{study}?wait=190").json()["progress"]["outcome"]
    assert "['weights of open']" in outcome["message"]
    with Client(server.url, TOKEN) as client:
        assert client.delete_study(study).studies == 1
    assert "org/absent is not on this machine" in server.command("serve", "--share-model", "org/absent").stderr
