"""The first request works: a scripted server sends what real providers answer."""

import json
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernelloop.agent.history import History
from kernelloop.agent.models.base import Prompt, TokenLimits
from kernelloop.agent.models.choose import choose_model
from kernelloop.agent.models.faults import fault_in_body, fault_in_response
from kernelloop.agent.settings import HostSettings, RunSettings
from kernelloop.agent.turns import ToolAnswer, Turn
from kernelloop.cli.actions.doctor_model import examine_model

PROMPT = Prompt("The rules.", "The request.")
VLLM = (
    "max_tokens=32000 cannot be greater than max_model_len=max_total_tokens=8192. Please request fewer output tokens."
)
PER_MINUTE = (
    "Request too large for gpt-4o in organization org-abc on tokens per min (TPM): Limit 30000, Requested 32011. "
    "The input or output tokens must be reduced in order to run successfully."
)
RATE_LIMIT = (
    "Rate limit reached for gpt-5 in organization org-abc on tokens per min (TPM): Limit 30000, Used 22999, "
    "Requested 12528. Please try again in {}. Visit https://platform.openai.com/account/rate-limits to learn more."
)


def error(message, **others):
    return {"error": {"message": message, "type": "invalid_request_error", **others}}


def model_at(endpoint, *script, **settings):
    endpoint.script, endpoint.notes = script, []
    model = choose_model(
        RunSettings(**endpoint.settings, **settings), HostSettings(endpoint.url), endpoint.notes.append
    )
    return model, lambda prompt=PROMPT: model.ask(prompt, 32_000, threading.Event())


@pytest.mark.parametrize(
    ("status", "message", "limits"),
    [
        (400, VLLM, TokenLimits(request=8192)),
        (429, PER_MINUTE, TokenLimits(request=30000)),
        (
            400,
            "`max_tokens` must be less than or equal to `8192`, the maximum value "
            "for `max_tokens` is less than the `context_window` for this model",
            TokenLimits(8192),
        ),
        (
            400,
            "max_tokens is too large: 32000. This model supports at most 16384 completion tokens, "
            "whereas you provided 32000.",
            TokenLimits(16384),
        ),
        (
            400,
            "max_tokens: 32000 > 8192, which is the maximum allowed number of output tokens for claude-3-5-haiku",
            TokenLimits(8192),
        ),
        (400, "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", TokenLimits(8192)),
        (
            400,
            "This model's maximum context length is 16,385 tokens. However, you requested 32011 tokens",
            TokenLimits(request=16385),
        ),
        (
            422,
            "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096. Given: 11 `inputs` tokens",
            TokenLimits(request=4096),
        ),
    ],
)
def test_a_limit_that_is_named_is_taken_and_kept(serve_api, status, message, limits):
    endpoint = serve_api("openai")
    model, ask = model_at(endpoint, endpoint.answer(status, error(message)), "fine")
    assert (ask().spent[:2], ask().text, model.limits) == ((1000, 100), "fine", limits)
    cap = limits.reply or limits.request - PROMPT.tokens
    assert endpoint.caps == [32_000, cap, cap] and len(endpoint.notes) == 1


def test_a_prompt_that_no_cap_can_make_fit_is_too_long(endpoint):
    _, ask = model_at(endpoint, endpoint.answer(400, error(VLLM)))
    assert ask(Prompt("", "x" * 90_000)).error.fault == "too_long" and endpoint.caps == [32_000, 1024]


@pytest.mark.parametrize(
    ("api", "body", "field"),
    [
        ("responses", error("Encrypted content is not supported with this model.", param="include"), "include"),
        ("responses", error("Encrypted content is not supported with this model."), "include"),
        (
            "responses",
            error("Unsupported parameter: 'reasoning.effort' is not supported with this model."),
            "reasoning",
        ),
        ("openai", error("Unsupported value: 'temperature' does not support 0.5 with this model."), "temperature"),
        (
            "openai",
            {"detail": [{"type": "extra_forbidden", "loc": ["body", "stream_options"], "input": "temperature"}]},
            "stream_options",
        ),
        ("anthropic", error("system.0.cache_control: Extra inputs are not permitted"), "cache_control"),
    ],
)
def test_a_field_that_is_refused_is_left_out_and_no_other(serve_api, api, body, field):
    endpoint = serve_api(api)
    _, ask = model_at(endpoint, endpoint.answer(400, body), "fine", temperature=0.5, effort="high")
    assert (ask().text, ask().text) == ("fine", "fine") and field in endpoint.notes[0]
    first, *later = ({name: x for name, x in each.items() if name != "headers"} for each in endpoint.requests)
    assert [f'"{field}"' in json.dumps(each) for each in (first, *later)] == [True, False, False]
    assert first.keys() - later[0].keys() <= {field}


@pytest.mark.parametrize("field", ["store", "max_output_tokens", "model"])
def test_what_guards_the_users_code_or_money_is_never_left_out(serve_api, field):
    endpoint = serve_api("responses")
    _, ask = model_at(endpoint, endpoint.answer(400, error(f"Unsupported parameter: {field}")), "fine")
    assert (ask().error.fault, len(endpoint.requests)) == ("refused", 1)


