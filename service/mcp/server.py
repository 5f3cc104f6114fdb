"""Tools for coding agents, over the Model Context Protocol. A tool's docstring is what the agent reads."""

import asyncio
import functools
import os
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field, ValidationError

from kernelloop.errors import KernelloopError, ProblemError, Unavailable

from ...agent.brief import Brief, refuse_unusable_backend
from ...agent.export.folder import write_export
from ...agent.prompts.rendering import Prompts
from ...problems.source import catalog
from ...problems.spec import Problem
from ...sandbox.languages import LanguageName
from ...sandbox.options import Options
from ..gateway import Gateway
from ..library.exporting import best_attempt, files_of
from ..records.attempts import Attempt, Details
from .results import AddedProblem, AttemptResult, Exported, ProblemList, result_of

CALL_SECONDS = 48.0
"""Common clients give up on a call after 60 s."""
MOST_LISTED = 100
INSTRUCTIONS = (
    "kernelloop builds, checks and times kernels that replace a PyTorch reference. Start with read_problem, then send "
    "candidates to compile_kernel and act on its feedback. A gain is real only if speedup.eager.low is above 1. "
    "Finish with export_attempt."
)

ProblemName = Annotated[
    str | None, Field(description="A name, an id, or a local file or folder. Optional if the server was given one.")
]


class Tools:
    def __init__(self, gateway: Gateway, problem: str | None, options: Options, wait_seconds: float) -> None:
        self._gateway, self._default_problem, self._options = gateway, problem, options
        self._wait_seconds = wait_seconds
        self._latest: dict[str, str] = {}

    def compile_kernel(
        self,
        kernel_code: Annotated[str, Field(description="The whole candidate, in the form read_problem shows.")] = "",
        problem: ProblemName = None,
        file: Annotated[str | None, Field(description="A local file to send in place of kernel_code.")] = None,
        stop_after: Annotated[Literal["build", "check"] | None, Field(description="Stop early, to debug.")] = None,
        parent: Annotated[
            str | None, Field(description="The attempt to compare with. Default: your last one at this problem.")
        ] = None,
        against_compile: Annotated[bool, Field(description="Also time torch.compile. Slow the first time.")] = False,
        sanitize: Annotated[bool, Field(description="Also run under compute-sanitizer.")] = False,
        counters: Annotated[bool, Field(description="Also read Nsight Compute's counters. Takes 10 s.")] = False,
    ) -> AttemptResult:
        """Build a candidate, check it against the reference and time it. Returns the verdict, or an id to wait on."""
        started = time.monotonic()
        if bool(kernel_code) == bool(file):
            raise ProblemError("Give either kernel_code or file.")
        found = self._problem(problem)
        asked: dict[str, Any] = {"stop_after": stop_after, "sanitize": sanitize, "counters": counters}
        asked["baselines"] = against_compile and ("eager", "compile")
        options = self._options.model_copy(update={name: value for name, value in asked.items() if value})
        details = Details(parent=parent or self._latest.get(found.digest))
        attempt = self._gateway.submit(found, _read(file) if file else kernel_code, options, details)
        self._latest[found.digest] = attempt.id
        return self._result(self._gateway.wait(attempt.id, max(0, started + self._wait_seconds - time.monotonic())))

    def wait_for_verdict(self, id: Annotated[str, Field(description="From compile_kernel.")]) -> AttemptResult:
        """Wait for an attempt's verdict. If `state` is still not `done`, call this again."""
        return self._result(self._gateway.wait(id, self._wait_seconds))

    def list_problems(self, match: Annotated[str, Field(description="Part of a name or summary.")] = "") -> ProblemList:
        """List the built-in and added problems."""
        found = [one for one in self._gateway.problems() if match.lower() in f"{one.name} {one.summary}".lower()]
        listed = {one.name: one.summary for one in found[:MOST_LISTED]}
        return ProblemList(problems=listed, left_out=len(found) - len(listed))

    def read_problem(
        self,
        problem: ProblemName = None,
        backend: Annotated[LanguageName | None, Field(description="The language of the template.")] = None,
    ) -> str:
        """The reference, its shapes, profile and random draws, the device, the rules and a candidate template."""
        found = self._problem(problem)
        refuse_unusable_backend(backend, self._options, {device.kind for device in self._gateway.devices()})
        brief = Brief.of(found, self._gateway.describe(found, self._options), self._options, backend)
        warnings = "".join(f"\n\nWarning: {warning.message}" for warning in brief.report.warnings)
        return Prompts().render("problem.md.j2", brief=brief, room=2) + warnings

    def add_problem(
        self,
        name: str,
        source: Annotated[str, Field(description="Python that defines Model, get_inputs and get_init_inputs.")] = "",
        path: Annotated[str | None, Field(description="A local file or folder, in any supported format.")] = None,
    ) -> AddedProblem:
        """Register a problem under a name. Adding a name again makes a new version."""
        if bool(source) == bool(path):
            raise ProblemError("Give either source or path.")
        found = catalog.resolve_problem(path) if path else catalog.problem_from_source(name, source)
        added = self._gateway.add_problem(found.model_copy(update={"name": name}))
        return AddedProblem(id=added.id, name=added.name, format=added.format)

    def get_attempt(
        self,
        id: Annotated[str | None, Field(description="Default: the problem's best attempt.")] = None,
        problem: ProblemName = None,
    ) -> AttemptResult:
        """Fetch the best attempt at a problem, or any attempt by its id, with its source and verdict."""
        return self._result(self._attempt(id, problem))

    def export_attempt(
        self,
        folder: Annotated[str, Field(description="A local folder to write to.")],
        id: Annotated[str | None, Field(description="Default: the problem's best attempt.")] = None,
        problem: ProblemName = None,
    ) -> Exported:
        """Write a correct kernel, a drop-in module, a test and the evidence to a folder that needs no kernelloop."""
        attempt, target = self._attempt(id, problem), Path(folder).expanduser().resolve()
        files = files_of(self._gateway, attempt, target.name)
        write_export(files, target)
        return Exported(attempt=attempt.id, folder=str(target), files=sorted(files))

    def warm_up(self) -> None:
        """Run the reference while the agent is still reading. A fault is reported by the tool that meets it."""
        with suppress(ProblemError, Unavailable):
            self._gateway.describe(self._problem(None), self._options)

    def _problem(self, name: str | None) -> Problem:
        if not (name := name or self._default_problem):
            raise ProblemError("Name a problem. list_problems shows them, and add_problem adds your own.")
        return self._gateway.find_problem(name)

    def _attempt(self, id: str | None, problem: str | None) -> Attempt:
        return (
            self._gateway.get(id, source=True)
            if id
            else best_attempt(self._gateway, self._problem(problem), self._options.rank)
        )

    def _result(self, attempt: Attempt) -> AttemptResult:
        return result_of(attempt, self._gateway.get(attempt.parent) if attempt.parent else None)


