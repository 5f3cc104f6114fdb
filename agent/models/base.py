"""What every way of asking a model has in common: a deadline, giving up, and keys kept out of what comes back."""

import asyncio
import json
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from ..turns import ToolAnswer, ToolCall, Turn

KEY_VARIABLES = {"openai": "OPENAI_API_KEY", "anthropic": "ANTHROPIC_API_KEY"}

Fault = Literal["transient", "too_long", "no_tools", "deadline", "given_up", "refused", "unavailable"]
"""`refused` is for what the user must fix, such as a key or a bill. `unavailable` is what outlasted the retries."""


def estimate_tokens(text: str) -> int:
    """On the high side: code runs at 3 to 4 characters a token, and this takes 2.7. Other scripts take far more."""
    return -(-len(text) * 3 // 8) + len(text.encode(errors="replace")) - len(text)


@dataclass(frozen=True)
class ToolSpec:
    name: str
    description: str
    parameters: dict[str, Any]
    """A JSON schema."""


@dataclass(frozen=True)
class Prompt:
    system: str
    request: str
    earlier: Sequence[Turn] = ()
    answers: Sequence[ToolAnswer] = ()
    """To the calls of the last earlier turn. They go before `request`."""
    tools: Sequence[ToolSpec] = ()
    earlier_tokens: int = 0
    """What the last earlier turn was billed, in and out. That covers all before it."""

    @property
    def text(self) -> str:
        """What is new in this request."""
        parts = [*([] if self.earlier else [self.system]), *(answer.text for answer in self.answers), self.request]
        return "\n\n".join(filter(None, parts))

    @property
    def tokens(self) -> int:
        tools = "" if self.earlier else "".join(json.dumps(asdict(tool)) for tool in self.tools)
        return self.earlier_tokens + estimate_tokens(self.text + tools) + 40 * (len(self.answers) + len(self.tools))


class Tokens(NamedTuple):
    input: int = 0
    """All of it, whether cached or not."""
    output: int = 0
    """Hidden reasoning included."""
    cache_read: int = 0
    cache_written: int = 0


@dataclass(frozen=True)
class TokenLimits:
    """What a server has said that it takes."""

    reply: int | None = None
    request: int | None = None
    """The prompt and the cap on the reply together."""

    def tightened(self, other: "TokenLimits") -> "TokenLimits":
        pairs = ((self.reply, other.reply), (self.request, other.request))
        return TokenLimits(*(min(filter(None, pair), default=None) for pair in pairs))

    def cap_for(self, prompt: Prompt, wanted: int) -> int:
        """The cap on the reply, within these limits.

        A prompt's size is an estimate, so one that seems to leave no room is still tried.
        """
        left = max(self.request - prompt.tokens, self.request // 8) if self.request else wanted
        return min(wanted, self.reply or wanted, left)


@dataclass
class Try:
    """One request. It is filled in as the reply arrives, so that what a broken one cost is known too."""

    pieces: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    items: list[dict[str, Any]] = field(default_factory=list)
    cap: int | None = None
    """On the reply, where it is less than was asked for."""
    reported: Tokens | None = None
    """Set only by the final count."""
    accepted: bool = False
    """The server took the request on, so it may bill it."""
    has_output: bool = False
    """Thinking counts."""
    complete: bool = False
    cut_off: bool = False
    refusal: str | None = None

    def tokens(self, prompt: Prompt, cap: int, *, on_budget: bool) -> Tokens:
        """The tokens to charge for this request.

        Reasoning is billed and not shown, so without a reported count only the cap is sure to be enough.
        """
        if self.reported or not self.accepted:
            return self.reported or Tokens()
        if self.complete and not on_budget:
            return Tokens(
                prompt.tokens, estimate_tokens(json.dumps(self.items) if self.items else "".join(self.pieces))
            )
        return Tokens(prompt.tokens, self.cap or cap)


class ModelError(Exception):
    def __init__(self, fault: Fault, message: str, retry_after: float | None = None, said: str = "") -> None:
        """`said` is all that the server's error holds, uncut. It is read for what to change, and never shown."""
        super().__init__(message)
        self.fault: Fault = fault
        self.retry_after = retry_after
        self.said = said


@dataclass(frozen=True)
class ModelReply:
    spent: Tokens
    """By all its tries."""
    error: ModelError | None = None
    """Set if no reply came. The tokens may still have been paid for."""
    text: str = ""
    cut_off: bool = False
    calls: Sequence[ToolCall] = ()
    items: Sequence[dict[str, Any]] = ()
    context_tokens: int = 0
    """The size of the conversation, with this reply."""
    is_counted: bool = False
    """The server reported its tokens."""


class LanguageModel(ABC):
    api: str | None = None
    """Names the form of a reply's items. None for a model that cannot call tools."""

    def __init__(self, deadline_seconds: float, *, on_budget: bool) -> None:
        self._deadline_seconds = deadline_seconds
        self._on_budget = on_budget
        self.limits = TokenLimits()

    def ask(self, prompt: Prompt, most_tokens: int, give_up: threading.Event) -> ModelReply:
        tries: list[Try] = []
        error = None
        try:
            asyncio.run(self._ask_in_time(prompt, most_tokens, tries, give_up))
        except ModelError as raised:
            error = ModelError(raised.fault, storable(str(raised)))
        costs = [one.tokens(prompt, most_tokens, on_budget=self._on_budget) for one in tries]
        spent = Tokens(*map(sum, zip(*costs, strict=True)))
        if error:
            return ModelReply(spent, error)
        last, size = tries[-1], tries[-1].tokens(prompt, most_tokens, on_budget=False)
        # Half a call must not be run, and no API takes one back.
        calls, items = ([], []) if last.cut_off else _storable_all([[dict(call) for call in last.calls], last.items])
        text, calls = storable("".join(last.pieces)), [ToolCall(**call) for call in calls]
        return ModelReply(spent, None, text, last.cut_off, calls, items, size.input + size.output, bool(last.reported))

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
    """The text without API keys, which a server may quote back, and without what a database cannot hold."""
    for variable in KEY_VARIABLES.values():
        key = os.environ.get(variable, "").strip()
        if len(key) >= 8:  # Local servers take a word such as `none`, which code may hold too.
            text = text.replace(key, "[key]")
    return text.replace("\0", "").encode(errors="replace").decode()


def _storable_all(value: Any) -> Any:
    if isinstance(value, dict):
        return {storable(key): _storable_all(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_storable_all(each) for each in value]
    return storable(value) if isinstance(value, str) else value
