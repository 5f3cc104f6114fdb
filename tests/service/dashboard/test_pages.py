"""What pages show and refuse, given chosen verdicts."""

import html
import re

import pytest
from fastapi.testclient import TestClient
from kernelloop.agent.ledger import Outcome, Proposal
from kernelloop.agent.settings import RunSettings
from kernelloop.problems.findings import Draw, DrawReport, OutputError
from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.sandbox.times import CaseResult, KernelTime, Speedup, Timing
from kernelloop.sandbox.verdict import Diagnostic, Notice, Verdict
from kernelloop.service.records.attempts import Details
from kernelloop.service.store import tokens
from service_doubles import A100, WRONG, claim, correct, finish, judged, propose
from service_harness import PROBLEM, TOKEN, eventually

HTML = "<blink a='\"'>"
PAGES = ["/", "/attempts", "/runs", "/problems", "/problems/relu", "/problems/gibbs", "/compare"]


@pytest.fixture
def stranger(app):
    return TestClient(app, follow_redirects=False)


@pytest.fixture
def client(stranger):
    stranger.get("/login", params={"token": TOKEN})
    return stranger


def text_of(client, path):
    response = client.get(path)
    assert response.status_code == 200, response.text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", response.text)).split())


def post(client, path, headers=None, files=None, **fields):
    key = re.search(r'name="form_key" value="(\w+)"', client.get("/problems").text)[1]
    return client.post(path, data={"form_key": key, "problem": "relu"} | fields, headers=headers, files=files)


def log_in_as(client, gateway, role):
    with gateway.service.database.write() as connection:
        token = tokens.create(connection, role, role)
    client.get("/login", params={"token": token})


def test_every_page_needs_a_token_and_takes_it_as_a_header(stranger, gateway):
    attempt, run = judged(gateway, correct(), "secret = 1"), gateway.runs.create("relu", RunSettings()).id
    for path in [*PAGES, f"/runs/{run}", *(f"/attempts/{attempt}{end}" for end in ("", "/source", "/export"))]:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Cookie": "kernelloop=wrong"}):
            refused = stranger.get(path, headers=headers)
            assert (refused.status_code, "secret" in refused.text) == (401, False), path
        page = stranger.get(path, headers={"Authorization": f"Bearer {TOKEN}"})
        assert page.status_code == 200, path
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]


@pytest.mark.parametrize("wanted", ["//elsewhere.invalid", "/\\elsewhere.invalid", "http://elsewhere.invalid", "/\t/x"])
def test_login_leads_only_to_our_own_pages(stranger, wanted):
    assert stranger.get("/login", params={"token": TOKEN, "next": wanted}).headers["Location"] == "/"


def test_login_returns_to_the_page_that_was_asked_for(stranger):
    wanted = html.unescape(re.search(r'name="next" value="(.*?)"', stranger.get("/attempts?a=1&b=2").text)[1])
    assert stranger.post("/login", data={"token": "wrong", "next": wanted}).status_code == 401
    reply = stranger.post("/login", data={"token": TOKEN, "next": wanted})
    assert reply.headers["Location"] == "/attempts?a=1&b=2"
    assert {"HttpOnly", "SameSite=lax"} <= set(reply.headers["Set-Cookie"].split("; "))


@pytest.mark.parametrize("path", ["/attempts", "/runs", "/audits", "/logout", "/runs/x/stop", "/attempts/x/cancel"])
def test_forms_from_other_sites_are_refused(client, gateway, path):
    assert post(client, path, source="pass", form_key="").status_code == 403
    assert post(client, path, {"Origin": "http://testserver:81"}, source="pass").status_code == 403
    assert post(client, path, {"Sec-Fetch-Site": "same-site"}, source="pass").status_code == 403
    assert (gateway.queue_state().queued, gateway.runs.page().items) == (0, [])


