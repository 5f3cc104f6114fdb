"""Studies that a real server carries out, while it and its worker are killed."""

import signal
import threading
import time

from kernelloop.sandbox.options import Options
from kernelloop.service.client.gateway import Client
from scripted_endpoint import KEY
from service_harness import TOKEN, candidate, eventually
from tiny_studies import RIGHT_REPLY, model_env, package_fault, study_request, workload_source


def test_a_study_outlives_its_worker_and_its_server_and_pays_for_each_reply_once(start_server, serve_api, tmp_path):
    endpoint, worker_is_dead = serve_api("openai"), threading.Event()
    reply, refusal = endpoint.stream(endpoint.events(RIGHT_REPLY)), endpoint.answer(401, {"error": {"message": "No."}})
    endpoint.script = [lambda handler: worker_is_dead.wait(90) and reply(handler), refusal, reply]
    server = start_server(env=model_env(endpoint))
    study_id = server.http.post("/v1/workloads", json=study_request()).json()["id"]
    with Client(server.url, TOKEN) as client:

        def once(reached):
            return eventually(lambda: reached(study := client.studies.get(study_id)) and study, 300)

        eventually(lambda: endpoint.requests, 300)
        server.worker.kill()
        worker_is_dead.set()
        before = once(lambda study: study.progress.cut_short or study.state == "done").progress
        assert before.kept and "401" in before.cut_short[0].reason, before
        server.stop(signal.SIGKILL)
        server.start()
        # The key was refused for the second target, and that is asked again only when someone says so.
        study = once(lambda study: study.state == "done")
        assert (study.result, study.can_resume, len(endpoint.requests)) == ("faster", True, 2)
        assert server.http.post(f"/v1/workloads/{study_id}/resume").json()["state"] == "running"
        study = once(lambda study: study.state == "done")
        assert {each.target for each in study.progress.kept} == {"First", "Second"}, study.progress
        assert study.progress.decisions[0] == before.decisions[0] and not study.can_resume
        runs = client.runs.page().items
        assert [(x.study, x.hosted, x.settings.model, x.settings.rounds) for x in runs] == 2 * [
            (study_id, True, "openai/scripted", 1)
        ]
    assert len(endpoint.requests) == 3 and not package_fault(server, study_id, tmp_path)
    assert not any(KEY.encode() in path.read_bytes() for path in server.home.rglob("*") if path.is_file())


ENDLESS_COMPILING = """
@torch.compiler.assume_constant_result
def endless():
    time.sleep(3600)

First.forward = lambda self, x: x * 2 if not torch.compiler.is_compiling() else endless()
"""


def test_attempts_are_judged_while_a_study_compiles_and_a_stop_ends_it(server):
    workload = {"name": "endless", "source": workload_source() + ENDLESS_COMPILING}
    study_id = server.http.post("/v1/workloads", json={"workload": workload, "optimize": True}).json()["id"]
    with Client(server.url, TOKEN) as client:
        eventually(lambda: client.studies.get(study_id).progress.step.startswith("compiling"), 300)
        start = time.monotonic()
        assert client.judge("relu", candidate(note=start), Options(stop_after="check")).status == "correct"
        assert client.studies.stop(study_id).progress.step.startswith("compiling")
        eventually(lambda: client.studies.get(study_id).result == "stopped")
