import time

import pytest
from kernelloop.agent.ledger import Outcome, Proposal
from kernelloop.agent.settings import RunSettings
from kernelloop.problems.source.catalog import builtin_problem, problem_from_source
from kernelloop.problems.spec import Problem
from kernelloop.sandbox.options import Options
from kernelloop.sandbox.verdict import Verdict
from kernelloop.service.records.attempts import AttemptFilter, Details
from kernelloop.service.store import attempts, tokens, upkeep
from kernelloop.service.store.db import schema
from service_doubles import A100, H100, WRONG, claim, correct, finish, judged
from service_harness import PROBLEM
from sqlalchemy import func, select

from kernelloop.errors import NotFound, Refused


def count(database, table):
    with database.read() as connection:
        return connection.scalar(select(func.count()).select_from(table))


def ids(gateway, **where):
    return [attempt.id for attempt in gateway.attempts(AttemptFilter(**where)).items]


def verify(gateway, attempt_id, verdict):
    gateway.verify(attempt_id)
    finish(gateway, claim(gateway), verdict)
    return gateway.get(attempt_id)


def test_registering_a_name_again_makes_a_version_and_old_attempts_keep_theirs(gateway, problem):
    old = gateway.submit("relu", "pass")
    changed = problem_from_source("relu", PROBLEM + "# changed\n")
    assert [gateway.add_problem(each).version for each in (problem, changed, changed, problem)] == [1, 2, 2, 3]
    assert gateway.problem("relu@2") == changed
    assert gateway.problem_summary(gateway.get(old.id).problem_id).version == 1
    assert [each.version for each in gateway.problems() if each.name == "relu"] == [3]


def test_equal_problems_are_stored_once_and_an_inline_one_takes_no_name(gateway, database, problem):
    for name in ("a", "a", "b"):
        gateway.submit(problem_from_source(name, PROBLEM), "pass")
    assert count(database, schema.problem_sources) == count(database, schema.sources) == 1
    gateway.submit(problem_from_source("relu", PROBLEM + "# other\n"), "pass")
    assert gateway.problem("relu") == problem
    assert gateway.problem(gateway.submit("gibbs", "pass").problem_id).files == builtin_problem("gibbs").files


def test_any_bytes_survive_storage(gateway):
    folder = Problem(name="é/ü", files={"problem.py": PROBLEM.encode(), "w/0": bytes(range(256)) * 5, "empty": b""})
    assert gateway.problem(gateway.add_problem(folder).id).files == folder.files
    verdict = Verdict(status="invalid", feedback="\0 ☃", output="\0")
    stored = gateway.get(judged(gateway, verdict, "a\0b ☃"), source=True)
    assert (stored.source, stored.verdict) == ("a\0b ☃", verdict)


def test_the_digest_is_that_of_the_text_that_is_judged(gateway):
    saved = ("x = 1\ny = 2\n", "\ufeffx = 1\r\ny = 2\r\n")
    assert len({gateway.submit("relu", source).digest for source in saved}) == 1


def test_pages_neither_skip_nor_repeat_while_attempts_arrive(gateway):
    sent = [gateway.submit("relu", "pass").id for _ in range(6)]
    pages = [gateway.attempts(limit=3)]
    gateway.submit("relu", "pass")
    pages.append(gateway.attempts(cursor=pages[0].next, limit=3))
    assert [item.id for page in pages for item in page.items] == sent[::-1] and pages[1].next is None


def test_filters(gateway):
    tiled = judged(gateway, correct(), "\n__shared__ float a[8];", details=Details(labels={"step": "1", "k": "a=b"}))
    wrong = judged(gateway, WRONG, details=Details(labels={"step": "1"}, parent=tiled, licence="MIT"))
    running, waiting = gateway.submit("gibbs", "x = 1").id, gateway.submit("relu", "x = 2")
    claim(gateway)
    assert ids(gateway, tag="shared-memory") == ids(gateway, hardware=H100) == [tiled]
    assert ids(gateway, label=["step=1"]) == ids(gateway, state="done") == [wrong, tiled]
    assert ids(gateway, label=["step=1", "k=a=b"], status="correct", tag="shared-memory") == [tiled]
    assert ids(gateway, parent=tiled) == ids(gateway, status="incorrect") == [wrong]
    assert ids(gateway, state="running") == ids(gateway, problem="gibbs") == [running]
    assert ids(gateway, state="queued") == ids(gateway, digest=waiting.digest) == [waiting.id]
    assert ids(gateway, problem=waiting.problem_id) == [waiting.id, wrong, tiled]
    assert ids(gateway, submitter="nobody") == []
    assert (gateway.get(tiled).techniques[0].line, gateway.get(wrong).licence) == (2, "MIT")


