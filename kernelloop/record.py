"""The bases of every request and result that is stored or sent as JSON."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, StringConstraints

LINE = r"^[^\x00-\x1f\x7f]+$"
Line = Annotated[str, StringConstraints(max_length=200, pattern=LINE)]
"""A name or an id: one short line."""


class Record(BaseModel):
    """Frozen, and strict JSON: a number that is not finite is written as a string."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, ser_json_inf_nan="strings")


class Request(BaseModel):
    """Something that a user sends. A misspelt field is an error, and not a silent default."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)
