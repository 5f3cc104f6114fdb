import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.sandbox.options import Options
from kernelloop.service.app.changes import Changes
from kernelloop.service.app.core import Service
from kernelloop.service.app.direct import DirectGateway
from kernelloop.service.records.attempts import Details, Submission
from kernelloop.service.records.common import OWNER, Caller
from kernelloop.service.store import queue
from kernelloop.service.store.db import schema
from kernelloop.service.store.db.database import Database
from kernelloop.service.worker.recovery import MAX_LOSSES, recover_abandoned
from kernelloop.service.worker.warm_problems import MOST_OVERTAKINGS, WarmProblems
from service_doubles import A100, H100, WRONG, IdleWorker, claim, correct, finish
from sqlalchemy import event, func, select, update

from kernelloop.errors import NotFound, Refused, Unavailable


def acting_as(gateway, name, role="submit"):
    return DirectGateway(gateway.service, Caller(name=name, role=role))


def batch_of(count, **fields):
    return [Submission(problem="relu", source=f"x = {number}", **fields) for number in range(count)]


def claim_all(gateway, **where):
    return [job.id for job in iter(lambda: claim(gateway, **where), None)]


def expire_leases(database):
    with database.write() as connection:
        connection.execute(update(schema.jobs).values(lease_until=time.time() - 1))


def row_counts(database):
    with database.read() as connection:
        tables = (schema.attempts, schema.sources, schema.jobs, schema.labels, schema.idempotency_keys)
        return [connection.scalar(select(func.count()).select_from(table)) for table in tables]