def test_only_comparable_attempts_are_ranked_together(gateway, database):
    slow, fast = judged(gateway, correct(2)), judged(gateway, correct(3))
    elsewhere = judged(gateway, correct(9, A100))
    resized = judged(gateway, correct(50), options=Options(sizes={"n": 1}))
    judged(gateway, correct(99), options=Options(seed=1))
    judged(gateway, WRONG)
    assert [each.id for each in gateway.leaderboard("relu")] == [elsewhere, fast, slow, resized]
    with database.read() as connection:
        assert {each.id for each in attempts.leaders(connection)} == {elsewhere, fast, resized}


def test_evidence_follows_verifications(gateway):
    attempt = judged(gateway, correct(3), options=Options(device="cuda:0"))
    assert gateway.get(attempt).evidence == "reproducible"
    outcomes = [correct(2.9), Verdict(status="infra_error", feedback=""), correct(3.5), correct(1.5), WRONG]
    levels = [verify(gateway, attempt, verdict).evidence for verdict in outcomes]
    assert levels == ["verified", "verified", "replicated", "reproducible", "reproducible"]
    assert [each.held for each in gateway.get(attempt).verifications] == [True, None, True, False, False]
    assert gateway.leaderboard("relu") == []


def test_a_kernel_that_was_wrong_in_a_verification_is_withdrawn_wherever_it_was_or_is_sent(gateway):
    first, second = judged(gateway, correct(3)), judged(gateway, correct(4, A100))
    renamed = gateway.submit(problem_from_source("other", PROBLEM), "pass").id
    finish(gateway, claim(gateway), correct())
    others = {judged(gateway, correct(), options=x) for x in (Options(precision="fp16"), Options(candidate_class="B"))}
    others.add(judged(gateway, correct(), "x = 1"))
    verify(gateway, first, WRONG)
    later = judged(gateway, correct(5))
    assert {gateway.get(each).doubt for each in (first, second, renamed, later)} == {"failed_again"}
    others.add(judged(gateway, correct(), options=Options(candidate_class="B")))
    assert {each.id for each in gateway.leaderboard("relu")} == others


@pytest.mark.parametrize(("status", "code"), [("timeout", "timeout"), ("runtime_error", "out_of_memory")])
def test_a_verification_that_met_a_limit_withdraws_only_its_own_attempt(gateway, status, code):
    hurried, patient = judged(gateway, correct(), options=Options(timeout=1)), judged(gateway, correct())
    assert verify(gateway, hurried, Verdict(status=status, code=code, feedback="")).doubt == "failed_again"
    later = judged(gateway, correct())
    assert {each.id for each in gateway.leaderboard("relu")} == {patient, later}


def test_a_verification_has_new_inputs_and_the_same_hardware(gateway):
    again = gateway.verify(judged(gateway, correct(hardware=A100), options=Options(seed=7, precision="fp16")))
    assert gateway.get(again.id).options == Options(device="cuda", precision="fp16")
    assert claim(gateway).place.hardware == A100
    with pytest.raises(Refused, match="no result"):
        gateway.verify(again.id)


@pytest.mark.parametrize(("source", "evidence"), [("pass", "verified"), ("x = 1", "reproducible")])
def test_a_confirmation_counts_as_evidence_only_for_the_same_source(gateway, problem, source, evidence):
    ledger, parent = gateway.start_run(problem, RunSettings()), None
    for number, (origin, text) in enumerate([("user", "pass"), ("confirmation", source)], 1):
        ledger.save(proposal := Proposal(number=number, origin=origin, label="", source=text, parent=parent))
        made = ledger.submit(proposal, Options())
        parent = parent or made
        finish(gateway, claim(gateway), correct())
    assert gateway.get(parent).evidence == evidence


