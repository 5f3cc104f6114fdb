"""One tiny exchange with a tool, which shows what a model's endpoint supports."""

import secrets
import threading
import time
from dataclasses import dataclass
from typing import Literal

from ..settings import REPLY_TOKENS
from ..turns import ToolAnswer, Turn
from .base import LanguageModel, ModelError, Prompt, ToolSpec

_SYSTEM = "You are testing a connection. Be brief."
_REQUEST = "Call the tool get_code with the name `door`, and then tell me the code."
_TOOL = ToolSpec(
    "get_code",
    "Gives the code that belongs to a name.",
    {"type": "object", "properties": {"name": {"type": "string", "description": "The name."}}, "required": ["name"]},
)

ToolSupport = Literal["refused", "not_called", "answer_refused", "answer_ignored", "works"]


@dataclass(frozen=True)
class EndpointReport:
    error: ModelError | None
    tools: ToolSupport | None = None
    """None if there was no reply at all."""
    is_counted: bool = False
    tokens: int = 0
    seconds: float = 0.0


def probe_endpoint(model: LanguageModel) -> EndpointReport:
    """Tests an endpoint in one short exchange.

    Its requests have the fields and the cap of a run's, so they meet the same refusals.
    """
    start, never = time.monotonic(), threading.Event()
    replies = [first := model.ask(Prompt(_SYSTEM, _REQUEST, tools=[_TOOL]), REPLY_TOKENS, never)]
    tools: ToolSupport | None = None if first.error else "not_called"
    if first.error and first.error.fault == "no_tools":
        replies.append(model.ask(Prompt(_SYSTEM, "Say hello."), REPLY_TOKENS, never))
        tools = None if replies[-1].error else "refused"
    elif first.calls:
        code = str(1000 + secrets.randbelow(9000))
        turn = Turn(api="", message=_REQUEST, calls=[*first.calls], items=[*first.items])
        answers = [ToolAnswer(call=call.id, text=code) for call in first.calls]
        prompt = Prompt(_SYSTEM, "", [turn], answers, [_TOOL], first.context_tokens)
        replies.append(second := model.ask(prompt, REPLY_TOKENS, never))
        tools = "answer_refused" if second.error else "works" if code in second.text else "answer_ignored"
    return EndpointReport(
        first.error if tools == "refused" else replies[-1].error,
        tools,
        any(reply.is_counted for reply in replies),
        sum(reply.spent.input + reply.spent.output for reply in replies),
        time.monotonic() - start,
    )