def make_server(
    gateway: Gateway, problem: str | None = None, options: Options | None = None, call_seconds: float = CALL_SECONDS
) -> MCPServer:
    tools = Tools(gateway, problem, options or Options(), 0.9 * call_seconds)
    server = MCPServer("kernelloop", instructions=INSTRUCTIONS, log_level="WARNING")
    for tool in (tools.compile_kernel, tools.add_problem, tools.export_attempt):
        server.add_tool(_in_time(tool, call_seconds))
    for tool in (tools.wait_for_verdict, tools.list_problems, tools.read_problem, tools.get_attempt):
        plain_text = False if tool == tools.read_problem else None
        reads = ToolAnnotations(read_only_hint=True)
        server.add_tool(_in_time(tool, call_seconds), annotations=reads, structured_output=plain_text)
    if problem is not None:
        threading.Thread(target=tools.warm_up, daemon=True).start()
    return server


def _in_time(tool: Callable[..., Any], seconds: float) -> Callable[..., Awaitable[Any]]:
    """Whatever a tool waits for, its call returns in time, and a fault reaches the agent in words."""

    @functools.wraps(tool)
    async def call(**arguments: Any) -> Any:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(tool(**arguments))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()  # A pool's thread would hold up the exit.
        try:
            return await asyncio.wait_for(asyncio.wrap_future(future), seconds)
        except TimeoutError:
            raise ToolError("This is still being worked on. Make the same call again.") from None
        except KernelloopError as error:
            raise ToolError(str(error)) from None
        except ValidationError as error:
            first = error.errors()[0]
            raise ToolError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}.") from None

    return call


def _read(file: str) -> str:
    path = Path(file).expanduser()
    if not os.path.isfile(path):  # noqa: PTH113 (never raises)
        raise ProblemError(f"There is no file {path.absolute()}.")
    return catalog.read_candidate(path)
