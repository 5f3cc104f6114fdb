"""Chat Completions, as served by vLLM, llama.cpp, Ollama, OpenRouter, DeepSeek and Azure."""

import json
import re
import secrets
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from ..turns import ToolAnswer, ToolCall
from .adapting import RequestBody
from .base import ModelError, Prompt, Tokens, Try
from .endpoint import Api, arguments_object, count_of, text_of
from .faults import fault_in_body
from .responses import OpenAiSdk, Responses, replayed

_CAPS = ("max_tokens", "max_completion_tokens")
_NAMES = ("role", "id", "type", "name", "format")
"""These come whole, and some servers repeat them. Other text comes in pieces."""


class Chat(OpenAiSdk):
    name = "chat"

    @property
    def _cap(self) -> str:
        # OpenAI's reasoning models refuse the old name, and Ollama ignores the new one.
        at_openai = (urlsplit(self.address.base_url).hostname or "").endswith((".openai.com", ".openai.azure.com"))
        return self.settings.reply_tokens_field or _CAPS[at_openai]

    def body(self, prompt: Prompt, most_tokens: int) -> RequestBody:
        optional = {
            self._cap: most_tokens,
            "temperature": self.settings.temperature,
            "reasoning_effort": "none" if self.settings.thinking == "off" else self.settings.effort,
            "tools": [{"type": "function", "function": vars(tool)} for tool in prompt.tools] or None,
        }
        return {
            "model": self.model,
            "messages": [{"role": "system", "content": prompt.system}, *replayed(prompt, _tool_message)],
            "stream_options": {"include_usage": True},
            **{name: value for name, value in optional.items() if value is not None},
        }

    async def send(self, client: Any, body: RequestBody) -> Any:
        return await client.chat.completions.create(stream=True, **body)

    def reader(self, into: Try) -> Callable[[dict[str, Any]], None]:
        return _ChatReader(into).take

    def mended(self, error: ModelError) -> Api | None:
        other_cap = _CAPS[self._cap == _CAPS[0]]
        if error.fault == "refused" and other_cap in str(error) and not self.settings.reply_tokens_field:
            return Chat(self.settings.model_copy(update={"reply_tokens_field": other_cap}), self.address)
        if self.settings.api is None and re.search(r"v1/responses|Responses API", str(error)):
            return Responses(self.settings, self.address)
        return None


def _tool_message(answer: ToolAnswer) -> dict[str, Any]:
    return {"role": "tool", "tool_call_id": answer.call, "content": answer.text}


class _ChatReader:
    """Joins every field of the message, since a server may want its own back, as DeepSeek does its reasoning."""

    def __init__(self, into: Try) -> None:
        self._into = into
        self._message: dict[str, Any] = {"role": "assistant", "content": None}

    def take(self, event: dict[str, Any]) -> None:
        for choice in (event.get("choices") or [])[:1]:
            if choice.get("error"):
                raise fault_in_body(choice)
            part = choice.get("delta") or choice.get("message") or {}
            if isinstance(content := part.get("content"), list):
                part["content"] = "".join(text_of(block.get("text")) for block in content)
            part.pop("channel", None)  # It tells of one piece, and Groq does not take it back.
            self._into.has_output |= any(value for name, value in part.items() if name != "role")
            _join(self._message, part)
            reason = choice.get("finish_reason")
            if reason == "error":
                raise ModelError("transient", "The model failed part way through its reply.")
            if (reason or (choice.get("message") and not choice.get("delta"))) and not self._into.complete:
                self._finish(reason)
        # Some servers send a running count with every piece.
        if (usage := event.get("usage")) and self._into.complete:
            details = usage.get("prompt_tokens_details") or {}
            asked, written = count_of(usage.get("prompt_tokens")), count_of(usage.get("completion_tokens"))
            cached = count_of(details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens"))
            # Some count reasoning in the total alone.
            written = max(written, count_of(usage.get("total_tokens")) - asked)
            self._into.reported = Tokens(asked, written, cached, count_of(details.get("cache_write_tokens")))

    def _finish(self, reason: str | None) -> None:
        into, message = self._into, self._message
        for call in message.get("tool_calls") or []:
            call.pop("index", None)
            call["id"], call["type"], function = (
                call.get("id") or f"call_{secrets.token_hex(8)}",
                "function",
                call["function"],
            )
            given = function.get("arguments") or "{}"
            given = given if isinstance(given, str) else json.dumps(given)
            into.calls.append(ToolCall(id=call["id"], name=text_of(function.get("name")), arguments=given))
            parsed = arguments_object(given)
            function["arguments"] = json.dumps(parsed) if "invalid_json" in parsed else given
        into.pieces.append(text_of(message["content"]))
        into.items += [message] if message["content"] or into.calls else []
        filtered = "It was stopped by a content filter." if reason == "content_filter" else None
        into.complete, into.cut_off, into.refusal = True, reason == "length", message.get("refusal") or filtered


def _join(whole: dict[str, Any], piece: dict[str, Any]) -> None:
    for name, value in piece.items():
        known = whole.get(name)
        if isinstance(value, str) and isinstance(known, str):
            whole[name] = (known or value) if name in _NAMES else known + value
        elif isinstance(value, dict) and isinstance(known, dict):
            _join(known, value)
        elif isinstance(value, list):
            for item in value:
                _join_item(whole.setdefault(name, []), item)
        elif value is not None:
            whole[name] = value


def _join_item(items: list[Any], item: Any) -> None:
    """Pieces of one item share an index. Some servers give every call the index 0, and an id of its own."""
    index = item.get("index") if isinstance(item, dict) else None
    same = [each for each in items if index is not None and each.get("index") == index]
    if same and (item.get("id") or None) in (None, same[-1].get("id")):
        _join(same[-1], item)
    else:
        items.append(item)
