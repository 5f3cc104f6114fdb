"""Data files are stored once, belong to whoever sent them, and go when nothing needs them."""

import contextlib
import hashlib
import random
import shutil
import sqlite3
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from kernelloop.agent.ledger import Outcome
from kernelloop.agent.settings import RunSettings
from kernelloop.optimizer.records import Decision, StudyProgress, StudySettings
from kernelloop.problems.blobs import Blob
from kernelloop.problems.source.catalog import resolve_problem
from kernelloop.problems.spec import Problem
from kernelloop.sandbox.options import Options
from kernelloop.service.app.direct import DirectGateway
from kernelloop.service.library.exporting import files_of
from kernelloop.service.library.local import LocalGateway
from kernelloop.service.records.attempts import Details
from kernelloop.service.records.common import Caller
from kernelloop.service.store import blobs
from kernelloop.service.store.db import schema
from service_doubles import WRONG, ScriptedPool, claim, correct, finish, judged, propose
from service_harness import PROBLEM
from sqlalchemy import func, select

from kernelloop.errors import InfraError, NotFound, ProblemError, Refused

WEIGHTS = random.Random(0).randbytes(5000)
DIGEST = hashlib.sha256(WEIGHTS).hexdigest()
DONE = Outcome(ending="exhausted", message="")


def weighted(name="mine", note="", weights=WEIGHTS, form="kernelbench"):
    return Problem(name=name, format=form, files={"problem.py": f"{PROBLEM}# {note}".encode(), "model.pt": weights})


def user(gateway, name, role="submit"):
    return DirectGateway(gateway.service, Caller(name=name, role=role))


def stored(gateway):
    return sorted(path.read_bytes() for path in gateway.service.database.blobs.root.iterdir())


def row_counts(database):
    with database.read() as connection:
        return {x.name: connection.scalar(select(func.count()).select_from(x)) for x in schema.metadata.sorted_tables}


def finished_study(gateway, workload, weights):
    """With one target, whose run has a winner."""
    study = gateway.studies.create(workload, StudySettings()).id
    target = gateway.problem_id(weighted(f"{workload}/Block", weights=weights, form="captured"))
    propose(gateway, run := gateway.runs.create(target, RunSettings()).id, 1, correct())
    gateway.studies.save(study, StudyProgress(run=run))
    gateway.runs.finish(run, DONE)
    decision = Decision(target="Block", class_name="Block", reason="", run=run, kept=True)
    gateway.studies.save(study, StudyProgress(decisions=[decision], outcome=DONE))
    return study, target


