"""Anthropic's Messages API."""

from typing import Any

from .base import Prompt, Try
from .endpoint import Endpoint, count_of, text_of

API_VERSION = "2026-10-21"
_INPUT_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


class Anthropic(Endpoint):
    default_url = "https://api.anthropic.com/v1"
    route = "/messages"

    def headers(self) -> dict[str, str]:
        keys = {"Authorization": f"Bearer {self.key}", "x-api-key": self.key} if self.key else {}
        return {"anthropic-version": API_VERSION} | keys

    def body(self, prompt: Prompt, most_tokens: int) -> dict[str, Any]:
        return {
            "model": self.name,
            "max_tokens": most_tokens,
            "system": [{"type": "text", "text": prompt.system, "cache_control": {"type": "ephemeral"}}],
            "messages": [{"role": "user", "content": prompt.request}],
            "stream": True,
        } | ({"output_config": {"effort": self.settings.effort}} if self.settings.effort else {})

    def take(self, event: dict[str, Any], into: Try) -> None:
        message = event.get("message") or event
        delta = event.get("delta") or {}
        for block in [*(message.get("content") or []), event.get("content_block") or {}, delta]:
            into.pieces.append(text_of(block.get("text")))
            into.thinking.append(text_of(block.get("thinking")))
        # Counts are running totals, and a later event may leave some of them out.
        usage = message.get("usage") or {}
        if asked := sum(count_of(usage.get(name)) or 0 for name in _INPUT_COUNTS):
            into.input_tokens = max(asked, into.input_tokens or 0)
        if (written := count_of(usage.get("output_tokens"))) is not None:
            into.output_tokens = written
        if reason := delta.get("stop_reason") or message.get("stop_reason"):
            into.cut_off = reason in ("max_tokens", "model_context_window_exceeded")
        if reason or event.get("type") in ("message", "message_stop"):
            into.complete = True
