"""What a person sees and can do in Chromium, given chosen verdicts."""

import json
import re

import pytest
from browsing import assert_fits, choose, press, shown
from kernelloop.agent.ledger import Outcome, Proposal, Reservation
from kernelloop.agent.settings import RunSettings
from kernelloop.agent.turns import ToolAnswer, ToolCall, Turn
from kernelloop.optimizer.records import StudySettings
from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.sandbox.options import Options
from kernelloop.sandbox.times import CaseResult, Speedup, Timing
from kernelloop.sandbox.verdict import Notice
from kernelloop.service.library.exporting import files_of
from kernelloop.service.records.attempts import Details, Submission
from kernelloop.service.store import tokens
from service_doubles import WRONG, claim, correct, finish, judged, propose
from service_harness import PROBLEM, TOKEN, eventually

from kernelloop.errors import Refused

expect = pytest.importorskip("playwright.sync_api").expect


def source_field(page):
    return page.get_by_label("Source", exact=True)


def won_run(gateway, again=4.0, **said):
    run = gateway.runs.create("relu", RunSettings()).id
    first = propose(gateway, run, 1, correct(4), **said)
    winner = propose(gateway, run, 2, correct(again), origin="confirmation", parent=first)
    gateway.runs.finish(run, Outcome(ending="attempts", message="Done.", best=winner))
    return run, first, winner


def test_each_result_belongs_to_its_version_and_the_newest_is_the_default(page, gateway):
    old = judged(gateway, correct(9))
    gateway.add_problem(problem_from_source("relu", f"{PROBLEM}# changed"))
    new = judged(gateway, correct(2))
    expect(shown(page, "/", "#leaders tbody tr")).to_have_text([re.compile(r"relu version 2.*2\.00", re.DOTALL)])
    expect(shown(page, "/attempts?problem=relu", "#found tbody .id")).to_have_text([new])
    page.get_by_label("Version").select_option("all")
    press(page, "Filter")
    expect(page.locator("#found tbody tr", has_text=old)).to_contain_text("version 1, older")
    shown(page, "/problems/relu").get_by_role("link", name="version 1").click()
    expect(page.locator("#standing")).to_contain_text("This is an older version")
    expect(page.locator("#leaderboard")).to_contain_text("9.00")


def test_a_winner_that_fails_when_measured_again_is_withdrawn_everywhere(page, gateway):
    run, first, winner = won_run(gateway)
    page.goto(f"/attempts/{winner}")
    press(page, "Measure again")
    finish(gateway, eventually(lambda: claim(gateway)), WRONG)
    for attempt in (first, winner):
        expect(shown(page, f"/attempts/{attempt}", "#headline .badge.bad")).to_have_text("failed a recheck")
        expect(page.locator("#result .notice.bad")).to_contain_text("is now incorrect")
        expect(page.locator("main .gain:visible, a[href$=export]")).to_have_count(0)
        with pytest.raises(Refused, match="failed when it was measured again"):
            files_of(gateway, gateway.get(attempt, source=True))
    expect(shown(page, "/problems/relu", "#leaderboard")).to_contain_text("No correct kernel")
    expect(shown(page, f"/runs/{run}", "h1 .badge")).to_have_text("winner withdrawn")
    expect(page.locator("main .gain")).to_have_count(0)


@pytest.mark.parametrize(("again", "evidence"), [(4, "verified: it held"), (2, "not verified: slower")])
def test_all_pages_agree_on_a_winners_evidence_and_show_its_prompt(page, gateway, again, evidence):
    run, first, _ = won_run(gateway, again, prompt="What was asked", reply="What came back")
    for path in ("/", "/problems/relu", f"/attempts/{first}", f"/runs/{run}"):
        expect(shown(page, path)).to_contain_text(evidence, ignore_case=True)
    page.locator("#winner .big a").click()
    expect(page.locator("#details")).to_contain_text(evidence)
    expect(page.locator("#prompt")).to_contain_text("What was asked")


