"""A study's page tells its endings apart, and offers a next step for each."""

import html
import re

import pytest
import torch
from browsing import press, shown
from fastapi.testclient import TestClient
from kernelloop.agent.ledger import Outcome, Proposal
from kernelloop.agent.settings import HostSettings, RunSettings
from kernelloop.optimizer.plans import Plan, PlanResult
from kernelloop.optimizer.records import BEING_COMPILED, Decision, StudyProgress, StudySettings, TargetSearch
from kernelloop.optimizer.workload.report import WorkloadProfile, WorkloadTarget
from kernelloop.problems.captured.storage import save
from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.problems.spec import Problem
from kernelloop.sandbox.options import Options
from kernelloop.service.dashboard.study_form import fields_of, settings_in, without_flags
from service_doubles import WRONG, claim, finish
from service_harness import TOKEN
from tiny_studies import KERNEL, workload_source

SETTINGS = StudySettings(optimize=True, search=RunSettings(model="openai/mine", attempts=7))
TARGETS = [
    WorkloadTarget(name=name, class_name=name, instances=1, calls=1, share=0.3, most_gain=1.4)
    for name in ("First", "Second", "Third")
]
PROFILE = WorkloadProfile(seconds=0.02, operators=2, bound_by="the host", targets=TARGETS)
RAISED = (
    "problem.py:9, in run\n    loss.backward()\nRuntimeError: no grad\nFor a workload that trains, pass --backward."
)


@pytest.fixture
def client(app, gateway, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    gateway.add_problem(problem_from_source("tiny", workload_source()))
    return TestClient(app, headers={"Authorization": f"Bearer {TOKEN}"})


def stored_study(gateway, ending, message="", search=None):
    """With one run, whose ending is `search`."""
    study, run = gateway.studies.create("tiny", SETTINGS).id, gateway.runs.create("relu", SETTINGS.search).id
    gateway.runs.save(run, Proposal(number=1, origin="model", label="try", input_tokens=1200, output_tokens=34))
    progress = StudyProgress(profile=PROFILE, chosen=["First", "Second"], run=run, step="searching for a kernel")
    gateway.studies.save(study, progress := progress.model_copy(update={"searches": {"First": TargetSearch(run=run)}}))
    if search:
        gateway.runs.finish(run, outcome := Outcome(ending=search, message="It needs --accept narrow_domain to win."))
        decision = Decision(target="First", class_name="First", run=run, reason=outcome.message)
        searches = {"First": TargetSearch(run=run, outcome=outcome)}
        progress = progress.model_copy(update={"searches": searches, "decisions": [decision]})
    gateway.studies.save(study, progress.ended(Outcome(ending=ending, message=message)) if ending else progress)
    return study, run


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.text)).split())


@pytest.mark.parametrize(
    ("ending", "message", "search", "badge", "words", "steps"),
    [
        ("refused", "A search failed. 401.", "refused", "failed", "Once the cause is gone", ["Resume"]),
        ("refused", RAISED, None, "failed", "tick the setting “Backward”", ["Edit the workload", "Resume"]),
        ("error", "Its node was lost.", None, "failed", "says nothing of the workload", ["Resume"]),
        ("stopped", "A search was stopped.", "stopped", "stopped", "The study ended before its turn", ["Resume"]),
        ("unmeasured", "Too busy.", "unmeasured", "unmeasured", "When the machine is quieter", ["Resume"]),
        ("seconds", "Its time was used up.", "stopped", "out of time", "the same time again", ["Resume"]),
        (None, "", None, "interrupted", "went silent while searching", ["Resume"]),
        ("exhausted", "No gain found.", "attempts", "no gain", "Higher limits", []),
    ],
)
@pytest.mark.usefixtures("client")
def test_each_ending_has_its_own_words_and_next_steps(
    page, gateway, monkeypatch, ending, message, search, badge, words, steps
):
    study, _ = stored_study(gateway, ending, message, search)
    monkeypatch.setattr("kernelloop.service.store.runs.SILENT_SECONDS", -1)
    text = shown(page, f"/workloads/{study}").inner_text()
    assert page.locator("h1 .badge").inner_text() == badge and words in text and "--" not in text
    assert page.locator("#standing :is(button, .button)").all_inner_texts() == [*steps, "Try other settings"]
    if steps:
        with page.expect_navigation():
            press(page, "Resume")
    else:
        page.request.post(f"/workloads/{study}/resume")
    assert (gateway.studies.get(study).result, gateway.studies.get(study).settings) == (
        "queued" if steps else badge,
        SETTINGS,
    )


def test_an_interrupted_study_is_not_said_to_be_compiling(client, gateway, monkeypatch):
    study = gateway.studies.get(stored_study(gateway, None)[0])
    plans = [PlanResult(name="torch.compile default", plan=Plan(compile_mode="default"), reason=BEING_COMPILED)]
    gateway.studies.save(study.id, study.progress.model_copy(update={"plans": plans}))
    assert BEING_COMPILED in text_of(client.get(f"/workloads/{study.id}"))
    monkeypatch.setattr("kernelloop.service.store.runs.SILENT_SECONDS", -1)
    assert "default The study was interrupted first." in text_of(client.get(f"/workloads/{study.id}"))


