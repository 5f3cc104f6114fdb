"""The form that starts a study. Its fields, their limits and their help come from the settings' own records."""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from ...agent.settings import RunSettings
from ...optimizer.records import StudySettings
from ...sandbox.options import Options
from .forms import Fields

_LIMITS = ("attempts", "seconds", "tokens", "dollars")
_LABELS = {name: f"Most {name}" for name in _LIMITS}
_LABELS |= {"memory_gib": "Memory in GiB", "allow_tf32": "Allow TF32", "api": "API", "rng": "RNG"}
_HELP = {
    "backward": "The workload trains: call it with gradients on.",
    "tolerances": "Fixed bounds for kernels, each as PRECISION=ATOL[,RTOL], such as fp16=2e-2 fp32=1e-4,1e-3.",
}
_FLAG = r"(pass )?(?<!\S)--([a-z][a-z0-9-]*)"
_FLAGS = {"from": "start_from", "accept": "accept_warnings", "tolerance": "tolerances"}
"""Those whose field has another name."""


class FormField(NamedTuple):
    name: str
    kind: Literal["checkbox", "choice", "integer", "number", "line", "words", "source", "tolerances"]
    help: str
    choices: Sequence[str] = ()

    @property
    def label(self) -> str:
        return _LABELS.get(self.name) or self.name.replace("_", " ").capitalize()

    def value(self, text: str) -> object:
        if self.kind == "source":
            return text.replace("\r\n", "\n")
        if self.kind == "tolerances":
            pairs = (each.partition("=") for each in re.split(r"[,\s]+(?=\w+=)", text.strip()) if each)
            return {name: {"atol": x.partition(",")[0], "rtol": x.partition(",")[2] or x} for name, _, x in pairs}
        return text.replace(",", " ").split() if self.kind == "words" else text.strip()

    def text(self, value: object) -> str:
        """What `value` reads back."""
        if isinstance(value, bool):
            return "yes" if value else "no"
        if isinstance(value, dict):
            return " ".join(f"{name}={x.get('atol', 0)},{x.get('rtol', 0)}" for name, x in value.items())
        return ", ".join(value) if isinstance(value, list | tuple) else str(value).removesuffix(".0")


def _described(name: str, schema: dict[str, Any]) -> FormField:
    plain = schema.get("anyOf", [schema])[0]
    described = _HELP.get(name) or " ".join(schema.get("description", "").replace("`", "").split())
    if plain["type"] == "boolean" and schema.get("default") is False:
        return FormField(name, "checkbox", described)
    if choices := ["yes", "no"] if plain["type"] == "boolean" else plain.get("enum"):
        return FormField(name, "choice", described, choices)
    kinds: dict[str, Any] = {"string": "source" if name == "start_from" else "line", "array": "words"}
    kinds["object"] = "tolerances"
    return FormField(name, kinds.get(plain["type"], plain["type"]), described)


def _fields(model: type[BaseModel], names: Sequence[str]) -> list[FormField]:
    schemas = model.model_json_schema()["properties"]
    return [_described(name, schemas[name]) for name in names]


_STUDY = _fields(StudySettings, [x for x in StudySettings.model_fields if x not in ("optimize", "resume", "search")])
# A study sets `against_compile` itself, unless it is `eager_only`.
_NOT_ASKED = ("options", "against_compile", "needs_base_url")
_SEARCH = _fields(RunSettings, [x for x in RunSettings.model_fields if x not in _NOT_ASKED])
_JUDGING = _fields(
    Options,
    [
        *("device", "backward", "timeout", "rank", "rng", "accept_warnings", "tolerances"),
        *("allow_tf32", "allow_reused_outputs", "require_custom_kernel", "counters"),
    ],
)
_ALL = {field.name: field for field in (*_STUDY, *_JUDGING, *_SEARCH)}
_USUAL = ("model", *_LIMITS, "input_price", "output_price", "backend", "device", "backward")
USUAL_FIELDS = [*(_ALL[name] for name in _USUAL), *_STUDY]
FURTHER_FIELDS = [field for field in _ALL.values() if field not in USUAL_FIELDS]


def settings_in(fields: Fields) -> StudySettings:
    def given(some: list[FormField]) -> dict[str, object]:
        return {field.name: field.value(fields[field.name]) for field in some if field.name in fields}

    search = given(_SEARCH) | {"options": given(_JUDGING)}
    return StudySettings.model_validate(given(_STUDY) | {"optimize": "optimize" in fields, "search": search})


def fields_of(settings: StudySettings) -> Fields:
    """The form as it would be filled in for these settings."""
    parts = (settings, settings.search, settings.search.options)
    values = {name: value for part in parts for name, value in part.model_dump(exclude_defaults=True).items()}
    if settings.search.needs_base_url:  # The server would ask for that model elsewhere.
        values.pop("model", None)
    return {name: field.text(values[name]) for name, field in _ALL.items() if name in values}


def without_flags(message: str) -> str:
    """Advice for the command line, in the words of the form. The indented source in a traceback stays as it is."""

    def label(flag: re.Match[str]) -> str:
        field = _ALL.get(_FLAGS.get(flag[2], flag[2].replace("-", "_")))
        return f"{'tick ' * bool(flag[1])}the setting “{field.label}”" if field else flag[0]

    message = re.sub(r"--allow-read .* lets it read more\.", "Add the files that it needs to the workload.", message)
    lines = (x if x.startswith(" ") else re.sub(_FLAG, label, x) for x in message.split("\n"))
    message = "\n".join(lines)
    return re.sub(r"(^|\. )the setting “", r"\1The setting “", message)
