"""No form loses work, and each page counts what it says. These need no JavaScript."""

import html
import io
import json
import re
import zipfile

import pytest
from fastapi.testclient import TestClient
from kernelloop.agent.ledger import Outcome, Proposal
from kernelloop.agent.settings import RunSettings
from kernelloop.agent.turns import ToolCall, Turn
from kernelloop.optimizer.records import StudyProgress, StudySettings
from kernelloop.problems.bundles import files_in
from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.sandbox.options import Options
from kernelloop.sandbox.verdict import Notice
from kernelloop.service.dashboard.study_form import settings_in
from kernelloop.service.store import tokens
from service_doubles import WRONG, claim, correct, finish, judged, propose
from service_harness import PROBLEM, TOKEN

FOLDER = {"problem.py": f"import helper\n{PROBLEM}".encode(), "helper.py": b"WEIGHTS = 'w.pt'\n", "w.pt": b"\0\xff"}
WORKLOAD = {"workload.py": b"from helper import get_model\ndef run(model): ...\n", "helper.py": b"def get_model(): ..."}
KERNEL = {"candidate.py": b"class ModelNew: ...\n", "kernel.cu": b"// mine\n"}


@pytest.fixture
def client(app):
    return TestClient(app, headers={"Authorization": f"Bearer {TOKEN}"})


def send(client, page, action, chosen=None, **typed):
    """Sends the page's form as a browser would: what it holds, with what is typed and chosen now."""
    form = re.search(rf'<form[^>]* method="post" action="{action}".*?</form>', page.text, re.DOTALL)[0]
    held = re.findall(r'<input (?:type="hidden" )?name="(\w+)" value="([^"]*)"', form)
    held += re.findall(r'<textarea id="\w+" name="(\w+)"[^>]*>\n?(.*?)</textarea>', form, re.DOTALL)
    fields = {name: html.unescape(value).replace("\n", "\r\n") for name, value in held} | typed
    return client.post(action, data=fields, files=[("file", each) for each in (chosen or {}).items()] or None)


def add(client, chosen, **typed):
    return send(client, client.get("/add-problem"), "/problems", chosen, **typed)


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page.text)).split())


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(f"folder/{name}", content)
    return {"mine.zip": file.getvalue()}


@pytest.mark.parametrize("pack", [dict, zipped])
@pytest.mark.parametrize("typed", [{}, {"source": "half an idea"}])
def test_files_outlive_two_refusals_and_a_confirmation(client, gateway, pack, typed):
    page = add(client, pack(FOLDER), name="x" * 201, **typed)
    page = send(client, page, "/problems", name="relu")
    assert page.status_code == 409 and typed.get("source", "import helper") in page.text
    page = send(client, page, "/problems", replace="relu")
    assert gateway.problem_summary("relu").version == 2 and dict(gateway.problem("relu").files) == FOLDER
    assert "WEIGHTS = 'w.pt'" in text_of(page)
    assert client.get(re.search(r'href="(/files/\w+/w.pt)"', page.text)[1]).content == FOLDER["w.pt"]


def test_a_bad_zip_is_named_and_the_example_is_never_added_in_its_place(client, gateway):
    page = add(client, {"mine.zip": b"not one", "w.pt": b"\0\xff"}, name="mine")
    assert "mine.zip is not a zip file" in page.text and "Leave out w.pt" in page.text
    assert send(client, page, "/problems").status_code == 400
    send(client, page, "/problems", {name: FOLDER[name] for name in ("problem.py", "helper.py")})
    assert dict(gateway.problem("mine").files) == FOLDER


def test_typed_source_takes_helpers_and_says_which_files_it_left_out(client, gateway):
    refused = add(client, {"other.py": b"x = 1"}, name="mine", source=PROBLEM)
    assert "does not use other.py" in refused.text
    page = send(client, refused, "/problems", {"helper.py": b""}, source=FOLDER["problem.py"].decode())
    assert sorted(gateway.problem("mine").files) == ["helper.py", "problem.py"] and "names them: other.py" in page.text


def test_a_workload_of_several_files_is_listed_edited_and_deleted(client, gateway):
    weights = {"model.pt": b"\0" * 5000, "old.pt": b"\0"}
    page = add(client, WORKLOAD | weights, name="work")
    assert "def get_model()" in text_of(page) and ">work</a>" in client.get("/workloads").text
    study = gateway.studies.create("work", StudySettings()).id
    gateway.studies.save(study, StudyProgress(outcome=Outcome(ending="exhausted", message="")))
    edited = f"{WORKLOAD['workload.py'].decode()}# edited\n"
    asked = send(client, client.get("/add-problem?like=work"), "/problems", source=edited, drop="old.pt")
    page = send(client, asked, "/problems", replace="work")
    assert gateway.problem("work@2").files == WORKLOAD | {
        "workload.py": edited.encode(),
        "model.pt": weights["model.pt"],
    }
    assert f"/workloads/{study}" in page.text
    asked = client.get("/delete?problem=work")
    assert "removes 2 problems, 1 study" in asked.text and gateway.problem("work")
    assert "freed 5.0 kB" in send(client, asked, "/delete").text and ">work</a>" not in client.get("/workloads").text


