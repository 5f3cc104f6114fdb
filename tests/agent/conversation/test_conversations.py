"""A model that works with tools, against a scripted server for each API, with the real judge and database."""

import json
import signal
import threading
from pathlib import Path

import pytest
from kernelloop.agent.history import History
from kernelloop.problems.source.catalog import builtin_problem, problem_from_source
from kernelloop.sandbox.options import Options
from scripted_endpoint import SIGNATURE, THOUGHT
from service_doubles import fall_silent
from service_harness import eventually

SAMPLES = Path(__file__).parents[2] / "samples"
GIBBS = problem_from_source("gibbs", builtin_problem("gibbs").source + (SAMPLES / "slow_gibbs.py").read_text())
ONE_DRAW = (SAMPLES / "gibbs_one_draw.py").read_text()
IN_ORDER = {
    "old_text": "torch.randn_like(x).T",
    "new_text": "torch.stack([torch.randn(x.shape[0]) for _ in range(self.dim)])",
}
LOOK_UP = ("search_knowledge", {"query": "order of random draws"})
UNFINISHED = ("compile_kernel", {"kernel_code": "class Other: ..."})


def answers(endpoint, request, count=1):
    return endpoint.said(endpoint.requests[request])[-count:]


def history_of(request):
    return request.get("messages") or request["input"]


def test_a_conversation_mends_the_order_of_draws_and_its_winner_is_confirmed(run, endpoint):
    endpoint.script = [
        endpoint.calls(("compile_kernel", {"kernel_code": ONE_DRAW})),
        endpoint.calls(LOOK_UP),
        endpoint.calls(("edit_kernel", IN_ORDER), text="Draw as the reference does."),
    ]
    outcome, entries = run(endpoint, GIBBS, attempts=2)
    wrong, right = (entry for entry in History(entries).tries)
    assert json.loads(answers(endpoint, 1)[0])["code"] == wrong.verdict.code == "rng_order"
    assert "reserve_draws" in answers(endpoint, 2)[0]
    assert (right.proposal.parent, right.proposal.label) == (wrong.attempt, "Draw as the reference does.")
    assert outcome.best == entries[-1].attempt and entries[-1].proposal.parent == right.attempt, outcome.message
    assert History(entries).tokens == 3300

    first, second, third = map(history_of, endpoint.requests)
    assert third[: len(second)] == second and second[: len(first)] == first, "A conversation only grows."
    replayed = json.dumps(second)
    assert THOUGHT in replayed and (SIGNATURE in replayed) == (endpoint.api != "openai")
    assert {"openai": "reasoning_content", "responses": "commentary", "anthropic": "aGlkZGVu"}[endpoint.api] in replayed
    assert ("cache_control" in endpoint.requests[0]) == (endpoint.api == "anthropic")


def test_every_call_of_a_turn_is_answered_however_malformed(run, endpoint, direct):
    endpoint.script = [
        endpoint.calls(
            ("compile_kernel", {"kernel_code": direct, "stop_after": "check"}),
            ("compile_kernel", '{"kernel_code": "cut'),
            ("compile_kernel", {"file": "/etc/passwd"}),
            ("export_attempt", {"folder": "out"}),
            ("get_attempt", {"id": 77}),
            UNFINISHED,
        ),
        endpoint.calls(("edit_kernel", {"old_text": "absent", "new_text": ""}), UNFINISHED),
    ]
    _, entries = run(endpoint, attempts=3, parallel=1)
    expected = [
        '"correct"',
        "Invalid JSON",
        "file: Extra inputs",
        "no tool 'export_attempt'",
        "no attempt '77'",
        "invalid",
    ]
    assert [part in text for part, text in zip(expected, answers(endpoint, 1, 6), strict=True)] == [True] * 6
    assert "repeats attempt 3" in entries[-1].proposal.skipped
    tools = json.dumps(endpoint.requests[0]["tools"])
    assert "edit_kernel" in tools and not any(f'"{name}":' in tools for name in ("file", "path", "folder", "problem"))


