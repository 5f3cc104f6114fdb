import contextlib
import shutil
from pathlib import Path

import pytest
from kernelloop.problems.spec import Problem
from kernelloop.sandbox.options import Options
from kernelloop.service.client.gateway import Client
from kernelloop.service.records.attempts import Details, Submission
from service_harness import PROBLEM, TOKEN, RayCluster, candidate, eventually
from tiny_studies import RIGHT_REPLY, model_env, package_fault, study_request

from kernelloop.capacity import usable_cores
from kernelloop.errors import Refused

pytest.importorskip("ray", reason="needs Ray: pip install '.[ray]'")

CORES = 2
CUDA = (Path(__file__).parents[2] / "samples/relu_cuda.py").read_text()


@contextlib.contextmanager
def serving_on(start_server, problem, *nodes, env=None):
    with contextlib.closing(RayCluster(*nodes)) as cluster:
        server = start_server("--ray", cluster.address, env=cluster.env | (env or {}))
        with contextlib.closing(server), Client(server.url, TOKEN) as client:
            client.add_problem(problem)
            yield cluster, server, client


def weighted():
    """It adds the last byte of a file that takes several chunks to send."""
    source = (
        PROBLEM.replace("torch.relu(x) + 1", "x + LAST") + 'LAST = open(__file__[:-10] + "w.bin", "rb").read()[-1]\n'
    )
    return Problem(name="weighted", files={"problem.py": source.encode(), "w.bin": bytes(3_000_000) + b"\7"})


def test_three_nodes_judge_a_batch_and_lose_one_midway(start_server, problem, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    node = {"env": {"CUDA_VISIBLE_DEVICES": "", "KERNELLOOP_CACHE": str(tmp_path / "cache")}, "num_cpus": CORES}
    with serving_on(start_server, problem, node, node, node) as (cluster, server, client):
        assert len({device.node for device in client.devices()}) == 3
        with pytest.raises(Refused, match="no device cuda"):
            client.submit("relu", candidate(), Options(device="cuda"))
        threads = candidate("print(torch.get_num_threads())")
        assert client.judge("relu", threads).verdict.output.split()[0] == str(min(CORES, usable_cores()))
        assert client.judge(weighted(), candidate("x + 7"), Options(stop_after="check")).status == "correct"
        assert len([*(tmp_path / "cache/blobs").iterdir()]) == 1
        expected = ["correct", "incorrect"] * 6
        sources = [candidate(note=n) if status == "correct" else candidate("x", n) for n, status in enumerate(expected)]
        options = Options(stop_after="check")
        batch = client.submit_batch([Submission(problem="relu", source=each, options=options) for each in sources])
        eventually(lambda: client.wait_batch(batch.id, 0).done, 300)
        cluster.kill_node(2)
        assert [attempt.status for attempt in client.wait_batch(batch.id, 600).attempts] == expected
        assert "was lost" in server.output
        eventually(lambda: len(client.devices()) == 2)


def test_a_study_runs_on_a_node_with_its_records_in_postgresql(start_server, problem, postgresql, serve_api, tmp_path):
    endpoint = serve_api("openai")
    (scratch := tmp_path / "node").mkdir()
    node = {"env": {"CUDA_VISIBLE_DEVICES": "", "OPENAI_API_KEY": "", "TMPDIR": str(scratch)}, "num_cpus": CORES}
    env = model_env(endpoint) | {"KERNELLOOP_DATABASE_URL": postgresql.new_database()}
    endpoint.script, body = [RIGHT_REPLY], study_request() | {"only": ["First"]}
    with serving_on(start_server, problem, node, env=env) as (_, server, client):
        study = server.http.post("/v1/workloads", json=body).json()["id"]
        eventually(lambda: [*scratch.glob("kernelloop-*/workload")])
        server.http.get(f"/v1/workloads/{study}", params={"wait": 190})
        ended = client.studies.get(study)
        assert (ended.result, len(endpoint.requests)) == ("faster", 1), ended.progress
        assert not package_fault(server, study, tmp_path) and not [*scratch.glob("kernelloop-*/workload")]


@pytest.mark.nvcc
def test_a_cpu_node_builds_for_a_gpu_node_that_shares_no_disk(start_server, problem, tmp_path):
    shutil.copy(Path(__file__).parents[2] / "support" / "pynvml_with_one_gpu.py", tmp_path / "pynvml.py")
    own = {"PYTHONPATH": str(tmp_path), "KERNELLOOP_CACHE": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": "0"}
    with serving_on(start_server, problem, {}, {"num_cpus": 0, "num_gpus": 1, "env": own}) as (_, _, client):
        verdict = client.judge("relu", CUDA, Options(stop_after="build"), Details(hardware="H100")).verdict
        assert (verdict.status, [build.cached for build in verdict.builds]) == ("built", [True]), verdict.feedback
        assert (
            client.judge("relu", CUDA.replace("fmaxf", "fmaxx"), details=Details(hardware="H100")).status
            == "compile_error"
        )
        with pytest.raises(Refused, match="Make-believe H100"):
            client.submit("relu", CUDA, details=Details(hardware="A100"))


@pytest.mark.gpu
def test_ray_runs_a_cuda_attempt_on_a_gpu(start_server, problem, tmp_path):
    gpu_node = {"num_cpus": 0, "num_gpus": 1, "env": {"KERNELLOOP_CACHE": str(tmp_path / "cache")}}
    with serving_on(start_server, problem, {}, gpu_node) as (_, _, client):
        verdict = client.judge("relu", CUDA, Options(device="cuda")).verdict
    assert verdict.status == "correct", verdict.feedback
    assert verdict.environment.device == "cuda:0" and verdict.builds[0].cached