def test_no_page_gives_away_another_tokens_weights(client, gateway):
    problem = add(client, FOLDER, name="mine").url.path.rpartition("/")[2]
    with gateway.service.database.write() as connection:
        client.headers["Authorization"] = f"Bearer {tokens.create(connection, 'bob', 'submit')}"
    page = client.get(f"/problems/{problem}").text
    assert "belongs to another token" in page and "<textarea" not in page
    assert [client.get(f"/files/{problem}/{name}").status_code for name in FOLDER] == [200, 200, 403]
    form = client.get("/add-problem?like=mine")
    assert send(client, form, "/problems", name="copy").status_code == 403
    assert "no longer kept" in send(client, form, "/problems", name="copy", like="").text


@pytest.mark.parametrize("pack", [dict, zipped])
@pytest.mark.parametrize("typed", ["", "an earlier idea"])
def test_a_kernels_files_outlive_a_refusal(client, gateway, pack, typed):
    page = send(client, client.get("/problems/relu"), "/attempts", pack(KERNEL), source=typed, options="{")
    assert page.status_code == 422 and typed in page.text
    attempt = send(client, page, "/attempts", options="").url.path.rpartition("/")[2]
    assert files_in(gateway.get(attempt, source=True).source) == {name: x.decode() for name, x in KERNEL.items()}


def test_the_study_form_sets_limits_and_survives_a_wrong_model(client, gateway):
    page = send(client, add(client, WORKLOAD, name="work"), "/workloads", model="gpt", attempts="7", optimize="on")
    assert "model: write it as openai/NAME" in page.text and 'value="gpt"' in page.text and 'value="7"' in page.text
    found = settings_in({"optimize": "on", "attempts": "7", "only": "A, B", "frozen_weights": "on", "device": "cpu"})
    assert (found.optimize, found.only, found.frozen_weights) == (True, ["A", "B"], True)
    assert (found.search.attempts, found.search.options.device) == (7, "cpu") and not found.eager_only


def test_equal_contents_are_one_problem_under_any_version_or_name(client, gateway, problem):
    first = judged(gateway, correct(2))
    gateway.add_problem(problem_from_source("relu", f"{PROBLEM}# changed")), gateway.add_problem(problem)
    third = judged(gateway, correct(4))
    assert "The second is 2.00 times as fast" in client.get(f"/compare?id={first}&id={third}").text
    gateway.add_problem(problem_from_source("twin", PROBLEM))
    for path in ("/problems/twin", "/attempts?problem=twin", "/attempts?problem=relu&version=all"):
        assert "2 correct" in text_of(client.get(path)), path


def test_resubmitting_goes_to_the_newest_version_and_offers_the_old(client, gateway):
    old = gateway.get(judged(gateway, WRONG))
    new = gateway.add_problem(problem_from_source("relu", f"{PROBLEM}# changed"))
    page = client.get(re.search(r'href="([^"]*)">Edit and resubmit', client.get(f"/attempts/{old.id}").text)[1])
    assert gateway.get(send(client, page, "/attempts").url.path.rpartition("/")[2]).problem_id == new.id
    page = client.get(re.search(r'href="([^"]*)">Use that version', page.text)[1])
    assert "This goes to version 1, an older one" in page.text.partition('id="submit"')[2]


def test_a_failed_recheck_counts_as_failed_and_a_wide_bound_leaves_the_problem_sound(client, gateway):
    gateway.verify(refuted := judged(gateway, correct()))
    finish(gateway, claim(gateway), WRONG)
    assert "0 correct, 2 failed" in text_of(page := client.get("/attempts?status=failed")) and refuted in page.text
    assert refuted not in client.get("/attempts?status=correct").text
    weak = correct().model_copy(update={"warnings": [Notice(code="weak_problem", message="Anything passes.")]})
    judged(gateway, weak, options=Options(tolerances={"fp32": {"atol": 1000}}))
    assert "could pass them" not in client.get("/").text


def test_the_refusal_of_a_conversations_last_call_is_shown(client, gateway):
    run, said = gateway.runs.create("relu", RunSettings()).id, {"origin": "model", "label": "turn", "conversation": 1}
    propose(gateway, run, 1, WRONG, conversation=1, turn=Turn(api="chat"))
    edit = json.dumps({"old_text": "absent", "new_text": ""})
    calls = [ToolCall(id="a", name="read_problem", arguments=""), ToolCall(id="b", name="edit_kernel", arguments=edit)]
    gateway.runs.save(run, Proposal(number=2, turn=Turn(api="chat", calls=calls), **said))
    text = text_of(client.get(f"/runs/{run}/conversations/1"))
    assert "Attempt 1 does not hold old_text" in text and text.count("refused") == 1