def test_a_repeated_candidate_can_be_edited(run, serve_api):
    endpoint, given = serve_api("openai"), UNFINISHED[1]["kernel_code"]
    full = endpoint.calls(LOOK_UP, usage=(95_000, 100))
    repeat = endpoint.calls(("compile_kernel", {"kernel_code": f"{given}  # again"}))
    edit = endpoint.calls(("edit_kernel", {"old_text": "...  # again", "new_text": "x = 1"}))
    endpoint.script = [endpoint.calls(UNFINISHED), full, "My notes.", repeat, edit]
    first, repeated, edited = History(run(endpoint, attempts=3, parallel=1)[1]).tries
    assert "repeats" in repeated.proposal.skipped and repeated.proposal.conversation != first.proposal.conversation
    assert (edited.proposal.source.strip(), edited.proposal.parent) == ("class Other: x = 1", first.attempt)


def test_a_model_gets_no_more_than_its_rounds_however_many_calls_it_makes(run, serve_api):
    endpoint = serve_api("openai")
    endpoint.script = [endpoint.calls(*(("compile_kernel", {"kernel_code": f"x = {x}"}) for x in range(3)))]
    outcome, entries = run(endpoint, rounds=2, parallel=1)
    assert (len(History(entries).tries), len(endpoint.requests)) == (2, 1) and "2 rounds" in outcome.message


def test_no_call_of_a_reply_that_was_cut_off_is_run(run, endpoint):
    endpoint.script = [endpoint.calls(UNFINISHED, cut_off=True), "Nothing."]
    _, entries = run(endpoint, attempts=2)
    assert not any(entry.attempt for entry in entries) and "cut off" in endpoint.prompts[1]
    assert "Other" not in json.dumps(history_of(endpoint.requests[1]))


def test_a_refusal_ends_the_run(run, endpoint):
    endpoint.script = [endpoint.calls(UNFINISHED, refusal="Not that.")]
    outcome, entries = run(endpoint)
    assert (outcome.ending, len(endpoint.requests), entries[0].attempt) == ("refused", 1, None)
    assert "Not that." in outcome.message


def test_a_long_conversation_starts_afresh_from_its_notes(run, endpoint):
    full = endpoint.calls(LOOK_UP, usage=(95_000, 100))
    endpoint.script = [endpoint.calls(LOOK_UP), full, "My notes: draws matter.", endpoint.calls(UNFINISHED)]
    run(endpoint, attempts=1)
    assert "Write the notes" in endpoint.prompts[2]
    assert len(endpoint.said(endpoint.requests[3])) == 1 and "draws matter" in endpoint.prompts[3]


def test_one_that_overflows_all_the_same_starts_afresh_too(run, endpoint):
    too_long = endpoint.answer(400, {"error": {"message": "prompt is too long"}})
    endpoint.script = [endpoint.calls(UNFINISHED), too_long, "Nothing."]
    outcome, _ = run(endpoint, attempts=2)
    assert outcome.ending == "attempts" and len(endpoint.said(endpoint.requests[2])) == 1
    assert "invalid" in endpoint.prompts[2]


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'),
        (400, "registry.example/library/tiny does not support tools"),
        (500, "tools param requires --jinja flag"),
    ],
)
def test_a_server_without_tools_is_asked_the_old_way(run, serve_api, status, message):
    endpoint = serve_api("openai")
    endpoint.script = [endpoint.answer(status, {"error": {"message": message}}), "```python\nclass ModelNew: ...\n```"]
    _, entries = run(endpoint, attempts=1)
    assert ["tools" in request for request in endpoint.requests] == [True, False] and entries[-1].verdict


def test_a_model_that_only_looks_things_up_still_meets_the_limit(run, serve_api):
    endpoint = serve_api("openai")
    endpoint.script = [endpoint.calls(LOOK_UP)]
    assert run(endpoint, attempts=1)[0].ending == "attempts" and len(endpoint.requests) == 9


