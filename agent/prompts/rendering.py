"""Prompts are Jinja templates. A user's folder replaces ours by name, and a missing variable is an error."""

import html
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, TemplateError, TemplateSyntaxError

from kernelloop.errors import ProblemError
from kernelloop.printing import visible

from ..brief import Brief
from ..case_names import CaseNames
from ..ledger import Entry
from ..wording import draw_text, feedback_of, outcome_of, speedups_of, time_text
from .guidance import comparison, kernel_lines, profile_lines

PROMPTS = Path(__file__).parent


class Prompts:
    def __init__(self, own_folder: Path | None = None) -> None:
        self._own_folder = own_folder
        self._jinja = _environment([folder for folder in (own_folder, PROMPTS) if folder])

    def render(self, name: str, **values: Any) -> str:
        if isinstance(brief := values.get("brief"), Brief):
            names = CaseNames(brief.problem)
            values = {key: _with_case_names(value, names) for key, value in values.items()}
        try:
            return self._jinja.get_template(name).render(values).strip()
        except TemplateError as error:
            raise ProblemError(f"The prompt template {name} failed: {error}", "bad_template") from None

    def check(self) -> None:
        """Raises `ProblemError` if one of the user's templates cannot be parsed, or if none would be used."""
        if self._own_folder is None:
            return
        names = sorted(path.relative_to(PROMPTS).as_posix() for path in PROMPTS.rglob("*.j2"))
        if not any((self._own_folder / name).is_file() for name in names):
            raise ProblemError(f"{self._own_folder} holds none of {', '.join(names)}. Copy some from {PROMPTS}.")
        for path in self._own_folder.rglob("*.j2"):
            try:
                self._jinja.get_template(path.relative_to(self._own_folder).as_posix())
            except TemplateSyntaxError as error:
                raise ProblemError(f"{path}, line {error.lineno}: {error.message}", "bad_template") from None


def _with_case_names(value: Any, names: CaseNames) -> Any:
    if isinstance(value, Entry) and value.verdict:
        return value.model_copy(update={"verdict": names.in_verdict(value.verdict)})
    return value


def render_file(path: Path, **values: Any) -> str:
    return _environment([path.parent]).get_template(path.name).render(values)


def render_markdown(path: Path, **values: Any) -> str:
    """For people to read. Each value stays text on one line, whatever Markdown, HTML or escapes it holds."""
    jinja = _environment([path.parent]).overlay(finalize=_as_markdown_text)
    return jinja.get_template(path.name).render(values)


def _as_markdown_text(value: object) -> str:
    text = html.escape(visible(" ".join(str(value).split("\n"))), quote=False)
    return re.sub(r"([\\`*|~]|\](?=[(\[:])|^#)", r"\\\1", text)


def _environment(folders: list[Path]) -> Environment:
    jinja = Environment(
        loader=FileSystemLoader(folders),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    helpers = (comparison, draw_text, feedback_of, kernel_lines, outcome_of, profile_lines, speedups_of, time_text)
    jinja.filters.update({helper.__name__: helper for helper in helpers})
    return jinja
