"""Whole runs, with the real judge and database."""

import functools
import threading

import pytest
from kernelloop.agent.history import History
from kernelloop.agent.ledger import Progress, Proposal
from kernelloop.agent.run.loop import run_loop
from kernelloop.agent.settings import HostSettings, RunSettings
from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.sandbox.options import Options
from kernelloop.sandbox.times import Speedup
from kernelloop.sandbox.verdict import Verdict

NO_CODE = "I would fuse it."


@pytest.fixture
def run(run):
    """One request for each candidate. Conversations have tests of their own."""
    return functools.partial(run, tools=False)


@pytest.fixture(params=["openai", "anthropic"])
def endpoint(request, serve_api):
    return serve_api(request.param)


def test_the_limit_on_attempts_and_an_empty_reply(run, endpoint):
    endpoint.script = ["", NO_CODE]
    outcome, entries = run(endpoint, attempts=3)
    assert outcome.message.endswith("No gain found: no candidate was judged.")
    assert "No gain found" in outcome.message
    assert entries[0].proposal.skipped == "The reply was empty." and entries[0].attempt is None
    assert "The reply was empty." in endpoint.prompts[1]


def test_the_limit_on_tokens_is_not_passed(run, endpoint):
    endpoint.script = [NO_CODE]
    outcome, entries = run(endpoint, tokens=6000)
    assert outcome.ending == "tokens"
    assert 3000 < History(entries).tokens <= 6000
    assert all(request["max_tokens"] < 6000 for request in endpoint.requests)


def test_the_limit_on_dollars_is_not_passed(run, endpoint):
    endpoint.script = [NO_CODE]
    outcome, entries = run(endpoint, dollars=0.1, input_price=10, output_price=50, reply_tokens=300)
    assert outcome.ending == "dollars"
    assert entries[0].proposal.cost == pytest.approx(0.015, rel=0.01)
    assert 0.05 < History(entries).dollars <= 0.1


def test_the_limit_on_time_gives_up_a_request(run, endpoint):
    endpoint.script = [NO_CODE, endpoint.hang]
    outcome, entries = run(endpoint, seconds=1.5)
    assert outcome.ending == "seconds" and len(History(entries).tries) <= 1


def test_the_plateau_rule(run, endpoint):
    endpoint.script = [NO_CODE]
    outcome, entries = run(endpoint, plateau=3, parallel=1)
    assert (outcome.ending, len(entries)) == ("plateau", 3)


def test_a_model_can_be_given_torch_compile_as_the_time_to_beat(run, endpoint, direct):
    endpoint.script = [f"Skip the detours.\n```python\n{direct}```"]
    _, [found, _] = run(endpoint, attempts=1, against_compile=True)
    assert found.verdict.speedup.keys() == {"eager", "compile"}
    assert "The time to beat is `torch.compile`" in str(endpoint.requests[0])


def test_the_target_ends_a_run_and_its_winner_is_confirmed(run, endpoint, direct):
    endpoint.script = [f"Skip the detours.\n```python\n{direct}```"]
    outcome, [found, confirmation] = run(endpoint, target=1.1)
    assert (outcome.ending, outcome.best) == ("target", confirmation.attempt)
    assert (found.proposal.source, found.proposal.output_tokens) == (direct, 100)
    assert found.proposal.prompt.endswith(endpoint.prompts[0]) and found.proposal.reply == endpoint.script[0]
    assert (confirmation.proposal.parent, confirmation.verdict.options.build) == (found.attempt, "stock")
    assert confirmation.verdict.seed != found.verdict.seed


def test_a_billing_error_ends_the_run_and_leaves_no_key_behind(run, endpoint, key):
    endpoint.script = [endpoint.answer(402, {"error": {"message": f"{key} has no credit"}})]
    outcome, entries = run(endpoint)
    assert (outcome.ending, len(endpoint.requests)) == ("refused", 1)
    assert "has no credit" in outcome.message and key not in repr((outcome, entries))


def test_an_overflowing_context_shortens_the_next_request(run, endpoint):
    endpoint.script = [endpoint.answer(400, {"error": {"message": "prompt is too long"}}), NO_CODE]
    outcome, _ = run(endpoint, attempts=1, reply_tokens=2000)
    first, second = endpoint.requests
    assert outcome.ending == "attempts" and second["max_tokens"] < first["max_tokens"]
    assert len(repr(second)) < len(repr(first))