@pytest.mark.parametrize(
    ("ending", "word"),
    [("stopped", "stopped"), ("error", "failed"), ("unmeasured", "unmeasured"), ("attempts", "no gain")],
)
def test_only_a_run_that_reached_its_end_says_no_gain(page, gateway, ending, word):
    run = gateway.runs.create("relu", RunSettings()).id
    gateway.runs.reserve(run, Reservation(ticket="a", label="turn 1", input_tokens=1, output_tokens=1))
    expect(shown(page, f"/runs/{run}", "h1 .badge")).to_have_text("waiting for its model")
    gateway.runs.finish(run, Outcome(ending=ending, message="It ended."))
    expect(page.locator("h1 .badge")).to_have_text(word)
    expect(page.get_by_role("button", name="Resume")).to_have_count(int(word != "no gain"))
    assert ("no gain" in shown(page, "/runs").inner_text()) == (word == "no gain")


def test_cancelled_attempts_are_neither_judged_nor_failed(page, gateway):
    run = gateway.runs.create("relu", RunSettings()).id
    gateway.cancel(propose(gateway, run, 1, None))
    wrong = propose(gateway, run, 2, WRONG)
    expect(shown(page, f"/runs/{run}", "#summary")).to_contain_text("1 judged")
    expect(page.locator(".history a.failed")).to_have_count(1)
    expect(shown(page, "/attempts", "#counts")).to_have_text("0 correct, 1 failed, 1 cancelled")
    page.get_by_role("link", name="1 failed").click()
    expect(page.locator("#found tbody .id")).to_have_text([wrong])


def test_the_queue_tile_counts_what_its_links_list(page, gateway):
    for number in range(3):
        gateway.submit("relu", f"x = {number}")
    claim(gateway)
    gateway.request_audit("relu", Options())
    for name, count in (("1 in progress", 1), ("2 queued", 2)):
        shown(page, "/", "#queue").get_by_role("link", name=name).click()
        expect(page.locator("#found tbody tr")).to_have_count(count)


def test_a_problems_page_follows_its_attempts_and_shows_device_times(page, gateway):
    attempt = gateway.submit("relu", "pass").id
    expect(shown(page, "/problems/relu", "#recent")).to_contain_text("queued")
    source_field(page).fill("half written")
    times = {"candidate": Timing(median_us=1, calls=3, samples_us=[1, 9, 9])}
    timed = {
        "device_speedup": {"eager": Speedup(ratio=7, low=6.9, high=7.1)},
        "device_time_us": 2.5,
        "cases": [CaseResult(name="a", weight=1, times=times, speedup={}, confirmable_us=0)],
    }
    finish(gateway, claim(gateway), correct(3).model_copy(update=timed))
    expect(page.locator("#leaderboard")).to_contain_text("7.00")
    expect(source_field(page)).to_have_value("half written")
    expect(shown(page, f"/attempts/{attempt}", "#result")).to_contain_text("2.5 µs on the device")
    expect(page.locator("#timing")).to_contain_text("or the quickest")


def test_adding_a_problem_shows_errors_at_their_lines_and_asks_before_it_replaces(page, gateway):
    page.goto("/add-problem")
    broken = PROBLEM.replace("+ 1", "+").replace("\n", "\r\n").encode("utf-16")
    page.get_by_label("Or its file").set_input_files({"name": "gibbs.py", "mimeType": "text/plain", "buffer": broken})
    press(page, "Add the problem")
    expect(page.locator("#L6.faulty + .diagnostic")).to_contain_text("invalid syntax")
    expect(source_field(page)).to_have_value(PROBLEM.replace("+ 1", "+"))
    source_field(page).fill(PROBLEM)
    press(page, "Add the problem")
    expect(page.get_by_role("alert")).to_contain_text("A built-in problem is named gibbs")
    assert gateway.problem_summary("gibbs").version is None
    page.get_by_label("Replace the built-in problem").check()
    press(page, "Add the problem")
    page.locator("#standing").get_by_role("link", name="built-in").click()
    expect(page.locator("#source")).to_contain_text("randn")
    assert gateway.problem_summary("gibbs").hides_builtin


def test_resubmitting_keeps_options_and_labels_and_a_refusal_keeps_the_draft(page, gateway):
    options = Options(precision="bf16", sizes={"n": 3}, baselines=("eager", "compile"), timeout=9)
    old = gateway.get(judged(gateway, WRONG, "x = 1", options, Details(labels={"a": "b=c", "d": "e"}, licence="MIT")))
    shown(page, f"/attempts/{old.id}").get_by_role("link", name="Edit and resubmit").click()
    kept = page.get_by_label("Options, as JSON").input_value()
    source_field(page).fill("x = 2")
    page.get_by_label("Options, as JSON").fill('{"device": "tpu"}')
    press(page, "Submit")
    expect(page.get_by_role("alert")).to_have_text("device: write auto, cpu, cuda or cuda:N.")
    page.get_by_label("Options, as JSON").fill(kept)
    press(page, "Submit")
    expect(page.locator("#L1")).to_contain_text("x = 2")
    new = gateway.get(page.url.rpartition("/")[2])
    assert (new.options, new.labels, new.licence, new.parent) == (old.options, old.labels, "MIT", old.id)