def test_each_job_is_claimed_once_by_workers_with_their_own_connections(gateway, database_url):
    sent = [attempt.id for attempt in gateway.submit_batch(batch_of(120)).attempts]
    rivals = [DirectGateway(Service(Database(database_url), IdleWorker(), Changes()), OWNER) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        claimed = [job for jobs in pool.map(claim_all, rivals) for job in jobs]
    for rival in rivals:
        rival.service.database.close()
    assert sorted(claimed) == sent


def test_a_silent_workers_job_runs_again_and_its_late_result_is_refused(gateway, database):
    attempt = gateway.submit("relu", "pass")
    first = claim(gateway)
    assert recover_abandoned(database) == []
    expire_leases(database)
    assert recover_abandoned(database) == [attempt.id]
    second = claim(gateway)
    with database.write() as connection:
        assert queue.renew(connection, [first]) == set()
    assert not finish(gateway, first, WRONG)
    assert finish(gateway, second, correct())
    assert not finish(gateway, second, WRONG)
    assert gateway.get(attempt.id).verdict == correct()


def test_a_heartbeat_keeps_the_lease(gateway, database):
    gateway.submit("relu", "pass")
    job = claim(gateway)
    expire_leases(database)
    with database.write() as connection:
        assert queue.renew(connection, [job]) == {job.lease}
    assert recover_abandoned(database) == []


def test_a_job_that_keeps_killing_workers_ends_as_infra_error(gateway, database):
    attempt = gateway.submit("relu", "pass")
    for _ in range(MAX_LOSSES):
        assert claim(gateway).id == attempt.id
        expire_leases(database)
        recover_abandoned(database)
    ended = gateway.get(attempt.id)
    assert (ended.state, ended.status, ended.code) == ("done", "infra_error", "worker_lost")


def test_tokens_take_turns_and_priority_goes_first(gateway):
    trainer, engineer = acting_as(gateway, "trainer"), acting_as(gateway, "engineer")
    trainer.submit_batch(batch_of(30))
    for _ in range(10):
        finish(gateway, claim(gateway), WRONG)
    for number in range(3):
        engineer.submit("relu", f"y = {number}")
    last = engineer.submit("relu", "last", details=Details(priority=-1))
    first = trainer.submit("relu", "first", details=Details(priority=1))
    order = claim_all(gateway)
    assert (order[0], order[-1]) == (first.id, last.id)
    assert [gateway.summary(each).submitter for each in order[1:8]] == ["trainer", "engineer"] * 3 + ["trainer"]


@pytest.fixture
def send(gateway, problem):
    """Submits an attempt at each of the problems a, b and c that is named."""
    for name in "abc":
        gateway.add_problem(problem_from_source(name, f"{problem.source}\n{name} = 1"))

    def send(who, names, **fields):
        batch = [Submission(problem=name, source=f"{who} = {at}", **fields) for at, name in enumerate(names)]
        return acting_as(gateway, who).submit_batch(batch).attempts

    return send


def served(gateway):
    """The attempts in the order in which a worker with one slot does them."""
    warm, order = WarmProblems(), []
    while job := claim(gateway, warm=warm.preferred()):
        warm.claimed(job)
        finish(gateway, job, WRONG)
        warm.ended(job)
        order.append(gateway.summary(job.id))
    return order


def test_a_problems_attempts_are_kept_together_and_in_order(gateway, send):
    sent = send("trainer", "abcabcabc")
    assert [each.id for each in served(gateway)] == [each.id for each in sorted(sent, key=lambda each: each.problem)]


def test_a_warm_problem_costs_no_other_submitter_a_turn_and_passes_no_priority(gateway, send):
    send("trainer", "abaaab")
    send("engineer", "ccc")
    send("trainer", "a", priority=-1, fresh=True)
    assert "".join(each.problem for each in served(gateway)) == "acacacabba"


def test_a_stream_at_one_problem_does_not_starve_its_submitters_other_attempts(gateway, send):
    send("trainer", "ab" + "a" * 12)
    send("engineer", "c" * 14)
    own = [each.problem for each in served(gateway) if each.submitter == "trainer"]
    assert own.index("b") == 1 + MOST_OVERTAKINGS


def test_workers_that_prefer_problems_claim_each_job_once(gateway, database_url, send):
    sent = send("trainer", "abc" * 20)
    rivals = [DirectGateway(Service(Database(database_url), IdleWorker(), Changes()), OWNER) for _ in range(4)]
    wishes = [queue.Preference([sent[place].problem_id]) for place in (0, 1, 2, 2)]
    with ThreadPoolExecutor(4) as pool:
        claimed = [job for jobs in pool.map(lambda x, warm: claim_all(x, warm=warm), rivals, wishes) for job in jobs]
    for rival in rivals:
        rival.service.database.close()
    assert sorted(claimed + claim_all(gateway)) == [each.id for each in sent]


def test_jobs_go_to_their_kind_and_model_of_device(gateway):
    on_a100 = gateway.submit("relu", "pass", details=Details(hardware="a100"))
    anywhere = gateway.submit("relu", "pass")
    on_cpu = gateway.submit("relu", "pass", Options(device="cpu"))
    assert claim_all(gateway, models=[H100]) == [anywhere.id]
    assert claim_all(gateway, models=[A100]) == [on_a100.id]
    assert claim_all(gateway, lane="cpu", models=[]) == [on_cpu.id]


@pytest.mark.parametrize(
    ("device", "hardware", "code"),
    [("cuda:7", None, "no_such_device"), ("auto", "B200", "no_such_device"), ("cuda", "NVIDIA", "ambiguous_hardware")],
)
def test_a_device_that_nobody_has_is_refused(gateway, device, hardware, code):
    with pytest.raises(Refused, match="H100") as refusal:
        gateway.submit("relu", "pass", Options(device=device), Details(hardware=hardware))
    assert refusal.value.code == code


def test_cancelling_ends_queued_and_running_attempts_and_spares_finished_ones(gateway):
    batch = gateway.submit_batch(batch_of(3))
    finish(gateway, claim(gateway), correct())
    running = claim(gateway)
    with pytest.raises(Refused, match="admin"):
        acting_as(gateway, "other").cancel_batch(batch.id)
    ended = gateway.cancel_batch(batch.id)
    assert ended.state == "done"
    assert [(each.status, each.code) for each in ended.attempts[1:]] == [("infra_error", "cancelled")] * 2
    assert gateway.cancel(ended.attempts[0].id).status == "correct"
    assert not finish(gateway, running, correct())


def test_an_idempotency_key_makes_one_attempt_even_in_a_race(gateway):
    with ThreadPoolExecutor(6) as pool:
        ids = set(pool.map(lambda _: gateway.submit("relu", "pass", key="k").id, range(12)))
    assert ids == {attempt.id for attempt in gateway.attempts().items} and len(ids) == 1
    assert acting_as(gateway, "other").submit("relu", "pass", key="k").id not in ids
    with pytest.raises(Refused, match="another request"):
        gateway.submit("relu", "x = 1", key="k")
    assert gateway.submit_batch(batch_of(2), key="b") == gateway.submit_batch(batch_of(2), key="b")


@pytest.mark.parametrize("bad", [{"problem": "nothing"}, {"parent": "nobody"}])
def test_a_batch_is_stored_whole_or_not_at_all(gateway, database, bad):
    with pytest.raises(NotFound):
        gateway.submit_batch([*batch_of(3), Submission(**{"problem": "relu", "source": "pass"} | bad)])
    assert not any(row_counts(database))


def test_a_full_queue_refuses_until_there_is_room(gateway, database):
    small = DirectGateway(Service(database, IdleWorker(), Changes(), max_queue=2), OWNER)
    kept = small.submit("relu", "pass", key="k")
    small.submit("relu", "pass")
    with pytest.raises(Refused) as refusal:
        small.submit("relu", "pass")
    assert (refusal.value.status, refusal.value.code) == (429, "queue_full") and refusal.value.retry_after
    assert small.submit("relu", "pass", key="k").id == kept.id
    claim(gateway)
    assert small.submit("relu", "pass").state == "queued"


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_full_disk_gives_a_clear_error_and_no_half_written_attempt(gateway, database):
    gateway.submit("relu", "pass")
    before = row_counts(database)

    def no_more_pages(connection, *_):
        connection.execute("PRAGMA max_page_count = 1")  # SQLite takes this as "no larger than now".

    event.listen(database.engine, "checkout", no_more_pages)
    labels = {f"key{number}": "x" * 200 for number in range(32)}
    with pytest.raises(Unavailable, match="disk is full"):
        gateway.submit("relu", "x = 1", details=Details(labels=labels), key="k")
    assert row_counts(database) == before
    event.remove(database.engine, "checkout", no_more_pages)
    database.engine.dispose()
    assert gateway.submit("relu", "x = 1", details=Details(labels=labels), key="k").state == "queued"