def test_the_cap_grows_after_a_reply_is_cut_off(run, endpoint):
    endpoint.script = [endpoint.stream(endpoint.events("", cut_off=True)), NO_CODE]
    run(endpoint, attempts=2)
    assert endpoint.caps == [32_000, 64_000]


def test_several_proposals_are_asked_for_at_once(run, serve_api):
    endpoint, together = serve_api("openai"), threading.Barrier(3)

    def wait_for_the_others(handler):
        together.wait(60)
        endpoint.stream(endpoint.events(NO_CODE))(handler)

    endpoint.script = [NO_CODE, *[wait_for_the_others] * 3, NO_CODE]
    run(endpoint, attempts=7)
    assert not together.broken and len(set(endpoint.prompts[1:4])) == 3


def test_a_repeat_is_not_judged_and_the_model_is_told(run, serve_api, direct):
    endpoint, wrong = serve_api("openai"), direct.replace("* self.factor", "+ self.factor")
    endpoint.script = [f"# The same, with a comment.\n{wrong}", NO_CODE]
    _, [given, repeat, _] = run(endpoint, start_from=wrong, attempts=3)
    assert (given.proposal.origin, given.verdict.status) == ("user", "incorrect")
    assert given.verdict.feedback in endpoint.prompts[0]
    assert repeat.attempt is None and repeat.proposal.parent == given.attempt
    assert "repeats attempt 1" in endpoint.prompts[1]


def test_a_commands_knobs_are_tuned_without_asking_it_again(run, direct, tmp_path):
    (tmp_path / "reply").write_text(f"KNOBS = {{'SIGN': [1, -1]}}\nSIGN = 1\n{direct.rstrip()} * SIGN\n")
    outcome, [first, tuned, _] = run(host=HostSettings(command=f"cat {tmp_path}/reply"), attempts=2)
    assert (tuned.proposal.label, tuned.proposal.parent, tuned.verdict.status) == (
        "SIGN=-1",
        first.attempt,
        "incorrect",
    )
    assert tuned.proposal.input_tokens == 0 and "Attempt 1" in outcome.message


def test_a_lucky_timing_does_not_win(gateway, wasteful, entry):
    ledger = gateway.start_run(wasteful, RunSettings(options=Options(device="cpu"), attempts=1))
    slower = (
        "class ModelNew(Model):\n    def forward(self, x):\n        return [Model.forward(self, x) for _ in 'abc'][0]\n"
    )
    proposal = Proposal(number=1, origin="user", label="lucky", source=slower)
    ledger.save(proposal)
    attempt = ledger.submit(proposal, Options(device="cpu", stop_after="build"))
    lucky = entry(1, 5.0).model_copy(update={"proposal": proposal, "attempt": attempt})
    ledger.entries = lambda: [lucky]
    outcome = run_loop(ledger)
    assert outcome.best is None and "did not hold up" in outcome.message


def timed_as(ledger, intervals):
    """The ledger, with these intervals for its attempts in turn. Nothing is run."""

    def verdict_of(attempt):
        low, ratio, high = intervals[[each.attempt for each in entries()].index(attempt)]
        return Verdict(status="correct", feedback="", speedup={"eager": Speedup(ratio=ratio, low=low, high=high)})

    entries, submit, finish = ledger.entries, ledger.submit, ledger.finish
    ledger.finish = lambda outcome: finish(outcome.model_copy(update={"best": None}))  # The store has no times.
    ledger.submit = lambda proposal, options: submit(proposal, options.model_copy(update={"stop_after": "build"}))
    ledger.wait = lambda attempt, _: Progress(None, verdict_of(attempt))
    ledger.entries = lambda: [each.model_copy(update={"verdict": verdict_of(each.attempt)}) for each in entries()]
    return ledger


GAIN, TIE, LOSS = (3.6, 4, 4.4), (0.92, 1, 1.09), (0.1, 0.3, 0.9)
HIDDEN_GAIN, NOISY_TIE = (0.46, 5.25, 60.46), (0.5, 0.9, 1.6)