def test_a_draft_outlives_a_login_that_ended_and_one_too_large_is_not_sent(page):
    page.goto("/problems/relu")
    source_field(page).fill("my work")
    page.get_by_label("Or a file").set_input_files({"name": "k.py", "mimeType": "text/plain", "buffer": bytes(2**24)})
    press(page, "Submit")
    expect(page.locator("textarea:invalid")).to_have_value("my work")
    page.get_by_label("Or a file").set_input_files([])
    page.context.clear_cookies()
    press(page, "Submit")
    expect(page.locator("h1")).to_have_text("Log in")
    expect(source_field(page)).to_have_value("my work")


def test_ticks_outlive_their_rows(page, gateway):
    pair = [judged(gateway, correct(ratio)) for ratio in (2, 4)]
    shown(page, "/attempts").get_by_label(f"Compare {pair[0]}").check()
    page.get_by_label(f"Compare {pair[1]}").check()
    for count in (49, 1):
        newest = gateway.submit_batch([Submission(problem="relu", source="pass")] * count).attempts[-1]
        expect(page.locator("#found")).to_contain_text(newest.id)
    press(page, "Compare the two ticked")
    expect(page.locator("#pair")).to_contain_text("2.00 times as fast")


def test_a_form_that_is_sent_twice_acts_once(page, gateway):
    attempt = judged(gateway, correct())
    send_twice = """form => Promise.all([0, 1].map(() =>
        fetch(form.getAttribute("action"), {method: "POST", body: new FormData(form)}).then(reply => reply.url)))"""
    page.goto("/problems/relu")
    source_field(page).fill("pass")
    for form in ("#start form", "#submit form"):
        assert len(set(page.locator(form).evaluate(send_twice))) == 1
    assert len(set(shown(page, f"/attempts/{attempt}", "form[action$=verify]").evaluate(send_twice))) == 1
    shown(page, "/problems/relu").get_by_role("button", name="Start the run").dblclick()
    expect(page.locator("h1")).to_contain_text("Run on")
    assert (len(gateway.runs.page().items), len(gateway.attempts().items)) == (2, 3)


def test_problems_are_searched_by_words_and_sorted(page, gateway):
    for name in ("level1/10_Fused_Matmul", "level1/2_Matmul_fused", "level1/3_Matmul"):
        gateway.add_problem(problem_from_source(name, f"{PROBLEM}# {name}"))
    shown(page, "/problems").get_by_label("Search").fill("MATMUL level1 fused")
    press(page, "Show")
    expect(page.locator("tbody td:first-child")).to_have_text(["level1/2_Matmul_fused", "level1/10_Fused_Matmul"])
    judged(gateway, WRONG)
    expect(shown(page, "/problems?sort=failed", "tbody td").first).to_have_text("relu")


def test_long_names_break_no_page(page, gateway):
    problem = gateway.add_problem(problem_from_source("W" * 200, f'"""{"M" * 300}"""\n{PROBLEM}')).id
    run = gateway.runs.create(problem, RunSettings(model=f"openai/{'m' * 200}")).id
    verdict = correct(1234, "H" * 90).model_copy(update={"device_speedup": correct(999).speedup})
    attempt = propose(gateway, run, 1, verdict, label="L" * 200)
    for path in (
        "/",
        "/attempts",
        "/runs",
        "/problems",
        f"/problems/{problem}",
        f"/runs/{run}",
        f"/attempts/{attempt}",
    ):
        expect(shown(page, path)).to_contain_text("W" * 200)


@pytest.mark.parametrize(
    ("path", "advice"),
    [("/nowhere", "no page at this address"), ("/logout", "Go back"), ("/attempts?label=x", "key=value")],
)
def test_an_error_is_a_page_that_says_what_to_do(page, path, advice):
    expect(shown(page, path).get_by_role("alert")).to_contain_text(advice)
    expect(page.get_by_role("link", name="Problems")).to_be_visible()


