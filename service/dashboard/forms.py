"""Reading what a form sent."""

from collections.abc import Mapping

from starlette.datastructures import FormData

from kernelloop.errors import Refused

from ..app.core import request_digest

Fields = Mapping[str, str]


def typed_in(form: FormData) -> dict[str, str]:
    """The fields that are not blank."""
    return {name: value for name, value in form.items() if isinstance(value, str) and value.strip()}


def picked(fields: Fields, *names: str) -> dict[str, str]:
    return {name: fields[name].strip() for name in names if name in fields}


def once_key(fields: Fields) -> str | None:
    """The same for a double click, and another once the page is loaded again or a field is changed."""
    return request_digest(dict(fields)) if "once" in fields else None


def labels_in(text: str) -> dict[str, str]:
    pairs = [line.partition("=") for line in text.split("\n") if line.strip()]
    if wrong := next((key for key, equals, _ in pairs if not equals), None):
        raise Refused(f"The label {wrong.strip()[:80]!r} has no value. Write each as key=value.", "bad_label")
    return {key.strip(): value.strip() for key, _, value in pairs}