def test_a_large_file_is_stored_once_and_never_held_in_memory(gateway, tmp_path):
    with (tmp_path / "model.pt").open("wb") as file:
        file.truncate(size := 40 * 2**20)
    tracemalloc.start()
    for edit in range(3):
        (tmp_path / "work.py").write_text(f"def get_model(): 'model.pt'\ndef run(model): {edit}")
        assert gateway.add_problem(resolve_problem(str(tmp_path / "work.py"))).data_bytes == size
    gateway.problem("work@2").write_to(tmp_path / "copy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 4 and (tmp_path / "copy/model.pt").stat().st_size == size and len(stored(gateway)) == 1
    assert gateway.delete_problem("work@3").freed_bytes == 0 and gateway.problem_summary("work").version == 2
    assert gateway.delete_problem("work").freed_bytes == size and stored(gateway) == []


def test_only_its_owner_and_admins_read_a_problems_data_or_run_code_on_it(gateway):
    ann, bob = user(gateway, "ann"), user(gateway, "bob")
    ann.add_problem(weighted()), ann.add_problem(weighted("work", form="workload"))
    attempt = ann.submit("mine", "pass").id
    finish(gateway, claim(gateway), correct())
    assert ann.problem("mine").files["model.pt"] == gateway.problem("mine").files["model.pt"] == WEIGHTS
    seen = bob.problem("mine")
    assert seen.source.startswith(PROBLEM) and seen.digest == weighted().digest
    for route in (
        lambda: seen.files["model.pt"],
        lambda: files_of(bob, bob.get(attempt, source=True)),
        lambda: bob.submit("mine", "print(weights)"),
        lambda: bob.submit(seen, "print(weights)"),
        lambda: bob.verify(attempt),
        lambda: bob.request_audit("mine", Options()),
        lambda: bob.runs.create("mine", RunSettings()),
        lambda: bob.studies.create("work", StudySettings()),
        lambda: bob.add_problem(Problem(name="copy", files=seen.files)),
    ):
        with pytest.raises(Refused, match="belongs to another token"):
            route()
    with pytest.raises(ProblemError, match="other content"):
        bob.blobs.upload(Blob(lambda: [b"a guess"], 0, DIGEST))
    with pytest.raises(NotFound):
        bob.blobs.get(DIGEST)
    assert bob.submit(weighted(), "pass").state == "queued" and stored(gateway) == [WEIGHTS]  # He has the file too.
    ann.add_problem(weighted(), share=True)
    assert user(gateway, "eve", "read").problem("mine").files["model.pt"] == WEIGHTS


def test_deleting_a_workload_leaves_no_row_and_no_file(gateway, database):
    judged(gateway, correct())
    before, ann = row_counts(database), user(gateway, "ann")
    ann.add_problem(weighted("work", form="workload"))
    (first, target), (second, _) = finished_study(ann, "work", b"one"), finished_study(ann, "work", b"two")
    ann.request_audit(target, Options())
    with pytest.raises(Refused, match=f"study {first} rests on"):
        ann.delete_problem(target)
    assert str(ann.delete_study(second)) == "1 problem, 1 study, 1 run, 1 attempt"
    assert stored(gateway) == sorted([WEIGHTS, b"one"])
    assert ann.delete_problem("work", dry_run=True).problems == 2 and ann.studies.get(first)
    assert ann.delete_problem("work").freed_bytes == len(WEIGHTS) + 3
    assert row_counts(database) == before and stored(gateway) == []


def test_a_target_stays_while_another_study_has_it(gateway):
    gateway.add_problem(weighted("work", form="workload"))
    (first, target), (second, _) = finished_study(gateway, "work", b"same"), finished_study(gateway, "work", b"same")
    assert gateway.delete_study(first).problems == 0 and gateway.problem(target).files["model.pt"] == b"same"
    assert gateway.delete_study(second).runs == 2 and stored(gateway) == [WEIGHTS]


@pytest.mark.parametrize("work", ["kernel", "edit", "run", "resumed run", None])
def test_a_target_outlasts_its_study_if_someone_has_worked_on_it(gateway, work):
    gateway.add_problem(weighted("work", form="workload"))
    study, target = finished_study(gateway, "work", b"same")
    [winner] = gateway.attempts().items
    gateway.cancel(gateway.verify(winner.id).id)
    source = "x = 1" if work in ("kernel", "edit") else "pass"
    gateway.cancel(gateway.submit(target, source, details=Details(parent=None if work == "kernel" else winner.id)).id)
    if work == "run":
        gateway.runs.finish(gateway.runs.create(target, RunSettings()).id, DONE)
    if work == "resumed run":
        first, (study, _) = study, finished_study(gateway, "work", b"same")
        gateway.delete_study(first)
        assert gateway.runs.get(winner.run).study is None
        gateway.resume_run(winner.run).finish(DONE)
    assert gateway.delete_study(study).problems == (work is None)


def test_only_an_admin_deletes_the_work_of_others_and_nobody_what_is_going_on(gateway):
    ann, bob = user(gateway, "ann"), user(gateway, "bob")
    ann.add_problem(weighted(), share=True)
    attempt = bob.submit("mine", "pass").id
    for caller, words in ((bob, "another token's"), (ann, "work of bob"), (gateway, "still going on")):
        with pytest.raises(Refused, match=words):
            caller.delete_problem("mine")
    bob.cancel(attempt)
    assert gateway.delete_problem("mine").attempts == 1
    with pytest.raises(NotFound, match="built in"):
        gateway.delete_problem("gibbs")


def test_an_upload_outlives_a_deletion_until_its_claim_runs_out(gateway, database, monkeypatch):
    gateway.add_problem(weighted())
    user(gateway, "ann").blobs.keep(Blob.of(WEIGHTS))
    assert gateway.delete_problem("mine").freed_bytes == 0 and stored(gateway) == [WEIGHTS]
    monkeypatch.setattr(blobs, "CLAIM_SECONDS", -1)
    user(gateway, "ann").blobs.claim(DIGEST)
    assert blobs.collect(database) == len(WEIGHTS) and stored(gateway) == []


def test_a_file_is_never_freed_under_a_problem_that_is_being_added(gateway):
    def add_read_and_delete(number):
        own = user(gateway, f"user{number % 2}")
        for _ in range(12):
            own.add_problem(weighted(f"p{number}", note=number % 3))
            assert own.problem(f"p{number}").files["model.pt"] == WEIGHTS
            own.delete_problem(f"p{number}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_read_and_delete, range(4)))
    assert stored(gateway) == []


def test_a_damaged_or_missing_file_is_an_error_and_never_other_weights(gateway, database):
    gateway.add_problem(weighted())
    database.blobs.path(DIGEST).write_bytes(WEIGHTS[::-1])
    with pytest.raises(InfraError, match="damaged"):
        gateway.problem("mine").files["model.pt"]
    database.blobs.path(DIGEST).unlink()
    with pytest.raises(InfraError, match="restore it"):
        gateway.problem("mine").files["model.pt"]
    assert gateway.add_problem(weighted()).version == 1 and stored(gateway) == [WEIGHTS]


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_backup_of_the_database_and_its_folder_opens_elsewhere(gateway, database, tmp_path):
    gateway.add_problem(weighted())
    with contextlib.closing(sqlite3.connect(str(database))) as live:
        live.backup(sqlite3.connect(tmp_path / "backup.db"))
    shutil.copytree(f"{database}.blobs", tmp_path / "backup.db.blobs")
    gateway.delete_problem("mine")
    with LocalGateway(ScriptedPool(lambda *_: WRONG), f"sqlite:///{tmp_path}/backup.db") as restored:
        assert restored.problem("mine") == weighted() and restored.problem("mine").files["model.pt"] == WEIGHTS