def test_each_step_of_logging_in_and_out_says_what_happened(page, gateway):
    def log_in(token):
        page.get_by_label("Token").fill(token)
        press(page, "Log in")
        return page.get_by_role("alert")

    with gateway.service.database.write() as connection:
        token = tokens.create(connection, "guest", "read")
    press(page, "Log out")
    expect(page.get_by_role("status")).to_have_text("You are logged out.")
    expect(shown(page, "/problems").get_by_role("alert")).to_contain_text("You are not logged in")
    expect(log_in(" ")).to_have_text("No token was given.")
    expect(log_in("wrong")).to_have_text("That token is not one of this server's.")
    log_in(token)
    expect(page.locator("header")).to_contain_text("guest, read")
    expect(page).to_have_url("/problems")
    with gateway.service.database.write() as connection:
        tokens.revoke(connection, "guest")
    eventually(lambda: page.request.get("/").status == 401)
    expect(shown(page, "/runs").get_by_role("alert")).to_contain_text("Your login has ended: its token was revoked")
    expect(log_in(token)).to_contain_text("That token was revoked")


def test_a_conversation_shows_each_call_with_its_answer_and_verdict(page, gateway):
    run = gateway.runs.create("relu", RunSettings(model="openai/any")).id
    calls = [
        ToolCall(id="a", name="compile_kernel", arguments=json.dumps({"kernel_code": "<b>code</b>"})),
        ToolCall(id="b", name="edit_kernel", arguments="{cut"),
    ]
    answers = [ToolAnswer(call="a", text="It is correct."), ToolAnswer(call="b", text="Bad JSON.", is_error=True)]
    said = {"origin": "model", "label": "turn", "conversation": 1, "prompt": "Begin.", "reply": "I will fuse it."}
    gateway.runs.save(run, Proposal(number=1, turn=Turn(api="chat", calls=calls), **said))
    propose(gateway, run, 2, correct(3), conversation=1, call=0)
    gateway.runs.save(run, Proposal(number=3, turn=Turn(api="chat", answers=answers), **said))
    expect(shown(page, f"/runs/{run}", ".tree tbody tr")).to_have_count(1)
    page.get_by_role("link", name="Conversation 1").click()
    expect(page.locator("#turn-1 h3")).to_contain_text(["compile_kernel attempt 2 correct 3.00", "edit_kernel refused"])
    expect(page.locator("#turn-1 pre")).to_contain_text(["fuse it", "<b>code</b>", "is correct", "{cut", "Bad JSON."])
    page.get_by_role("link", name="attempt 2").click()
    expect(page.locator("#prompt")).to_contain_text("I will fuse it.")


def test_a_long_heading_does_not_squeeze_the_source_under_it(page):
    card = shown(page, "/problems/gibbs").locator(".card", has=page.get_by_role("heading", name="Reference"))
    assert card.locator("h2 + *").bounding_box()["width"] > 0.8 * card.bounding_box()["width"]


def test_chosen_files_outlive_a_login_that_ended_and_a_confirmation(page, gateway):
    page.goto("/add-problem")
    page.get_by_label("Name").fill("relu")
    choose(page, files := {"problem.py": f"import helper\n{PROBLEM}", "helper.py": "SIZE = 1\n"})
    page.context.clear_cookies()
    press(page, "Add the problem")
    expect(page.get_by_role("alert")).to_contain_text("Your login has ended")
    page.request.get(f"/login?token={TOKEN}")
    press(page, "Add the problem")
    page.get_by_label("Add it as version 2").check()
    assert_fits(page)
    press(page, "Add the problem")
    expect(page.locator("#files")).to_contain_text("SIZE = 1")
    assert gateway.problem("relu@2").files == {name: text.encode() for name, text in files.items()}


def test_a_draft_outlives_the_pages_other_forms_and_returns_after_a_login(page):
    page.goto("/problems/relu")
    source_field(page).fill("my work")
    press(page, "Audit")
    expect(page.locator("#audits")).to_contain_text("queued")
    page.get_by_label("Model").fill("gpt")
    press(page, "Start the run")
    expect(page.locator("#start").get_by_role("alert")).to_contain_text("openai/NAME")
    page.context.clear_cookies()
    with page.expect_response(lambda response: response.status == 401):
        pass
    press(page, "Submit")
    page.get_by_label("Token").fill(TOKEN)
    press(page, "Log in")
    expect(page.locator("#submit").get_by_label("Source", exact=True)).to_have_value("my work")