def test_pruning_keeps_leaders_and_whatever_is_new_or_unfinished(gateway, database, problem):
    old = judged(gateway, WRONG, "old", details=Details(labels={"a": "b"}))
    judged(gateway, correct(2), "beaten")
    leader = judged(gateway, correct(3), "leader", details=Details(parent=old))
    verification = verify(gateway, leader, correct(3)).verifications[0].attempt
    ledger = gateway.start_run(problem, RunSettings())
    ledger.save(proposal := Proposal(number=1, origin="user", label="", source="in a run"))
    ledger.cancel(ledger.submit(proposal, Options()))
    ledger.finish(Outcome(ending="stopped", message=""))
    gateway.cancel(gateway.submit("relu", "keyed", key="k").id)
    waiting = gateway.submit("relu", "waiting", Options(device="cpu")).id
    cutoff = time.time()
    new = judged(gateway, WRONG, "new")
    with database.read() as connection:
        assert upkeep.count_prunable(connection, cutoff) == 4
    assert upkeep.prune(database, cutoff) == 4
    assert ids(gateway) == [new, waiting, verification, leader] and count(database, schema.sources) == 3
    assert gateway.get(leader).parent is None and gateway.submit("relu", "keyed", key="k").state == "queued"
    with pytest.raises(NotFound):
        gateway.runs.get(ledger.run_id)


def test_tokens_are_stored_hashed_and_can_be_revoked(database):
    with database.write() as connection:
        token = tokens.create(connection, "ci", "read")
        assert token not in str(connection.execute(select(schema.tokens)).all())
        assert tokens.holder(connection, token).role == "read" and tokens.holder(connection, token + "x") is None
        tokens.revoke(connection, "ci")
        assert tokens.holder(connection, token) is None
        for taken in ("ci", "owner"):
            with pytest.raises(Refused, match="taken"):
                tokens.create(connection, taken, "admin")


def test_a_backward_kernel_is_filed_apart_from_the_forward_ones(gateway, samples):
    problem, both = gateway.find_problem(str(samples / "robust")), (samples / "affine.cpp").read_text()
    only_backward = both.replace('m.def("forward", &forward);', "")
    forward, backward = (gateway.submit(problem, source) for source in (both, only_backward))
    assert (forward.variant, backward.variant) == ("", '{"backward": true}')


def test_results_of_an_older_checker_are_shown_only_until_a_newer_one_has_any(gateway):
    def by_checker(version, ratio):
        return judged(gateway, correct(ratio).model_copy(update={"checker_version": version}))

    old = by_checker(1, 9)
    assert [each.id for each in gateway.leaderboard("relu")] == [old]
    new = by_checker(2, 2)
    assert [each.id for each in gateway.leaderboard("relu")] == [new]


def test_the_device_decides_a_tie_of_calls_or_the_whole_order(gateway, database):
    def timed(call, device):
        return judged(gateway, correct(call).model_copy(update={"device_speedup": correct(device).speedup}))

    first, tied, slow = timed(2.02, 5), timed(2, 8), timed(1.2, 9)
    assert [each.id for each in gateway.leaderboard("relu")] == [tied, first, slow]
    assert [each.id for each in gateway.leaderboard("relu", rank="device")] == [slow, tied, first]
    with database.read() as connection:
        assert [each.id for each in attempts.leaders(connection)] == [tied]
    assert upkeep.prune(database, time.time()) == 0


def test_an_identical_submission_shares_a_verdict_unless_it_asks_for_its_own(gateway):
    first = gateway.submit("relu", "pass").id
    running = claim(gateway)
    twin, fresh = (gateway.submit("relu", "pass", details=Details(fresh=fresh)).id for fresh in (False, True))
    other = gateway.submit("relu", "pass", Options(precision="bf16")).id
    assert [claim(gateway).id, claim(gateway).id, claim(gateway)] == [fresh, other, None]
    finish(gateway, running, correct())
    assert (gateway.get(twin).verdict, gateway.get(twin).shares) == (correct(), first)
    assert [each.id for each in gateway.leaderboard("relu")] == [first]


def test_an_attempt_outlasts_the_cancelling_of_its_twin(gateway):
    first, twin = (gateway.submit("relu", "pass").id for _ in range(2))
    assert claim(gateway).id == first
    gateway.cancel(first)
    assert claim(gateway).id == twin