def test_what_a_server_streams_and_does_not_take_back_is_left_out(serve_api):
    endpoint = serve_api("openai")
    events = endpoint.events("", calls=[("call_1", "look", "{}")])
    events[0]["choices"][0]["delta"] |= {"channel": "analysis"}

    def as_groq(handler):
        unknown = endpoint.requests[-1]["messages"][2].keys() - {"role", "content", "tool_calls"}
        faults = [
            f"'messages.2' : for 'role:assistant' the following must be satisfied"
            f"[('messages.2' : property '{x}' is unsupported)]"
            for x in unknown
        ]
        (endpoint.answer(400, error(faults[0])) if faults else endpoint.stream(endpoint.events("fine")))(handler)

    _, ask = model_at(endpoint, endpoint.stream(events), as_groq)
    turn = Turn(api="", message="Go.", items=ask().items)
    assert ask(Prompt("", "", [turn], [ToolAnswer(call="call_1", text="Seen.")])).text == "fine"
    assert len(endpoint.requests) == 3 and "channel" not in json.dumps(endpoint.requests[1]["messages"])
    assert "reasoning_content" in turn.items[0], "What is stored stays whole."


def rate_limit_in_a_200(endpoint, wait):
    fault = {"code": "rate_limit_exceeded", "message": RATE_LIMIT.format(wait)}
    opening = endpoint.events("")[:1]
    return endpoint.stream(
        {
            "openai": [{"choices": [{"delta": {"role": "assistant", "content": ""}}]}, {"error": fault}],
            "responses": [*opening, {"type": "response.failed", "response": {"error": fault, "usage": None}}],
            "anthropic": [*opening, {"type": "error", "error": {"type": "overloaded_error", **fault}}],
        }[endpoint.api]
    )


def test_an_error_before_any_output_costs_nothing_and_waits_as_asked(endpoint):
    limited = rate_limit_in_a_200(endpoint, "120ms")
    _, ask = model_at(endpoint, limited, limited, "fine", tokens=100_000)
    reply = ask()
    assert (reply.text, reply.spent[:2]) == ("fine", (1000, 100))
    assert [note.endswith("again in 0.1 s.") for note in endpoint.notes] == [True, True]


def test_an_error_after_some_output_is_still_charged(endpoint):
    events = [*endpoint.events("lost " * 30)[:4], {"type": "error", "error": {"message": "Overloaded"}}]
    _, ask = model_at(endpoint, endpoint.stream(events), tokens=100_000)
    assert ask().spent[:2] == (PROMPT.tokens, 32_000)


@pytest.mark.parametrize(
    ("wait", "seconds"), [("11.054s", 11.054), ("1m26.4s", 86.4), ("20ms", 0.02), ("2 minutes", 120)]
)
def test_the_wait_is_read_from_the_message(wait, seconds):
    fault = fault_in_response(429, {}, json.dumps({"error": {"message": RATE_LIMIT.format(wait)}}))
    assert (fault.fault, fault.retry_after) == ("transient", pytest.approx(seconds))


WORDS = st.lists(st.sampled_from(f"{VLLM} {PER_MINUTE} {RATE_LIMIT} 0 00 1e9 9s".split())).map(" ".join)
KEYS = st.sampled_from(["error", "message", "code", "param"])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.recursive(WORDS | st.none() | st.integers(), lambda x: st.lists(x) | st.dictionaries(KEYS, x), max_leaves=6))
def test_any_error_can_be_read(content):
    assert (fault_in_body(content).retry_after or 0) >= 0


def test_a_run_on_a_budget_outlasts_a_limit_and_a_rate_limit(run, serve_api):
    endpoint = serve_api("responses")
    limited = rate_limit_in_a_200(endpoint, "5ms")
    endpoint.script = [endpoint.answer(429, {"error": {"message": PER_MINUTE}}), limited, limited, "Nothing."]
    outcome, entries = run(endpoint, attempts=2, tokens=50_000, parallel=1)
    assert (outcome.ending, History(entries).tokens) == ("attempts", 2200) and max(endpoint.caps[1:]) < 30_000


def test_the_doctor_says_what_an_endpoint_supports(endpoint):
    def findings(*script):
        endpoint.script, endpoint.requests = script, []
        found = examine_model(endpoint.model, endpoint.url, endpoint.settings.get("api"))
        return {each.part: f"{each.state}: {each.detail}" for each in found}

    def repeat(handler):
        endpoint.stream(endpoint.events(f"It is {endpoint.prompts[-1]}."))(handler)

    call = endpoint.calls(("get_code", {"name": "door"}))
    found = findings(endpoint.answer(400, error(VLLM)), call, repeat)
    assert all(text.startswith("ok") for text in found.values()) and "8,192" in found["requests"]
    assert "called none" in findings("Hello.")["tools"] and "not repeat" in findings(call, "Hello.")["tools"]
    assert findings(call, endpoint.answer(400, error("Bad turn")))["tools"].startswith("broken")
    assert "do without" in findings(endpoint.answer(500, error("tools param requires --jinja flag")), "Hi.")["tools"]
    assert "Check the key" in findings(endpoint.answer(401, error("No")))["model"]
