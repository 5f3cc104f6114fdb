"""The model clients, against a scripted server."""

import sys
import threading

import psutil
import pytest
from kernelloop.agent.models.base import Prompt
from kernelloop.agent.models.choose import choose_model
from kernelloop.agent.settings import HostSettings, RunSettings

from kernelloop.errors import ProblemError

PROMPT = Prompt("The rules.", "The request.")
BILLING = [
    (429, {"error": {"type": "insufficient_quota", "message": "No quota"}}),
    (429, {"error": {"code": "project_spend_limit_exceeded", "message": "No quota"}}),
    (429, {"error": {"type": "rate_limit_error", "error_code": "enforced_spend_limit_reached", "message": "No quota"}}),
    (402, {"error": {"message": "No quota"}}),
    (200, {"error": {"code": 402, "message": "No quota"}}),
]


def ask(endpoint, *script, notes=None, **settings):
    endpoint.script = script
    note = (notes if notes is not None else []).append
    model = choose_model(RunSettings(**endpoint.settings, **settings), HostSettings(endpoint.url), note)
    return model.ask(PROMPT, 500, threading.Event())


def ask_command(command, **settings):
    return choose_model(RunSettings(**settings), HostSettings(command=command), print).ask(PROMPT, 1, threading.Event())


def test_a_stream_is_joined_and_counted(endpoint, key):
    text = "A long reply, with \u2028 and é in it. " * 9
    reply = ask(endpoint, text)
    assert (reply.text, reply.spent.input, reply.spent.output, reply.cut_off) == (text, 1000, 100, False)
    [request] = endpoint.requests
    routes = {"openai": "/v1/chat/completions", "responses": "/v1/responses", "anthropic": "/v1/messages"}
    assert (request["path"], request["model"], request["stream"]) == (routes[endpoint.api], "scripted", True)
    assert (endpoint.caps, reply.spent.cache_read) == ([500], 7)
    assert request["headers"]["authorization"] == f"Bearer {key}"
    assert not {"temperature", "stop", "reasoning_effort", "output_config"} & request.keys()


def test_each_api_gets_settings_in_its_own_form(endpoint):
    ask(endpoint, "x", temperature=0.5, effort="high", thinking="adaptive", reply_tokens_field="max_completion_tokens")
    [request] = endpoint.requests
    if endpoint.api == "openai":
        assert [request[name] for name in ("temperature", "reasoning_effort")] == [0.5, "high"]
        assert request["max_completion_tokens"] == 500 and "max_tokens" not in request
    elif endpoint.api == "responses":
        assert (request["reasoning"], request["store"]) == ({"effort": "high"}, False)
    else:
        assert request["thinking"] == {"type": "adaptive"}
        assert "temperature" not in request and request["output_config"] == {"effort": "high"}
        assert request["system"][0]["text"] == PROMPT.system


def test_a_server_that_does_not_stream(endpoint):
    body = {
        "openai": {"choices": [{"message": {"content": "whole"}}]},
        "responses": {"output": [{"type": "message", "content": [{"type": "output_text", "text": "whole"}]}]},
        "anthropic": {
            "type": "message",
            "content": [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "whole"}],
        },
    }
    reply = ask(endpoint, endpoint.answer(200, body[endpoint.api]))
    assert reply.text == "whole"
    assert reply.spent.input > 0 < reply.spent.output, "Tokens that are not reported are estimated."


@pytest.mark.parametrize("status", [408, 429, 500, 503, 529])
def test_a_passing_fault_is_retried_and_costs_nothing(endpoint, status):
    reply = ask(endpoint, endpoint.answer(status, "<html>busy</html>"), "fine")
    assert (reply.text, reply.spent.input, len(endpoint.requests)) == ("fine", 1000, 2)


def test_retries_are_bounded(endpoint):
    reply = ask(endpoint, endpoint.answer(500, {"error": {"message": "on fire"}}))
    assert reply.error.fault == "unavailable" and "on fire" in str(reply.error)
    assert len(endpoint.requests) == 5


def test_retry_after_is_followed_but_not_past_the_deadline(endpoint):
    notes = []
    brief, long = (endpoint.answer(429, {}, header) for header in ({"retry-after-ms": "200"}, {"retry-after": "9999"}))
    reply = ask(endpoint, brief, long, notes=notes)
    assert "in 0.2 s" in notes[0] and "9999 s" in str(reply.error)
    assert len(endpoint.requests) == 2


def test_a_broken_stream_is_retried_and_still_paid_for(endpoint):
    broken = endpoint.stream(endpoint.events("lost " * 100)[:6])
    reply = ask(endpoint, broken, "fine")
    assert reply.text == "fine"
    assert reply.spent[:2] == (1000 + PROMPT.tokens, 100 + 500), "Its hidden reasoning may have used the whole cap."


def test_a_stream_that_breaks_inside_an_event(endpoint):
    assert ask(endpoint, endpoint.stream(['{"choices": [{"del']), "fine").text == "fine"


