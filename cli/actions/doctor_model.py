"""The checks of `kernelloop doctor --model`."""

from pydantic import ValidationError

from kernelloop.errors import ProblemError

from ...agent.models.choose import choose_model
from ...agent.models.probe import EndpointReport, probe_endpoint
from ...agent.settings import HostSettings, RunSettings
from .doctor import Finding

_REPLY_SECONDS = 120
_NO_TOOLS = "Pass --no-tools, which asks for each candidate in one request."


def examine_model(name: str, base_url: str | None, api: str | None) -> list[Finding]:
    try:
        settings = RunSettings.model_validate({"model": name, "api": api, "reply_seconds": _REPLY_SECONDS})
    except ValidationError:
        usage = "--model takes openai/NAME or anthropic/NAME, and --api takes chat or responses, for openai/NAME."
        raise ProblemError(usage, "bad_option") from None
    notes: list[str] = []
    try:
        model = choose_model(settings, HostSettings(base_url), notes.append)
    except ProblemError as error:
        return [Finding("model", "broken", str(error))]
    assert model and model.api
    report = probe_endpoint(model)
    if report.tools is None:
        return [Finding("model", "broken", str(report.error))]
    spent = f"{report.tokens:,} tokens in {report.seconds:.1f} s"
    return [
        Finding("model", "ok", f"{name} answers over the {model.api.split()[0]} API. This took {spent}."),
        _tools(report),
        Finding("tokens", "ok", "It reports what a request used.")
        if report.is_counted
        else Finding("tokens", "limited", "It reports no counts, so a run with a budget is charged each reply's cap."),
        *(Finding("requests", "ok", note) for note in notes),
    ]


def _tools(report: EndpointReport) -> Finding:
    match report.tools:
        case "works":
            return Finding("tools", "ok", "It called a tool, and read the answer.")
        case "answer_ignored":
            return Finding(
                "tools", "limited", "It called a tool, but did not repeat the answer.", "Try a larger model."
            )
        case "not_called":
            return Finding("tools", "limited", "The server takes tools, but the model called none.", _NO_TOOLS)
        case "refused":
            return Finding("tools", "limited", f"A run will do without them. {report.error}")
        case _:
            return Finding("tools", "broken", f"It called a tool, and the next turn failed. {report.error}", _NO_TOOLS)