def test_enter_in_a_workloads_form_optimizes(page, gateway):
    gateway.add_problem(problem_from_source("work", "def get_model(): ...\ndef run(model): ..."))
    shown(page, "/workloads").get_by_role("link", name="work", exact=True).click()
    page.get_by_label("Model").fill("gpt")
    with page.expect_request(lambda request: request.method == "POST") as sent:
        page.keyboard.press("Enter")
    assert sent.value.post_data_json["optimize"] == "on"
    expect(page.get_by_role("alert")).to_contain_text("openai/NAME")
    expect(page.get_by_label("Model")).to_have_value("gpt")


def test_emptying_the_problem_box_leaves_no_hidden_filter(page, gateway):
    judged(gateway, WRONG)
    newest = gateway.add_problem(problem_from_source("relu", f"{PROBLEM}# changed"))
    shown(page, "/attempts?problem=relu", "input[name=problem]").fill("")
    press(page, "Filter")
    expect(page.locator("#found tbody tr")).to_have_count(1)
    shown(page, f"/attempts?problem_digest={newest.digest}").get_by_label("Only relu, version 2").uncheck()
    press(page, "Filter")
    expect(page.locator("#found tbody tr")).to_have_count(1)


def test_a_workload_of_several_files_is_taken_listed_and_shown_whole(page, gateway):
    page.goto("/add-problem")
    page.get_by_label("Name").fill("work")
    choose(page, {"workload.py": "from helper import get_model\ndef run(m): ...", "helper.py": "def get_model(): ..."})
    press(page, "Add the problem")
    expect(page.locator("#files")).to_contain_text("def get_model()")
    shown(page, "/workloads").get_by_role("link", name="work", exact=True).click()
    study = gateway.studies.create("work", StudySettings()).id
    page.reload()
    expect(page.locator(f'a[href="/workloads/{study}"]').first).to_be_visible()


def test_attempts_on_equal_versions_are_compared_and_an_old_one_is_resubmitted_to_the_newest(page, gateway, problem):
    first = judged(gateway, correct(2))
    gateway.add_problem(problem_from_source("relu", f"{PROBLEM}# changed")), gateway.add_problem(problem)
    third = judged(gateway, correct(4))
    expect(shown(page, f"/compare?id={first}&id={third}")).to_contain_text("The second is 2.00 times as fast")
    gateway.add_problem(problem_from_source("twin", PROBLEM))
    expect(shown(page, "/problems/twin")).to_contain_text("2 correct")
    newest = gateway.add_problem(problem_from_source("relu", f"{PROBLEM}# again"))
    shown(page, f"/attempts/{first}").get_by_role("link", name="Edit and resubmit").click()
    expect(page.get_by_role("link", name="Use that version")).to_be_in_viewport()
    press(page, "Submit")
    expect(page.locator("#headline")).to_be_visible()
    assert gateway.get(page.url.rpartition("/")[2]).problem_id == newest.id


def test_a_failed_recheck_is_listed_as_failed_and_a_wide_bound_leaves_the_problem_sound(page, gateway):
    gateway.verify(judged(gateway, correct()))
    finish(gateway, claim(gateway), WRONG)
    expect(shown(page, "/attempts?status=failed")).to_contain_text("0 correct, 2 failed")
    weak = correct().model_copy(update={"warnings": [Notice(code="weak_problem", message="Anything passes.")]})
    judged(gateway, weak, options=Options(tolerances={"fp32": {"atol": 1000}}))
    expect(shown(page, "/")).not_to_contain_text("could pass them")


def test_a_conversations_last_call_shows_its_refusal(page, gateway):
    run = gateway.runs.create("relu", RunSettings()).id
    propose(gateway, run, 1, WRONG, conversation=1, turn=Turn(api="chat"))
    edit = ToolCall(id="b", name="edit_kernel", arguments=json.dumps({"old_text": "absent", "new_text": ""}))
    turn = Turn(api="chat", calls=[edit])
    gateway.runs.save(run, Proposal(number=2, turn=turn, origin="model", label="turn", conversation=1))
    expect(shown(page, f"/runs/{run}/conversations/1").get_by_text("Attempt 1 does not hold old_text")).to_be_visible()
