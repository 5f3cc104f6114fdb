"""Whatever is killed, each acknowledged attempt ends with exactly one verdict, and the right one.

`KERNELLOOP_TEST_ATTEMPTS=300` gives the long form.
"""

import collections
import contextlib
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from kernelloop.sandbox.options import Options
from kernelloop.service.client.gateway import Client
from kernelloop.service.store.db import schema
from service_harness import TOKEN, candidate, eventually
from sqlalchemy import func, select

from kernelloop.errors import Unavailable

ATTEMPTS = int(os.environ.get("KERNELLOOP_TEST_ATTEMPTS", "12"))
KINDS = {"correct": "x.clamp(min=0) + 1", "incorrect": "x + 1", "runtime_error": "x.nothing()"}


class Saboteur:
    """It kills only what descends from the test's own server."""

    def __init__(self, server, postgresql, chance):
        self.server, self.postgresql, self.chance = server, postgresql, chance
        self.done = collections.Counter()

    def faults(self):
        kinds = [self.server_alone, self.worker, self.sandboxed_process]
        kinds += [self.database] * bool(self.postgresql) + [self.whole_machine] * (ATTEMPTS > 50)
        while True:
            yield from self.chance.sample(kinds, len(kinds))

    def server_alone(self):
        self.server.stop(signal.SIGKILL)
        self.server.start()

    def whole_machine(self):
        family = psutil.Process(self.server.process.pid).children(recursive=True)
        self._kill(*family)
        self.server_alone()

    def worker(self):
        self._kill(eventually(lambda: self.server.worker))

    def sandboxed_process(self):
        """A runner, a judge, or a process that starts or watches them."""
        self._kill(self.chance.choice(eventually(lambda: self.server.worker.children(recursive=True))))

    def database(self):
        self.postgresql.crash()
        time.sleep(self.chance.uniform(0, 2))
        self.postgresql.start()

    @staticmethod
    def _kill(*processes):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def stored_verdicts(database):
    with contextlib.suppress(Unavailable), database.read() as connection:
        return connection.scalar(select(func.count()).select_from(schema.verdicts))
    return 0


def test_nothing_is_lost_doubled_or_misjudged(start_server, database, database_url, problem, request):
    chance = random.Random(int(os.environ.get("KERNELLOOP_TEST_SEED", "8")))
    server = start_server(env={"KERNELLOOP_DATABASE_URL": database_url, "CUDA_VISIBLE_DEVICES": ""})
    saboteur = Saboteur(server, None if database.is_sqlite else request.getfixturevalue("postgresql"), chance)
    expected = [chance.choice(list(KINDS)) for _ in range(ATTEMPTS)]

    with Client(server.url, TOKEN, patience=300) as client, ThreadPoolExecutor(6) as pool:
        client.add_problem(problem)

        def judge(number):
            return client.judge("relu", candidate(KINDS[expected[number]], number), Options(stop_after="check"))

        pending, due = [pool.submit(judge, number) for number in range(ATTEMPTS)], 1
        for fault in saboteur.faults():
            if due > ATTEMPTS - 4:
                break
            eventually(lambda due=due: stored_verdicts(database) >= due, 600)
            time.sleep(chance.uniform(0, 0.3))
            fault()
            saboteur.done[fault.__name__] += 1
            due += chance.randint(2, 16) if ATTEMPTS > 50 else 2
        judged = [future.result() for future in pending]
        print(f"faults: {dict(saboteur.done)}")
        assert len(saboteur.done) >= (3 if database.is_sqlite else 4)
        assert [each.status for each in judged] == expected, [
            each.verdict.feedback for each, status in zip(judged, expected, strict=True) if each.status != status
        ]
        assert [client.get(each.id).verdict for each in judged] == [each.verdict for each in judged]
        assert len(client.attempts(limit=1000).items) == stored_verdicts(database) == ATTEMPTS
        assert server.http.get("/v1/queue").json() == {"queued": 0, "running": 0}