@pytest.mark.parametrize("streamed", [True, False])
def test_an_error_inside_a_200_is_not_a_reply(endpoint, streamed):
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    events = endpoint.events("lost " * 30)
    step = endpoint.stream([*events[:4], error, *events[4:]]) if streamed else endpoint.answer(200, error)
    assert ask(endpoint, step, "fine").text == "fine"


@pytest.mark.parametrize(("status", "body"), BILLING)
def test_a_billing_error_is_not_retried(endpoint, status, body):
    reply = ask(endpoint, endpoint.answer(status, body), "never asked for")
    assert reply.error.fault == "refused" and "billing" in str(reply.error) and "No quota" in str(reply.error)
    assert len(endpoint.requests) == 1


def test_a_key_that_is_quoted_back_is_hidden(endpoint, key):
    notes = []
    busy, refusal = (endpoint.answer(status, {"error": {"message": f"Bad key {key}"}}) for status in (503, 401))
    reply = ask(endpoint, busy, refusal, notes=notes)
    assert "Bad key [key]" in str(reply.error) and "Bad key [key]" in notes[0]
    assert ask(endpoint, f"x = '{key}'\0").text == "x = '[key]'"


def test_the_deadline_ends_a_request(endpoint):
    assert ask(endpoint, endpoint.hang, reply_seconds=0.3).error.fault == "deadline"


@pytest.mark.slow
def test_a_request_that_is_given_up_while_it_thinks_is_charged_its_cap(endpoint):
    def think(handler):
        endpoint.stream(endpoint.events("")[:2])(handler)
        endpoint.hang(handler)

    ask(endpoint, "The SDK is imported by now.")
    assert ask(endpoint, think, reply_seconds=1).spent[:2] == (PROMPT.tokens, 500)


def test_a_refusal_is_named_and_not_retried(endpoint):
    reply = ask(endpoint, endpoint.stream(endpoint.events("", refusal="Not that.")), "never asked for")
    assert (reply.error.fault, len(endpoint.requests), reply.spent.input) == ("refused", 1, 1000)
    assert "refused" in str(reply.error) and "Not that." in str(reply.error)
    assert ("frontier_llm" in str(reply.error)) == (endpoint.api == "anthropic")


def test_a_server_that_names_the_other_field_for_the_cap_gets_it(serve_api):
    endpoint = serve_api("openai")
    unsupported = {"error": {"message": "'max_tokens' is not supported. Use 'max_completion_tokens' instead."}}
    assert ask(endpoint, endpoint.answer(400, unsupported), "fine").text == "fine"
    assert endpoint.requests[1]["max_completion_tokens"] == 500


def test_openai_itself_and_a_server_that_asks_for_it_get_responses(serve_api):
    endpoint = serve_api("responses")
    assert (
        choose_model(RunSettings(model="openai/x"), HostSettings("https://api.openai.com"), print).api == "responses x"
    )
    endpoint.settings = {"model": endpoint.model}
    only_there = endpoint.answer(404, {"error": {"message": "This model is only supported in v1/responses"}})
    assert ask(endpoint, only_there, "fine").text == "fine"


def test_cached_input_has_its_own_price():
    prices = {"input_price": 10, "output_price": 50}
    anthropic = RunSettings(model="anthropic/x", **prices)
    assert anthropic.cost(10**6, 0, 500_000, 100_000) == pytest.approx(4 + 0.5 + 2)
    assert anthropic.worst_cost(10**6, 0) == 20
    assert RunSettings(model="openai/x", cached_price=1, **prices).cost(10**6, 10**5, 500_000) == 5 + 0.5 + 5


def test_a_cut_off_reply_says_so(endpoint):
    assert ask(endpoint, endpoint.stream(endpoint.events("half", cut_off=True))).cut_off


@pytest.mark.parametrize(
    ("settings", "host", "cause"),
    [
        ({"model": "anthropic/x"}, {}, "ANTHROPIC_API_KEY"),
        ({"model": "openai/x"}, {"base_url": "localhost:8080"}, "base URL must be"),
        ({}, {"base_url": "http://127.0.0.1/v1"}, "needs a model"),
        ({"model": "openai/x"}, {"command": "cat"}, "not both"),
    ],
)
def test_a_model_that_cannot_be_asked_is_named(monkeypatch, settings, host, cause):
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ProblemError, match=cause):
        choose_model(RunSettings(**settings), HostSettings(**host), print)


def test_a_command_reads_the_prompt_and_writes_the_reply():
    assert ask_command("tr a-z A-Z").text == PROMPT.text.upper()
    assert "status 3. sorry" in str(ask_command("echo sorry >&2; exit 3").error)
    assert ask_command("no-such-program-here").error.fault == "refused"


def test_a_command_past_its_deadline_is_ended_with_its_children(tmp_path):
    reply = ask_command(
        f"{sys.executable} -c 'import time; time.sleep(99)' & echo $! > {tmp_path}/pid; wait", reply_seconds=1
    )
    assert reply.error.fault == "deadline"
    child = int((tmp_path / "pid").read_text())
    try:
        assert psutil.Process(child).status() == psutil.STATUS_ZOMBIE or psutil.Process(child).wait(5) is None
    except psutil.NoSuchProcess:
        assert not psutil.pid_exists(child)
