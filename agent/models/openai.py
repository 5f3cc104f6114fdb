"""Chat completions, as served by OpenAI, vLLM, llama.cpp, Ollama and OpenRouter."""

from typing import Any

from .base import ModelError, Prompt, Try
from .endpoint import Endpoint, count_of, text_of
from .faults import fault_in_body


class OpenAI(Endpoint):
    default_url = "https://api.openai.com/v1"
    route = "/chat/completions"

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    def body(self, prompt: Prompt, most_tokens: int) -> dict[str, Any]:
        # OpenAI's reasoning models refuse the old name, and Ollama ignores the new one.
        at_openai = self.url.host.endswith((".openai.com", ".openai.azure.com"))
        cap = self.settings.reply_tokens_field or ("max_completion_tokens" if at_openai else "max_tokens")
        optional = {"temperature": self.settings.temperature, "reasoning_effort": self.settings.effort}
        return {
            "model": self.name,
            "messages": [{"role": "system", "content": prompt.system}, {"role": "user", "content": prompt.request}],
            "stream": True,
            "stream_options": {"include_usage": True},
            cap: most_tokens,
        } | {name: value for name, value in optional.items() if value is not None}

    def take(self, event: dict[str, Any], into: Try) -> None:
        if usage := event.get("usage"):
            into.input_tokens = count_of(usage.get("prompt_tokens"))
            into.output_tokens = count_of(usage.get("completion_tokens"))
        for choice in (event.get("choices") or [])[:1]:
            if choice.get("error"):
                raise fault_in_body(choice)
            part = choice.get("delta") or choice.get("message") or {}
            content = part.get("content")
            blocks = content if isinstance(content, list) else [{"text": content}]
            into.pieces += [text_of(block.get("text")) for block in blocks]
            into.thinking.append(str(part.get("reasoning") or part.get("reasoning_content") or ""))
            reason = choice.get("finish_reason")
            if reason == "error":
                raise ModelError("transient", "The model failed part way through its reply.")
            if reason or ("message" in choice and "delta" not in choice):
                into.complete, into.cut_off = True, reason == "length"
