"""The form that starts a study. Its fields, their limits and their help come from the settings' own records."""

from typing import Any, Literal, NamedTuple

from ...agent.settings import RunSettings
from ...optimizer.records import StudySettings
from .forms import Fields

_NOT_FIELDS = ("optimize", "resume", "search")
_OF_THE_SEARCH = ("model", "attempts", "seconds", "tokens", "dollars", "input_price", "output_price", "backend")
_LIMITS = ("attempts", "seconds", "tokens", "dollars")


class FormField(NamedTuple):
    name: str
    kind: Literal["boolean", "integer", "number", "string", "array"]
    help: str
    choices: list[str]

    @property
    def label(self) -> str:
        return f"Most {self.name}" if self.name in _LIMITS else self.name.replace("_", " ").capitalize()

    def value(self, text: str) -> object:
        return text.replace(",", " ").split() if self.kind == "array" else text.strip()


def _described(name: str, schema: dict[str, Any]) -> FormField | None:
    """None for a setting that no plain field can hold."""
    plain = schema.get("anyOf", [schema])[0]
    if plain.get("type") not in ("boolean", "integer", "number", "string", "array") or schema.get("default") is True:
        return None
    return FormField(name, plain["type"], schema.get("description", "").replace("`", ""), plain.get("enum", []))


def _fields(model: Any, names: list[str]) -> dict[str, FormField]:
    schemas = model.model_json_schema()["properties"]
    return {name: field for name in names if (field := _described(name, schemas[name]))}


_STUDY = _fields(StudySettings, [name for name in StudySettings.model_fields if name not in _NOT_FIELDS])
_SEARCH = _fields(RunSettings, [name for name in _OF_THE_SEARCH if name not in _STUDY])
_JUDGING = {
    "device": FormField("device", "string", "auto, cpu, cuda or cuda:N.", []),
    "backward": FormField("backward", "boolean", "The workload trains: call it with gradients on.", []),
}
FIELDS = [*(_SEARCH | _JUDGING | _STUDY).values()]


def settings_in(fields: Fields) -> StudySettings:
    def given(some: dict[str, FormField]) -> dict[str, object]:
        return {name: field.value(fields[name]) for name, field in some.items() if name in fields}

    options = {"device": fields.get("device", "auto").strip(), "backward": "backward" in fields}
    search = given(_SEARCH) | {"options": options}
    return StudySettings.model_validate(given(_STUDY) | {"optimize": "optimize" in fields, "search": search})
