"""OpenAI's Responses API."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

from ..turns import ToolAnswer, ToolCall
from .adapting import RequestBody
from .base import Prompt, Tokens, Try
from .endpoint import NO_REPLY, Api, count_of, text_of
from .faults import fault_in_body


class OpenAiSdk(Api):
    def sdk(self) -> Any:
        import openai

        return openai

    def client(self, **options: Any) -> Any:
        base_url, _, query = self.address.base_url.partition("?")
        return self.sdk().AsyncOpenAI(base_url=base_url, default_query=dict(parse_qsl(query)), **options)


class Responses(OpenAiSdk):
    name = "responses"

    def body(self, prompt: Prompt, most_tokens: int) -> RequestBody:
        effort = "none" if self.settings.thinking == "off" else self.settings.effort
        tools = [{"type": "function", "strict": False, **vars(tool)} for tool in prompt.tools]
        optional = {"temperature": self.settings.temperature, "reasoning": effort and {"effort": effort}}
        return {
            "model": self.model,
            "instructions": prompt.system,
            "input": [*replayed(prompt, _call_output)],
            "max_output_tokens": max(most_tokens, 16),
            # Or OpenAI keeps the user's code. The reasoning then travels with the conversation.
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": hashlib.sha256(prompt.system.encode()).hexdigest()[:32],
            **{name: value for name, value in (optional | {"tools": tools or None}).items() if value is not None},
        }

    async def send(self, client: Any, body: RequestBody) -> Any:
        return await client.responses.create(stream=True, **body)

    def reader(self, into: Try) -> Callable[[dict[str, Any]], None]:
        return partial(_take, into)


def replayed(prompt: Prompt, answer_item: Callable[[ToolAnswer], dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The conversation so far, as both of OpenAI's APIs take it. They differ in the form of a tool's answer."""

    def said(answers: Sequence[ToolAnswer], message: str) -> Iterator[dict[str, Any]]:
        yield from map(answer_item, answers)
        if message:
            yield {"role": "user", "content": message}

    for turn in prompt.earlier:
        yield from said(turn.answers, turn.message)
        yield from turn.items or [{"role": "assistant", "content": NO_REPLY}]
    yield from said(prompt.answers, prompt.request)


def _call_output(answer: ToolAnswer) -> dict[str, Any]:
    return {"type": "function_call_output", "call_id": answer.call, "output": answer.text}


def _take(into: Try, event: dict[str, Any]) -> None:
    kind, response = event.get("type"), event.get("response") or event
    into.has_output |= "item" in event or "delta" in event or bool(response.get("output"))
    if kind == "response.output_item.done":  # Earlier copies of an item may be partial.
        _take_item(into, event["item"])
    elif kind == "error":
        raise fault_in_body({"error": event})
    elif kind in (None, "response.completed", "response.incomplete", "response.failed"):
        if usage := response.get("usage"):
            details = usage.get("input_tokens_details") or {}
            counts = [usage.get("input_tokens"), usage.get("output_tokens")]
            into.reported = Tokens(
                *map(count_of, [*counts, details.get("cached_tokens"), details.get("cache_write_tokens")])
            )
        if kind == "response.failed":
            raise fault_in_body({"error": response.get("error") or "it failed"})
        for item in [] if into.items else response.get("output") or []:
            _take_item(into, item)
        reason = (response.get("incomplete_details") or {}).get("reason")
        into.refusal = into.refusal or ("It was stopped by a content filter." if reason == "content_filter" else None)
        into.complete, into.cut_off = True, kind == "response.incomplete" or reason is not None
        if all(item["type"] == "reasoning" for item in into.items):
            into.items.clear()  # Reasoning is taken back only with what followed it.


def _take_item(into: Try, item: dict[str, Any]) -> None:
    into.items.append(item)
    if item["type"] == "function_call":
        into.calls.append(ToolCall(id=item["call_id"], name=item["name"], arguments=text_of(item.get("arguments"))))
    for part in item.get("content") or [] if item["type"] == "message" else []:
        into.pieces.append(text_of(part.get("text")))
        into.refusal = into.refusal or part.get("refusal")
