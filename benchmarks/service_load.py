"""Measures the service apart from judging: taking attempts in, reading them as they pile up, and handing them out.

    python benchmarks/service_load.py [--postgresql] [--only submit|scale|dispatch]

Each figure stands beside a baseline from the same run. CPU times mean something on a busy machine too; rates do not.
"""

import argparse
import collections
import contextlib
import http.client
import itertools
import json
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from sqlalchemy import bindparam, delete, insert, update

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))

from kernelloop.problems.source.catalog import builtin_problem, problem_from_source, starters
from kernelloop.service.app.changes import Changes
from kernelloop.service.app.core import Service
from kernelloop.service.app.direct import DirectGateway
from kernelloop.service.records.attempts import AttemptFilter, Submission
from kernelloop.service.records.common import OWNER, DeviceState
from kernelloop.service.store import queue
from kernelloop.service.store.db import schema
from kernelloop.service.store.db.database import Database
from kernelloop.service.worker.worker import Worker
from service_doubles import H100, IdleWorker, ScriptedPool, correct
from service_harness import PROBLEM, PostgreSQL, Served

KERNEL = starters(builtin_problem("gibbs"))[0].source
CLIENTS = 64


def submit_rate(new_database, seconds):
    """Distinct kernels, each with a label, an idempotency key and a stored token, to a server whose queue is paused."""
    env = {"KERNELLOOP_DATABASE_URL": new_database()}
    with (
        tempfile.TemporaryDirectory() as home,
        contextlib.closing(Served(home, "--slots", "0", "--rate", "1e6", env=env)) as server,
    ):
        server.http.post("/v1/problems", json={"name": "relu", "source": PROBLEM}).raise_for_status()
        token = server.command("tokens", "create", "trainer").stdout.strip()
        headers, numbers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}, itertools.count()

        def submission():
            number = next(numbers)
            body = {"problem": "relu", "source": f"{KERNEL}# {number}\n", "labels": {"step": str(number // 64)}}
            return "POST", "/v1/attempts", json.dumps(body), headers | {"Idempotency-Key": str(number)}

        _load(server, "baseline, GET /v1/whoami", lambda: ("GET", "/v1/whoami", None, headers), seconds / 3)
        accepted = _load(server, f"POST /v1/attempts, {len(KERNEL)} bytes of source", submission, seconds)[202]
        print(f"  acknowledged {accepted}, stored {server.http.get('/v1/queue').json()['queued']}")


def _load(server, name, make_request, seconds):
    def client(_):
        replies = []
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            while (sent := time.monotonic()) < began + seconds:
                connection.request(*make_request())
                reply = connection.getresponse()
                reply.read()
                replies.append((reply.status, time.monotonic() - sent))
        return replies

    process = psutil.Process(server.process.pid)
    began, cpu_before = time.monotonic(), sum(process.cpu_times()[:2])
    with ThreadPoolExecutor(CLIENTS) as pool:
        replies = list(itertools.chain.from_iterable(pool.map(client, range(CLIENTS))))
    wall, cpu = time.monotonic() - began, sum(process.cpu_times()[:2]) - cpu_before
    statuses, cuts = (
        collections.Counter(status for status, _ in replies),
        statistics.quantiles([t for _, t in replies], n=100),
    )
    print(
        f"  {name}: {len(replies) / wall:.0f}/s, server CPU {cpu / len(replies) * 1e3:.2f} ms each, "
        f"latency median {cuts[49] * 1e3:.0f} ms and p99 {cuts[98] * 1e3:.0f} ms, statuses {dict(statuses)}"
    )
    return statuses


def scaling(new_database):
    """The two databases take turns, so that a busy machine slows both alike."""
    small, large = (_operations(_filled(new_database(), count)) for count in (10_000, 100_000))
    compare(small, large)


def compare(small, large):
    print(f"  {'ms, median of 51':24}{'10,000':>8}{'100,000':>8}{'ratio':>7}   the same in this process's CPU time")
    for name in small:
        rounds = [(*_timed(small[name]), *_timed(large[name])) for _ in range(51)]
        wall, cpu, more_wall, more_cpu = (statistics.median(column) * 1e3 for column in zip(*rounds, strict=True))
        pairs = (f"{few:8.2f}{many:8.2f}{many / few:7.2f}" for few, many in ((wall, more_wall), (cpu, more_cpu)))
        print(f"  {name:24}{''.join(pairs)}", flush=True)


def _timed(operation):
    wall, cpu = time.perf_counter(), time.thread_time()
    operation()
    return time.perf_counter() - wall, time.thread_time() - cpu


def _gateway(url):
    return DirectGateway(Service(Database(url), IdleWorker(), Changes(), max_queue=10**6), OWNER)


def _filled(url, count):
    """50 problems, 4 tokens, batches of 500. The oldest 70% have verdicts, and the rest wait."""
    gateway, chance = _gateway(url), random.Random(1)
    database = gateway.service.database
    names = [gateway.add_problem(problem_from_source(f"p{n}", f"{PROBLEM}# {n}\n")).name for n in range(50)]
    for start in range(0, count, 500):
        sender = DirectGateway(gateway.service, OWNER.model_copy(update={"name": f"token{start // 500 % 4}"}))
        labels = {"step": str(start // 500), "job": "train"}
        sent = [Submission(problem=chance.choice(names), source=f"x = {start + n}", labels=labels) for n in range(500)]
        batch = sender.submit_batch(sent)
        if start < count * 0.7:
            _give_verdicts(database, batch.attempts, chance)
    with database.write() as connection:
        if not database.is_sqlite:
            connection.exec_driver_sql("ANALYZE")  # As autovacuum would have done over the hours that this stands for.
    return gateway


def _give_verdicts(database, sent, chance):
    """In bulk, and only what lists read. `dispatch` measures the real way."""
    statuses = chance.choices(["correct", "incorrect", "compile_error", "timeout"], [40, 30, 28, 2], k=len(sent))
    common = {"hardware": H100, "finished_at": time.time()}
    rows = [{"of": each.id, "status": status, **common} for each, status in zip(sent, statuses, strict=True)]
    tags = [{"attempt": each.id, "tag": "shared-memory", "line": 1, "text": ""} for each in sent[::5]]
    with database.write() as connection:
        connection.execute(update(schema.attempts).where(schema.attempts.c.id == bindparam("of")), rows)
        connection.execute(insert(schema.techniques), tags)
        connection.execute(delete(schema.jobs).where(schema.jobs.c.id <= sent[-1].id))


def _operations(gateway):
    def listing(cursor=None, **where):
        def read():
            assert len(gateway.attempts(AttemptFilter(**where), cursor=cursor).items) == 50

        return read

    def claim():
        with gateway.service.database.write() as connection:
            assert queue.claim(connection, "worker", queue.SHARED_POOL, "cuda", [H100])

    old = gateway.attempts(AttemptFilter(label=["step=2"])).items[0]
    return {
        "list": listing(),
        "list, far back": listing(old.id),
        "by problem": listing(problem="p7"),
        "by a common status": listing(status="correct"),
        "by a rare status": listing(status="timeout"),
        "by problem and status": listing(problem="p7", status="correct"),
        "by state, queued": listing(state="queued"),
        "by state, done": listing(state="done"),
        "by hardware": listing(hardware=H100),
        "by tag": listing(tag="shared-memory"),
        "by tag and status": listing(tag="shared-memory", status="correct"),
        "by label": listing(label=["step=2"]),
        "by label and status": listing(label=["job=train"], status="correct"),
        "by two labels": listing(label=["job=train", "step=2"]),
        "by batch": listing(batch=old.batch),
        "by token": listing(submitter="token1"),
        "claim a job": claim,
        "submit": lambda: gateway.submit("p7", "pass"),
    }


def dispatch(new_database):
    """One worker and devices that need no time: claiming, four stages, tags and a 6 KB verdict for each attempt."""
    verdict = correct().model_copy(update={"output": "x" * 6000})

    class Instant(ScriptedPool):
        shares_fate = False

        def evaluate(self, assignment, source, cancel, on_stage):
            for stage in ("build", "wait", "check", "time"):
                on_stage(stage)
            return verdict

    for gpus in (1, 1000):
        gateway, pool, count = _gateway(new_database()), Instant(None), 3000
        pool.present = [DeviceState(node=f"n{n}", name="cuda:0", kind="cuda", hardware=H100) for n in range(gpus)]
        for start in range(0, count, 1000):
            gateway.submit_batch([Submission(problem="gibbs", source=f"{KERNEL}# {start + n}") for n in range(1000)])
        began, cpu_before = time.monotonic(), time.process_time()
        with contextlib.closing(Worker(gateway.service.database, pool, lambda _: None, shared=True)):
            while any(dict(gateway.queue_state()).values()):
                time.sleep(0.2)
        wall, cpu = time.monotonic() - began, time.process_time() - cpu_before
        print(f"  {gpus} GPUs: {count / wall:.0f} verdicts/s, worker CPU {cpu / count * 1e3:.1f} ms each")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--postgresql", action="store_true", help="on a temporary cluster, in place of SQLite")
    parser.add_argument("--only", choices=["submit", "scale", "dispatch"])
    parser.add_argument("--seconds", type=float, default=20, help="of submitting")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder, numbers = stack.enter_context(tempfile.TemporaryDirectory()), itertools.count()
        os.environ["KERNELLOOP_HOME"] = folder
        cluster = stack.enter_context(contextlib.closing(PostgreSQL())) if arguments.postgresql else None
        new_database = cluster.new_database if cluster else lambda: f"sqlite:///{folder}/{next(numbers)}.db"
        parts = {"submit": lambda new: submit_rate(new, arguments.seconds), "scale": scaling, "dispatch": dispatch}
        for name in [arguments.only] if arguments.only else parts:
            print(f"{name}: {len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f} before", flush=True)
            parts[name](new_database)


if __name__ == "__main__":
    main()
