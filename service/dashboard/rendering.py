"""Turning a template into a response. Every value is escaped, and no template marks anything as safe."""

import secrets
from pathlib import Path
from urllib.parse import urlencode

import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse

from kernelloop.printing import visible

from ...agent.wording import BASELINE_NAMES
from ...problems.rng.patterns import call_text
from ..api.context import server_of
from ..records.runs import Step
from . import charts, study_form, wording
from .editions import Editions


def render(request: Request, template: str, status_code: int = 200, **values: object) -> HTMLResponse:
    def with_query(**changes: object) -> str:
        kept = [(name, value) for name, value in request.query_params.multi_items() if value and name not in changes]
        return "?" + urlencode(kept + [(name, value) for name, value in changes.items() if value is not None])

    shared = {
        "visitor": getattr(request.state, "visitor", None),
        "path": request.url.path,
        "with_query": with_query,
        "editions": Editions(server_of(request).service.database),
        "once": secrets.token_hex(8),
    }
    page = _TEMPLATES.get_template(template).render(shared | values)
    return HTMLResponse(page.encode(errors="replace"), status_code)


def _address(step: Step, run_id: str) -> str:
    return f"/attempts/{step.attempt.id}" if step.attempt else f"/runs/{run_id}/proposals/{step.proposal.number}"


def _finalize(value: object) -> object:
    return visible(value) if type(value) is str else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_finalize,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "address": _address,
    "age": wording.age,
    "baseline": lambda name: BASELINE_NAMES.get(name, name),
    "call_text": call_text,
    "distributions": charts.distributions,
    "duration": wording.duration,
    "figure": wording.figure,
    "headline": wording.headline,
    "evidence": wording.evidence,
    "run_tone": wording.run_tone,
    "state_text": wording.state_text,
    "study_tone": wording.study_tone,
    "tone": wording.tone,
    "without_flags": study_form.without_flags,
}