def test_advice_names_the_forms_settings_and_leaves_the_users_code_alone():
    code = "    run('train --model big')\nKeyError: '--model'\n"
    told = without_flags(f"{code}It gave no result. --timeout raises that. --allow-read /data lets it read more.")
    assert told.startswith(f"{code}It gave no result. The setting “Timeout” raises that. Add the files")


def test_a_study_and_its_live_run_lead_to_each_other(page, client, gateway):
    study, run = stored_study(gateway, None)
    text = " ".join(shown(page, f"/workloads/{study}").inner_text().split())
    assert "1,234 tokens openai/mine" in text
    assert re.search("First.*is being sought.*Second.*waits for its turn.*Third.*Too little", text)
    gateway.runs.finish(run, Outcome(ending="stopped", message=""))
    page.get_by_role("link", name="Watch its run").click()
    page.wait_for_url(f"/runs/{run}")
    assert "terminal" not in page.inner_text("main") and not page.get_by_role("button", name="Resume").count()
    page.locator(f'main a[href="/workloads/{study}"]').first.click()
    page.wait_for_url(f"/workloads/{study}")
    assert client.post(f"/v1/runs/{run}/resume").json()["error"]["code"] == "part_of_study"


def test_the_form_is_filled_in_again_with_a_studys_settings(client, gateway):
    judging = {"accept_warnings": ("narrow_domain",), "tolerances": {"fp16": {"atol": 0.02}, "fp32": {"rtol": 1e-5}}}
    options = Options(device="cpu", timeout=30, allow_tf32=False, backward=True, **judging)
    search = RunSettings(options=options, start_from=KERNEL, memory=False, tools=True, plateau=4, temperature=0.5)
    settings = StudySettings(optimize=True, only=["A", "B"], eager_only=True, memory_gib=2, search=search)
    assert settings_in({**fields_of(settings), "optimize": "on"}) == settings
    page = client.get(f"/workloads/{gateway.studies.create('tiny', settings).id}/again").text
    names = {*RunSettings.model_fields, *fields_of(settings)}
    assert {name for name in names if f'name="{name}"' not in page} == {"options", "against_compile", "needs_base_url"}
    assert all(each in page for each in ("<details open>", 'value="A, B"', 'name="eager_only" checked', "return x + x"))


def test_a_study_with_a_base_url_is_not_taken_to_the_servers_endpoint(client, gateway):
    search = HostSettings("http://127.0.0.1:9/v1").noted_in(SETTINGS.search)
    study = gateway.studies.create("tiny", StudySettings(optimize=True, search=search)).id
    gateway.studies.save(study, StudyProgress(outcome=Outcome(ending="stopped", message="")))
    page = client.get(f"/workloads/{study}")
    assert "base URL is not stored" in text_of(page) and "/resume" not in page.text
    assert client.post(f"/v1/workloads/{study}/resume").json()["error"]["code"] == "needs_base_url"
    assert "openai/mine" not in re.search(r'<input[^>]*name="model"[^>]*>', client.get(f"{page.url}/again").text)[0]


def test_the_form_takes_tolerances_as_the_command_line_does(client):
    found = settings_in({"tolerances": " fp16=2e-2, fp32=1e-4, 1e-3 "}).search.options.tolerances
    assert {name: (x.atol, x.rtol) for name, x in found.items()} == {"fp16": (0.02, 0.02), "fp32": (1e-4, 1e-3)}
    for wrong in ("fp16", "fp9=1", "fp16=1,2,3", "fp16=-1"):
        with pytest.raises(ValueError, match="tolerances"):
            settings_in({"tolerances": wrong})


def test_an_attempts_page_names_a_recorded_call_by_its_sizes(client, gateway, tmp_path):
    save([torch.zeros(8, 64)], tmp_path / "call37", [])
    files = {path.name: path.read_bytes() for path in tmp_path.glob("call37*")} | {"problem.py": b""}
    attempt = gateway.submit(Problem(name="layer", format="captured", files=files), KERNEL)
    finish(gateway, claim(gateway), WRONG.model_copy(update={"feedback": "For call=call37: wrong"}))
    assert "For float32[8, 64]: wrong" in text_of(client.get(f"/attempts/{attempt.id}"))


def test_a_page_lists_matches_and_near_misses_as_text(client, gateway):
    found = {"matches": [{"operator": "rms_norm", "count": 5}]}
    found["near_misses"] = [{"operator": "attention", "module": "<b>Mine", "reason": "its cache is not contiguous"}]
    study, profile = gateway.studies.create("tiny", SETTINGS).id, WorkloadProfile(**PROFILE.model_dump() | found)
    gateway.studies.save(study, StudyProgress(profile=profile))
    text = text_of(client.get(f"/workloads/{study}"))
    assert "5 rms_norm" in text and "attention in <b>Mine: its cache is not contiguous" in text