def test_roles_hold_in_forms(client, gateway):
    queued = gateway.submit("relu", "pass").id
    log_in_as(client, gateway, "read")
    assert "<textarea" not in client.get("/problems/relu").text
    assert post(client, "/attempts", source="pass").status_code == 403
    log_in_as(client, gateway, "submit")
    assert post(client, "/runs", model="openai/any").status_code == 403
    assert post(client, f"/attempts/{queued}/cancel").status_code == 403
    assert post(client, "/attempts", source="pass").status_code == 303
    with gateway.service.database.write() as connection:
        tokens.revoke(connection, "submit")
    eventually(lambda: client.get("/").status_code == 401, 5)


def test_a_refused_form_keeps_what_was_typed(client):
    reply = post(client, "/attempts", source="\nkeep = '<\x0c>'", hardware="TPU")
    assert reply.status_code == 400
    assert "There is no device of model TPU" in reply.text
    assert ">\n\nkeep = &#39;&lt;\x0c&gt;&#39;</textarea>" in reply.text
    assert "attempts: Input should be greater" in post(client, "/runs", attempts="0").text
    assert post(client, "/attempts", source="x" * 2_200_000).status_code == 413


def test_a_file_is_read_as_it_was_saved(client, gateway):
    reply = post(client, "/attempts", files={"file": ("k.py", "é = 1\r\n".encode("utf-16"))}, compile="on")
    attempt = gateway.get(reply.headers["Location"].rpartition("/")[2], source=True)
    assert (attempt.source, attempt.options.baselines) == ("é = 1\n", ("eager", "compile"))


@pytest.mark.parametrize(
    "path",
    [
        *("/attempts/none", "/attempts/%00", "/runs/none", "/runs/none?page=0", "/problems/none", "/static/.."),
        *("/attempts?status=fine", "/attempts?label=x", "/compare?id=a&id=b", "/problems/relu?parent=none"),
    ],
)
def test_a_bad_address_gets_a_page_that_says_so(client, path):
    reply = client.get(path.replace("..", "%2e%2e"))
    assert reply.status_code in (404, 422)
    assert 'role="alert"' in reply.text


def test_whatever_others_wrote_stays_text(client, gateway):
    problem = gateway.add_problem(problem_from_source(HTML, f'"""{HTML}"""\n{PROBLEM}')).id
    draw = Draw(operator=HTML, distribution=HTML, shape=[1], dtype=HTML, device=HTML)
    error = OutputError(
        output=HTML, dtype=HTML, shape=[2], index=[0], got=1, expected=0, error=1, bound=0, wrong=1, pattern=HTML
    )
    kernel = KernelTime(name=HTML, launches=0, total_us=0, custom=True)
    times = {HTML: Timing(median_us=0, calls=0, samples_us=[0, float("inf")])}
    texts = {
        "feedback": HTML + "\x1b[2J\u202e",
        "output": HTML,
        "code": HTML,
        "warnings": [Notice(code=HTML, message=HTML)],
        "diagnostics": [Diagnostic(line=1, message=HTML)],
        "errors": [error],
        "draws": DrawReport(reference=[draw], candidate=[], suggestion=HTML),
        "cases": [CaseResult(name=HTML, weight=1, times=times, speedup={}, confirmable_us=0, kernels=[kernel])] * 2,
    }
    run = gateway.runs.create(problem, RunSettings()).id
    said = {"label": HTML, "source": f"x = '''{HTML}'''", "prompt": HTML, "reply": HTML}
    first = propose(gateway, run, 1, WRONG.model_copy(update=texts), **said)
    second = propose(gateway, run, 2, correct(hardware=HTML).model_copy(update=texts), parent=first, label=HTML)
    gateway.runs.save(run, Proposal(number=3, origin="model", skipped=HTML, **said))
    gateway.runs.finish(run, Outcome(ending="error", message=HTML))
    details = [f"/attempts/{first}", f"/attempts/{second}", f"/runs/{run}", f"/runs/{run}/proposals/3"]
    details.append(f"/problems/{problem}")
    for path in [*PAGES[:4], *details, f"/compare?id={first}&id={second}", f"/problems/{problem}?parent={first}"]:
        assert HTML in text_of(client, path), path
        assert not re.search("<blink|[\x1b\u202e]", client.get(path).text), path


