"""A tool as the loop's own model gets it: without the arguments that would lead away from its problem."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from kernelloop.errors import ProblemError

from ..models.base import ToolSpec
from ..turns import ToolCall
from .kernel_tools import UNBOUND, KernelTools


def specs_of(tools: KernelTools) -> list[ToolSpec]:
    return [
        ToolSpec(name, " ".join((tool.__doc__ or "").split()), _plain(_arguments_of(name).model_json_schema()))
        for name, tool in _by_name(tools).items()
    ]


def run_call(tools: KernelTools, call: ToolCall) -> str:
    """Raises `ProblemError` with what the model should be told."""
    if (tool := _by_name(tools).get(call.name)) is None:
        raise ProblemError(f"There is no tool {call.name[:80]!r}. The tools are {', '.join(_by_name(tools))}.")
    try:
        arguments = _arguments_of(call.name).model_validate_json(call.arguments or "{}")
    except ValidationError as error:
        faults = [
            f"{'.'.join(map(str, each['loc']))[:80] or 'arguments'}: {each['msg']}" for each in error.errors()[:5]
        ]
        raise ProblemError(f"The call was not run. {'; '.join(faults)}.") from None
    return as_text(tool(**dict(arguments)))


def as_text(result: BaseModel | str) -> str:
    return result if isinstance(result, str) else result.model_dump_json(exclude_defaults=True)


def _by_name(tools: KernelTools) -> dict[str, Callable[..., Any]]:
    return {tool.__name__: tool for tool in (*tools.reading, *tools.judging)}


@cache
def _arguments_of(tool: str) -> type[BaseModel]:
    fields: dict[str, Any] = {
        name: (each.annotation, ... if each.default is each.empty else each.default)
        for name, each in list(inspect.signature(getattr(KernelTools, tool)).parameters.items())[1:]
        if UNBOUND not in each.annotation.__metadata__
    }
    return create_model(tool, __config__=ConfigDict(extra="forbid", coerce_numbers_to_str=True), **fields)


def _plain(schema: dict[str, Any]) -> dict[str, Any]:
    """With one type for each argument. Local servers turn schemas into grammars, and stumble on unions."""
    properties = {
        name: each.get("anyOf", [each])[0] | {"description": each["description"]}
        for name, each in schema["properties"].items()
    }
    for each in properties.values():
        each.pop("title", None)
    return {"type": "object", "properties": properties, "required": schema.get("required", [])}
