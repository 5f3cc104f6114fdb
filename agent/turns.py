"""What a conversation with a model is made of. A run stores all of it, so that it can be taken up again."""

from typing import Any

from kernelloop.record import Record


class ToolCall(Record):
    id: str
    name: str
    arguments: str
    """As the model wrote them: JSON, if it made no mistake."""


class ToolAnswer(Record):
    call: str
    text: str
    is_error: bool = False


class Turn(Record):
    """One request of a conversation, and its reply."""

    api: str
    """The API and the model. `items` mean nothing to another."""
    system: str | None = None
    """Only in a conversation's first turn. It never changes after that."""
    answers: list[ToolAnswer] = []
    """To the calls of the turn before."""
    message: str = ""
    """What was said after the answers."""
    calls: list[ToolCall] = []
    items: list[dict[str, Any]] = []
    """The reply in the API's own form, thinking included. It is sent back unchanged."""
    context_tokens: int = 0
    """The size of the conversation, with this reply."""
    is_summary: bool = False
    """The conversation ends here, and the reply is its notes for the next."""
    follows: int | None = None
    """The conversation whose notes this one began with."""
    best_told: int = 0
    """The number of the best attempt that it has been told of."""