def test_a_run_shows_every_proposal_under_the_best_so_far(client, gateway):
    run = gateway.runs.create("relu", RunSettings(input_price=1, output_price=1)).id
    first = propose(gateway, run, 1, correct(2), cost=0.25, input_tokens=1000)
    propose(gateway, run, 2, WRONG, cost=0.5)
    best = propose(gateway, run, 3, correct(8), parent=first)
    propose(gateway, run, 4, correct(4))
    assert "Stop the run" in text_of(client, f"/runs/{run}")
    both = correct(8).speedup | {"compile": Speedup(ratio=2.5, low=2.4, high=2.6)}
    again = propose(
        gateway, run, 5, correct(8).model_copy(update={"speedup": both}), origin="confirmation", parent=best
    )
    gateway.runs.finish(run, Outcome(ending="attempts", message="Done.", best=again))

    page, text = client.get(f"/runs/{run}").text, text_of(client, f"/runs/{run}")
    assert re.findall(r'<a class="(\w+)" tabindex', page) == ["best", "failed", "best", "correct", "confirmation"]
    assert re.findall(r"<b>(\d)</b> try", page) == ["1", "3", "5", "2", "4"]
    assert all(part in text for part in ("torch.compile 3.20", "$0.75", "1,000 tokens", "4 correct, 1 incorrect"))
    assert "Stop the run" not in text
    assert "data-live" not in page


def test_filters_carry_over_to_the_next_page(client, gateway):
    wrong = judged(gateway, WRONG)
    labelled = [gateway.submit("relu", "pass", details=Details(labels={"a": "b"})).id for _ in range(51)]
    page = client.get("/attempts?label=a%3Db&status=&problem=relu").text
    older = client.get("/attempts" + html.unescape(re.search(r'href="(\?[^"]*)" rel="next"', page)[1])).text
    assert re.findall(r'name="id" value="(\w+)"', page + older) == labelled[::-1]
    assert re.findall(r'name="id" value="(\w+)"', client.get("/attempts?status=incorrect").text) == [wrong]


@pytest.mark.parametrize(
    ("second", "finding"),
    [
        (correct(4), "The second is 2.00 times as fast."),
        (correct(1), "The first is 2.00 times as fast."),
        (correct(2.02), "neither is known to be faster"),
        (correct(4, A100), "different hardware"),
        (Verdict(status="built", feedback=""), "not both correct"),
    ],
)
def test_a_comparison_claims_only_what_was_measured(client, gateway, second, finding):
    assert finding in text_of(client, f"/compare?id={judged(gateway, correct(2))}&id={judged(gateway, second)}")


def test_a_leader_is_shown_with_its_second_measurement(client, gateway):
    attempt = judged(gateway, correct(3.5))
    assert "not yet" in text_of(client, "/problems/relu")
    gateway.verify(attempt)
    finish(gateway, claim(gateway), correct(3.25))
    for path in ("/", "/problems/relu"):
        assert re.search(r"Measured again.* 3\.50\S \S+ 3\.25", text_of(client, path)), path


def test_a_name_that_reorders_text_can_be_followed_and_filtered_by(client, gateway):
    gateway.add_problem(problem_from_source(name := "odd\u202ename", f"{PROBLEM}# odd"))
    attempt = gateway.submit(name, "pass").id
    assert client.get(f"/problems/{name}").status_code == 200
    shown = html.unescape(re.search(r'name="problem" value="(.*?)"', client.get(f"/attempts?problem={name}").text)[1])
    assert attempt in client.get("/attempts", params={"problem": shown}).text