@pytest.mark.parametrize("limit", [{"tokens": 30_000}, {"dollars": 0.3, "input_price": 10, "output_price": 50}])
def test_a_conversation_keeps_to_its_budget(run, endpoint, limit):
    def bill_what_was_asked(handler):
        request = endpoint.requests[-1]
        asked = len(json.dumps(history_of(request))) // 4 + 2000
        endpoint.calls(LOOK_UP, usage=(asked, endpoint.caps[-1]))(handler)

    endpoint.script = [bill_what_was_asked]
    outcome, entries = run(endpoint, reply_tokens=500, parallel=1, **limit)
    history = History(entries)
    assert outcome.ending in limit and len(endpoint.requests) > 2
    assert history.tokens <= limit.get("tokens", 10**9) and history.dollars <= limit.get("dollars", 1)


def test_conversations_run_side_by_side_and_hear_of_each_others_best(run, serve_api, direct):
    endpoint, together, heard = serve_api("openai"), threading.Barrier(2), threading.Event()

    def lead(handler):
        together.wait(60)
        endpoint.calls(("compile_kernel", {"kernel_code": direct}))(handler)

    def follow(handler):
        together.wait(60)
        heard.wait(120)
        endpoint.calls(LOOK_UP)(handler)

    def afterwards(handler):
        heard.set()
        endpoint.stream(endpoint.events("Nothing."))(handler)

    endpoint.script = ["Nothing.", lead, follow, afterwards]
    run(endpoint, attempts=9, parallel=2)
    assert not together.broken and sum("is now the best" in prompt for prompt in endpoint.prompts) == 1


def test_read_problem_shows_what_torch_compile_makes_of_it(run, serve_api, samples):
    endpoint = serve_api("openai")
    endpoint.script = [endpoint.calls(("read_problem", {"compiled": True})), "Nothing."]
    run(endpoint, problem_from_source("double", (samples / "double.py").read_text()), attempts=1)
    assert "cpp_fused" in endpoint.prompts[1] and "folds_weights" in endpoint.prompts[1]


def test_a_new_problem_is_shown_a_similar_winner_and_its_failures(run, serve_api, gateway, wasteful, direct):
    for source in (f"{direct}# an earlier winner\n", direct.replace("* self.factor", "+ self.factor")):
        gateway.judge(wasteful, source, Options(device="cpu"))
    endpoint, similar = serve_api("openai"), problem_from_source("similar", f"{wasteful.source}# another\n")
    endpoint.script = ["Nothing."]
    run(endpoint, similar, attempts=1, memory=True)
    system = endpoint.requests[0]["messages"][0]["content"]
    assert "The winner of a similar problem: wasteful" in system and "Failures already met" in system
    assert not gateway.memory(builtin_problem("top_p"), "cpu").winners and not gateway.memory(similar, "cuda").winners


def test_a_kill_and_a_resume_pay_for_nothing_twice(command, cli, endpoint, gateway, samples, wasteful, direct):
    wrong = direct.replace("* self.factor", "+ self.factor")
    mend = ("edit_kernel", {"old_text": "+ self.factor", "new_text": "* self.factor"})
    endpoint.script = [endpoint.calls(("compile_kernel", {"kernel_code": wrong})), endpoint.hang, endpoint.calls(mend)]
    optimize = ["optimize", samples / "wasteful.py", "--base-url", endpoint.url, "--out", "out", "--json"]
    limits = ["--attempts", 2, "--tokens", 100_000, "--reply-tokens", 5000]
    first = command(*optimize, *endpoint.flags, *limits, "--device", "cpu", "--eager-only")
    eventually(lambda: len(endpoint.requests) == 2 or first.poll() is not None, 300)
    first.send_signal(signal.SIGKILL)
    first.wait()
    fall_silent(gateway, gateway.latest_run(wasteful))

    result = json.loads(cli(*optimize, "--resume").stdout)
    assert history_of(endpoint.requests[2]) == history_of(endpoint.requests[1]) and len(endpoint.requests) == 3
    assert [attempt["verdict"]["status"] for attempt in result["attempts"]] == ["incorrect", "correct"] and result[
        "best"
    ]
    assert 2200 + 5000 < result["tokens"] < 2200 + 5000 + 3000, "The request that the kill cut off is charged its cap."