@pytest.mark.parametrize(
    ("intervals", "result", "exit_code"),
    [
        ([HIDDEN_GAIN, HIDDEN_GAIN], "unmeasured", 3),
        ([GAIN, HIDDEN_GAIN], "unmeasured", 3),
        ([NOISY_TIE, NOISY_TIE], "unmeasured", 3),
        ([NOISY_TIE, GAIN], "winner", 0),
        ([HIDDEN_GAIN, TIE], "no gain", 0),
        ([LOSS], "no gain", 0),
    ],
)
def test_what_is_too_noisy_to_time_is_timed_again_and_never_called_no_gain(
    gateway, wasteful, direct, intervals, result, exit_code
):
    settings = RunSettings(options=Options(device="cpu"), start_from=direct, attempts=1)
    ledger = timed_as(gateway.start_run(wasteful, settings), intervals)
    outcome = run_loop(ledger)
    assert (outcome.result, outcome.exit_code, len(ledger.entries())) == (result, exit_code, len(intervals))
    assert (outcome.ending == "unmeasured") == ("too noisy" in outcome.message) == (result == "unmeasured")
    assert ("No gain" in outcome.message) == (result == "no gain")


@pytest.mark.parametrize(("confirmation", "result"), [(HIDDEN_GAIN, "winner"), (TIE, "no gain")])
def test_resuming_times_again_only_what_was_unmeasured(gateway, wasteful, direct, confirmation, result):
    settings = RunSettings(options=Options(device="cpu"), start_from=direct, attempts=1)
    intervals = [GAIN, confirmation, GAIN]
    run_loop(ledger := timed_as(gateway.start_run(wasteful, settings), intervals))
    assert gateway.runs.get(ledger.run_id).can_resume == (result == "winner")
    assert run_loop(timed_as(gateway.resume_run(ledger.run_id), intervals)).result == result


def test_a_fault_of_ours_is_not_reported_as_no_gain(gateway, wasteful, direct):
    ledger = gateway.start_run(wasteful, RunSettings(options=Options(device="cpu"), start_from=direct))
    fault = Verdict(status="infra_error", code="toolchain", feedback="There is no compiler.")
    ledger.submit, ledger.wait = lambda *_: "attempt", lambda *_: Progress(None, fault)
    outcome = run_loop(ledger)
    assert outcome.ending == "error" and outcome.message == "There is no compiler."


def test_a_saved_reply_is_judged_on_resuming(gateway, wasteful, endpoint):
    ledger = gateway.start_run(wasteful, RunSettings(options=Options(device="cpu"), model=endpoint.model, attempts=1))
    ledger.save(Proposal(number=1, origin="model", label="new idea", source="class Other: ...", reply="paid for"))
    run_loop(gateway.resume_run(ledger.run_id), host=HostSettings(endpoint.url))
    assert [one.verdict.status for one in ledger.entries()] == ["invalid"] and not endpoint.requests


def test_a_broken_problem_or_backend_is_refused_before_a_model_is_asked(run, serve_api, wasteful):
    endpoint = serve_api("openai")
    broken = problem_from_source("broken", wasteful.source.replace("self.linear(x)", "self.missing(x)"))
    for outcome, cause in [(run(endpoint, broken)[0], "missing"), (run(endpoint, backend="cuda")[0], "needs a GPU")]:
        assert outcome.ending == "refused" and cause in outcome.message
    assert not endpoint.requests


@pytest.mark.parametrize("device", ["cpu", "auto"])
def test_a_gpu_backend_is_refused_before_the_reference_runs_on_the_cpu(run, gateway, wasteful, device):
    if device == "auto" and any(each.kind == "cuda" for each in gateway.devices()):
        pytest.skip("auto means the GPU here")
    broken = problem_from_source("broken", wasteful.source.replace("self.linear(x)", "self.missing(x)"))
    outcome, _ = run(problem=broken, backend="triton", options=Options(device=device))
    assert outcome.ending == "refused" and "needs a GPU" in outcome.message


def test_a_model_that_brings_nothing_new_does_not_use_up_the_budget(run, endpoint):
    endpoint.script = [NO_CODE]
    outcome, _ = run(endpoint, tokens=10_000_000, parallel=1)
    assert (outcome.ending, len(endpoint.requests)) == ("plateau", 25) and "no new candidate" in outcome.message


def test_streams_that_break_after_they_were_billed_do_not_pass_the_limit(run, endpoint):
    endpoint.script = [endpoint.stream(endpoint.events("lost " * 400)[:8])]
    outcome, entries = run(endpoint, tokens=9000, parallel=1, reply_tokens=1000)
    assert History(entries).tokens <= 9000 and outcome.ending == "tokens" and len(endpoint.requests) > 1
