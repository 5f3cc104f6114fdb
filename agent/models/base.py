"""What every way of asking a model has in common: a deadline, giving up, and keys kept out of what comes back."""

import asyncio
import os
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal

KEY_VARIABLES = {"openai": "OPENAI_API_KEY", "anthropic": "ANTHROPIC_API_KEY"}
MOST_REPLY_BYTES = 64_000_000
"""On the wire, where a stream spends some hundred bytes on each token."""

Fault = Literal["transient", "too_long", "deadline", "given_up", "refused", "unavailable"]
"""`refused` is for what the user must fix, such as a key or a bill. `unavailable` is what outlasted the retries."""


def estimate_tokens(text: str) -> int:
    """On the high side: code runs at 3 to 4 characters a token, and this takes 2.7."""
    return -(-len(text) * 3 // 8)


@dataclass(frozen=True)
class Prompt:
    system: str
    request: str

    @property
    def text(self) -> str:
        return f"{self.system}\n\n{self.request}"


@dataclass
class Try:
    """One request. It is filled in as the reply arrives, so that what a broken one cost is known too."""

    pieces: list[str] = field(default_factory=list)
    thinking: list[str] = field(default_factory=list)
    input_tokens: int | None = None
    output_tokens: int | None = None
    complete: bool = False
    cut_off: bool = False

    def usage(self, prompt: Prompt) -> tuple[int, int]:
        """As reported, or else estimated. A request that was turned away cost nothing."""
        written = estimate_tokens("".join(self.pieces + self.thinking))
        asked = estimate_tokens(prompt.text) if written or self.complete else 0
        output = self.output_tokens if self.complete else max(self.output_tokens or 0, written)
        return asked if self.input_tokens is None else self.input_tokens, written if output is None else output


class ModelError(Exception):
    def __init__(self, fault: Fault, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.fault: Fault = fault
        self.retry_after = retry_after


@dataclass(frozen=True)
class ModelReply:
    text: str
    cut_off: bool
    input_tokens: int
    output_tokens: int
    error: ModelError | None
    """Set if no reply came. The tokens may still have been paid for."""


class LanguageModel(ABC):
    def __init__(self, deadline_seconds: float) -> None:
        self._deadline_seconds = deadline_seconds

    def ask(self, prompt: Prompt, most_tokens: int, give_up: threading.Event) -> ModelReply:
        tries: list[Try] = []
        error = None
        try:
            asyncio.run(self._ask_in_time(prompt, most_tokens, tries, give_up))
        except ModelError as raised:
            error = ModelError(raised.fault, storable(str(raised)))
        usages = [one.usage(prompt) for one in tries]
        text, cut_off = ("", False) if error else (storable("".join(tries[-1].pieces)), tries[-1].cut_off)
        return ModelReply(text, cut_off, sum(usage[0] for usage in usages), sum(usage[1] for usage in usages), error)

    async def _ask_in_time(self, prompt: Prompt, most_tokens: int, tries: list[Try], give_up: threading.Event) -> None:
        clock = asyncio.get_running_loop().time
        deadline = clock() + self._deadline_seconds
        task = asyncio.create_task(self._ask(prompt, most_tokens, tries))
        while not (await asyncio.wait([task], timeout=0.1))[0]:
            if give_up.is_set():
                raise ModelError("given_up", "The run ended before the reply was whole.")
            if clock() > deadline:
                raise ModelError("deadline", f"No whole reply came within {self._deadline_seconds:g} s.")
        task.result()

    @abstractmethod
    async def _ask(self, prompt: Prompt, most_tokens: int, tries: list[Try]) -> None:
        """Append a `Try` for each request made. Return once the last is complete, or raise `ModelError`."""


def storable(text: str) -> str:
    """Without the keys, which a server may quote back, and without what a database cannot hold."""
    for variable in KEY_VARIABLES.values():
        key = os.environ.get(variable, "").strip()
        if len(key) >= 8:  # Local servers take a word such as `none`, which code may hold too.
            text = text.replace(key, "[key]")
    return text.replace("\0", "").encode(errors="replace").decode()
