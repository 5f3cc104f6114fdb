"""Anthropic's Messages API."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..turns import ToolAnswer, ToolCall
from .adapting import RequestBody
from .base import Prompt, Tokens, Try
from .endpoint import NO_REPLY, Api, arguments_object, count_of, text_of

_CACHED = {"type": "ephemeral", "ttl": "1h"}
"""A verdict can take longer than the usual five minutes."""
_LEAST_THINKING = 1024
_UNFINISHED = ("max_tokens", "model_context_window_exceeded", "schema_enforcement_failed")


class Messages(Api):
    name = "messages"

    def sdk(self) -> Any:
        import anthropic

        return anthropic

    def client(self, **options: Any) -> Any:
        base_url = self.address.base_url.rstrip("/").removesuffix("/v1")  # The SDK adds it.
        # Gateways that speak this API may know only the older header.
        return self.sdk().AsyncAnthropic(
            base_url=base_url, default_headers={"x-api-key": options["api_key"]}, **options
        )

    def body(self, prompt: Prompt, most_tokens: int) -> RequestBody:
        tools = [{"name": x.name, "description": x.description, "input_schema": x.parameters} for x in prompt.tools]
        optional = {
            "output_config": self.settings.effort and {"effort": self.settings.effort},
            "thinking": self._thinking(most_tokens),
            "tools": tools,
            # This marks the last block, so that the next turn reads all before it from the cache.
            "cache_control": tools and _CACHED,
        }
        return {
            "model": self.model,
            "max_tokens": most_tokens,
            "system": [{"type": "text", "text": prompt.system, "cache_control": _CACHED}],
            "messages": [*_messages(prompt)],
            **{name: value for name, value in optional.items() if value},
        }

    async def send(self, client: Any, body: RequestBody) -> Any:
        return await client.messages.create(stream=True, **body)

    def reader(self, into: Try) -> Callable[[dict[str, Any]], None]:
        return _MessagesReader(into).take

    def _thinking(self, most_tokens: int) -> dict[str, Any] | None:
        asked = self.settings.thinking
        if asked is None or not asked.isdecimal():
            return asked and {"type": "disabled" if asked == "off" else asked}  # pyright: ignore[reportReturnType]
        budget = min(int(asked), most_tokens * 3 // 4)
        return {"type": "enabled", "budget_tokens": budget} if budget >= _LEAST_THINKING else None


def _messages(prompt: Prompt) -> Iterator[dict[str, Any]]:
    for turn in prompt.earlier:
        yield _said(turn.answers, turn.message)
        yield {"role": "assistant", "content": turn.items or NO_REPLY}
    yield _said(prompt.answers, prompt.request)


def _said(answers: Sequence[ToolAnswer], message: str) -> dict[str, Any]:
    results = [
        {"type": "tool_result", "tool_use_id": x.call, "content": x.text, "is_error": x.is_error} for x in answers
    ]
    text = [{"type": "text", "text": message}] if message else []
    return {"role": "user", "content": results + text if results else message}


class _MessagesReader:
    def __init__(self, into: Try) -> None:
        self._into = into
        self._blocks: dict[int, dict[str, Any]] = {}
        self._arguments: dict[int, str] = {}
        self._usage: dict[str, int] = {}

    def take(self, event: dict[str, Any]) -> None:
        message, delta, index = event.get("message") or event, event.get("delta") or {}, event.get("index", 0)
        self._blocks |= dict(enumerate(message.get("content") or []))
        # Counts are running totals, and a later event may leave some of them out.
        self._usage |= {name: count for name, count in (message.get("usage") or {}).items() if count_of(count)}
        if event["type"] == "content_block_start":
            self._blocks[index], self._into.has_output = event["content_block"], True
        elif delta.get("type") == "input_json_delta":
            self._arguments[index] = self._arguments.get(index, "") + delta["partial_json"]
        elif event["type"] == "content_block_delta":
            for name in {"text", "thinking", "signature"} & delta.keys():
                self._blocks[index][name] = text_of(self._blocks[index].get(name)) + delta[name]
        elif event["type"] == "message" or delta.get("stop_reason"):
            self._finish(delta or message)

    def _finish(self, ending: dict[str, Any]) -> None:
        into = self._into
        for index, block in sorted(self._blocks.items()):
            if block["type"] == "tool_use":
                given = self._arguments.get(index) or json.dumps(block.get("input") or {})
                block["input"] = arguments_object(given)
                into.calls.append(ToolCall(id=block["id"], name=block["name"], arguments=given))
            into.pieces.append(text_of(block.get("text")))
            # An empty text is not taken back.
            into.items += [block] if block["type"] != "text" or block["text"].strip() else []
        if not into.calls and not "".join(into.pieces).strip():
            into.items.clear()
        if self._usage:
            read, written = (self._usage.get(f"cache_{kind}_input_tokens", 0) for kind in ("read", "creation"))
            asked = self._usage.get("input_tokens", 0) + read + written
            into.reported = Tokens(asked, self._usage.get("output_tokens", 0), read, written)
        into.complete, into.cut_off = True, ending.get("stop_reason") in _UNFINISHED
        if ending.get("stop_reason") == "refusal":
            details = ending.get("stop_details") or {}
            category = f"Its category is {details['category']}. " if details.get("category") else ""
            into.refusal = category + text_of(details.get("explanation"))
