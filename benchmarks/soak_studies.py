"""The part of `soak.py` that puts studies with known outcomes through a server, and kills it or its worker meanwhile.

Each study is struck at two stages, which go round so that every stage meets both kills. It must end with a package that
works or with its true outcome. No answered request to its model may be made again. One that the server's death cuts off
has no reply, so it is on the run's record as lost, and is counted apart.
"""

import collections
import contextlib
import itertools
import random
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
from scripted_endpoint import Endpoint
from service_harness import Served
from tiny_studies import RIGHT_REPLY, WRONG_REPLY, model_env, package_fault, study_request

KINDS = {"gains": (14, "faster"), "wrong kernels": (2, "no gain"), "bad key": (2, "failed"), "raises": (2, "failed")}
"""Each has its share in twenty, and its result."""
STAGES = {
    "queued": "starting",
    "profile": "profiling",
    "self-check": "testing",
    "model's reply": "searching for a kernel for First",
    "judging": "searching for a kernel for First",
    "first race": "measuring the whole workload with the kernel for First",
    "second search": "searching for a kernel for Second",
    "second race": "measuring the whole workload with the kernel for Second",
    "confirmation": "measuring the package",
}
"""Each with the start of the study's step."""
_SIDE_BY_SIDE, _REPLY_SECONDS, _PATIENCE_SECONDS = 2, 1.5, 900


class StudySoak:
    def __init__(self, server, endpoint, kinds, folder):
        self._server, self._endpoint, self._kinds, self._folder = server, endpoint, kinds, folder
        self._killing, self._is_answering = threading.Lock(), set()
        self.requests, self.kills, self.lost_replies = collections.Counter(), collections.Counter(), 0
        endpoint.script = [self._answer]

    def study(self, number, strikes):
        """Returns its result, and what is wrong with it."""
        body = study_request(f"N{number}")
        body["search"]["model"] = f"openai/{number}"  # So the endpoint knows who asks.
        if self._kinds[number] == "raises":
            body["workload"]["source"] += "\nrun = lambda model: 1 / 0\n"
        study = self._call("POST", "", json=body, headers={"Idempotency-Key": str(number)})
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while study["state"] != "done" and time.monotonic() < deadline:
            if due := next((each for each in strikes if self._is_at(each[0], study, number)), None):
                strikes.remove(due)
                self._kill(*due)
            time.sleep(0.1)
            study = self._call("GET", f"/{study['id']}")
        result, fault = self._verdict(study, number)
        so_far = f"So far {self.kills.total()} kills, {self.lost_replies} replies cut off."
        print(f"Study {number} ({self._kinds[number]}): {result}, {self.requests[number]} requests. {so_far} {fault}")
        return result, fault

    def _is_at(self, stage, study, number):
        is_asking = number in self._is_answering
        is_right_moment = {"model's reply": is_asking, "judging": self.requests[number] and not is_asking}
        return study["progress"]["step"].startswith(STAGES[stage]) and is_right_moment.get(stage, True)

    def _kill(self, stage, victim):
        with self._killing, contextlib.suppress(psutil.Error):
            if victim == "server":
                self._server.stop(signal.SIGKILL)
                self._server.start()
            elif worker := self._server.worker:
                worker.kill()
            else:
                return
            self.kills[f"{victim} at {stage}"] += 1

    def _answer(self, handler):
        number = int(handler.body["model"])
        self.requests[number] += 1
        self._is_answering.add(number)
        time.sleep(_REPLY_SECONDS)
        reply = WRONG_REPLY if self._kinds[number] == "wrong kernels" else RIGHT_REPLY
        refusal = self._endpoint.answer(401, {"error": {"message": "Incorrect API key."}})
        with contextlib.suppress(OSError):
            (refusal if self._kinds[number] == "bad key" else self._endpoint.stream(self._endpoint.events(reply)))(
                handler
            )
        self._is_answering.discard(number)

    def _verdict(self, study, number):
        progress, kind = study["progress"], self._kinds[number]
        if (outcome := progress["outcome"]) is None:
            return "unfinished", f"It is still {progress['step']}."
        endings = {"refused": "failed", "error": "error", "stopped": "stopped", "unmeasured": "unmeasured"}
        result = endings.get(outcome["ending"]) or ("faster" if progress["end_to_end"] else "no gain")
        result = "gave up" if "never finished" in outcome["message"] else result
        # On a busy machine, or after too many kills, it may truly say that it could not tell.
        if result not in (KINDS[kind][1], "gave up", "unmeasured" * (kind == "gains")):
            return result, outcome["message"]
        if kind != "bad key" and (fault := self._request_fault(progress, number)):
            return result, fault
        if result != "faster":
            return result, ""
        (folder := self._folder / f"package{number}").mkdir()
        with self._killing:
            return result, package_fault(self._server, study["id"], folder, f"N{number}")

    def _request_fault(self, progress, number):
        entries = [
            entry["proposal"]
            for search in progress["searches"].values()
            for entry in self._call("GET", f"/{search['run']}/proposals", under="/v1/runs")["items"]
        ]
        answered = sum(each["reply"] is not None for each in entries)
        lost = sum(each["ticket"] is not None and each["reply"] is None for each in entries)
        self.lost_replies += lost
        if answered > 2 or self.requests[number] > answered + lost:
            return f"It made {self.requests[number]} requests, and has {answered} replies and {lost} lost on record."
        return ""

    def _call(self, method, path, under="/v1/workloads", **more):
        while True:
            with contextlib.suppress(httpx.TransportError):
                return self._server.http.request(method, under + path, **more).raise_for_status().json()
            time.sleep(0.3)


def soak_studies(count, seed):
    """Prints what happened, and returns whether all was well."""
    chance, start = random.Random(seed), time.monotonic()
    twenty = [kind for kind, (share, _) in KINDS.items() for _ in range(share)]
    kinds = [*itertools.islice(itertools.cycle(chance.sample(twenty, len(twenty))), count)]
    pairs = [*itertools.product(STAGES, ("server", "worker"))]
    every = itertools.cycle(chance.sample(pairs, len(pairs)))
    early = itertools.cycle([pair for pair in pairs if pair[0] in ("queued", "profile")])
    strikes = [[*itertools.islice(every if kind == "gains" else early, 2)] for kind in kinds]
    with tempfile.TemporaryDirectory() as name, Endpoint("openai") as endpoint:
        threading.Thread(target=endpoint.serve_forever, daemon=True).start()
        with contextlib.closing(Served(Path(name, "home"), env=model_env(endpoint))) as server:
            soak = StudySoak(server, endpoint, kinds, Path(name))
            with ThreadPoolExecutor(_SIDE_BY_SIDE) as pool:
                ended = [*pool.map(soak.study, range(count), strikes)]
        endpoint.shutdown()
    wrong = sum(bool(fault) for _, fault in ended)
    print(f"{soak.kills.total()} kills: {dict(sorted(soak.kills.items()))}")
    print(f"Requests to the model: {soak.requests.total()}, of which the server's death cut off {soak.lost_replies}")
    results = dict(collections.Counter(result for result, _ in ended))
    print(f"{count} studies in {time.monotonic() - start:.0f} s: {wrong} wrong. Results: {results}")
    return not wrong
