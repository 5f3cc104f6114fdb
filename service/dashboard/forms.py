"""Reading what a form sent."""

from collections.abc import Mapping

from starlette.datastructures import FormData, UploadFile

from kernelloop.errors import Refused

from ...problems.text import decode_source
from ..app.core import request_digest

Fields = Mapping[str, str]


def typed_in(form: FormData) -> dict[str, str]:
    """The fields that are not blank. One chosen file stands in for `source`, so that a refusal can show it again."""
    fields = {name: value for name, value in form.items() if isinstance(value, str) and value.strip()}
    if len(files := uploads(form)) == 1:
        fields["source"] = decode_source(*files.values())
    return fields


def uploads(form: FormData) -> dict[str, bytes]:
    found = {}
    for each in form.getlist("file"):
        if isinstance(each, UploadFile) and each.filename:
            each.file.seek(0)
            found[each.filename] = each.file.read()
    return found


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
