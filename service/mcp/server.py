"""Tools for coding agents, over the Model Context Protocol. A tool's docstring is what the agent reads."""

import asyncio
import functools
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field, ValidationError

from kernelloop.errors import KernelloopError, ProblemError, Unavailable
from kernelloop.folders import write_folder

from ...agent.prompts.rendering import Prompts
from ...agent.tools.kernel_tools import KernelTools, ProblemName
from ...agent.tools.results import AttemptResult
from ...optimizer.packaging.kernel_export import ExportOptions
from ...problems.source import catalog
from ...sandbox.options import Options, Risk
from ..gateway import Gateway
from ..library.exporting import files_of
from .background import in_background
from .results import AddedProblem, Exported, ProblemList
from .tool_context import GatewayToolContext
from .workloads import WorkloadTools

CALL_SECONDS = 48.0
"""Common clients give up on a call after 60 s."""
MOST_LISTED = 100
_NOT_DONE = "This is still being worked on. Make the same call again."
INSTRUCTIONS = (
    "kernelloop builds, checks and times kernels that replace a PyTorch reference. Start with read_problem, which has "
    "the rules. Without a GPU, give it a target_gpu. Then send candidates to compile_kernel and act on its feedback. "
    "A gain is real only if speedup.eager.low is above 1. search_knowledge has techniques. Finish with export_attempt. "
    "For a whole model, begin with profile_workload."
)


class ClientTools:
    """Those beyond `KernelTools`, which the loop's own model has no use for."""

    def __init__(self, tool_context: GatewayToolContext) -> None:
        self._tool_context, self._gateway = tool_context, tool_context.gateway

    def wait_for_verdict(self, id: Annotated[str, Field(description="From compile_kernel.")]) -> AttemptResult:
        """Wait for an attempt's verdict. If `state` is still not `done`, call this again."""
        return self._tool_context.result(self._gateway.wait(id, self._tool_context.wait_seconds))

    def list_problems(self, match: Annotated[str, Field(description="Part of a name or summary.")] = "") -> ProblemList:
        """List the built-in and added problems."""
        found = [one for one in self._gateway.problems() if match.lower() in f"{one.name} {one.summary}".lower()]
        listed = {one.name: one.summary for one in found[:MOST_LISTED]}
        return ProblemList(problems=listed, left_out=len(found) - len(listed))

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
        return AddedProblem(id=added.id, name=added.name, format=added.format, hides_builtin=added.hides_builtin)

    def export_attempt(
        self,
        folder: Annotated[str, Field(description="A local folder to write to.")],
        id: Annotated[str | None, Field(description="Default: your best attempt at the problem.")] = None,
        problem: ProblemName = None,
        accept: Annotated[
            list[Risk] | None, Field(description="Export in spite of these warnings. Only with the user's consent.")
        ] = None,
    ) -> Exported:
        """Write a correct kernel, a drop-in module, a test and the evidence to a folder that needs no kernelloop."""
        attempt, target = self._tool_context.find_attempt(problem, id), Path(folder).expanduser().resolve()
        files = files_of(self._gateway, attempt, target.name, ExportOptions(accept or ()))
        write_folder(files, target)
        return Exported(attempt=attempt.id, folder=str(target), files=sorted(files))

    def warm_up(self) -> None:
        """Run the reference while the agent is still reading. A fault is reported by the tool that meets it."""
        with suppress(ProblemError, Unavailable):
            self._gateway.describe(self._tool_context.problem(None), self._tool_context.options)


def make_server(
    gateway: Gateway,
    problem: str | None = None,
    options: Options | None = None,
    call_seconds: float = CALL_SECONDS,
    *,
    is_elsewhere: bool = False,
) -> MCPServer:
    tool_context = GatewayToolContext(gateway, problem, options or Options(), 0.9 * call_seconds)
    kernel, own = KernelTools(tool_context, Prompts()), ClientTools(tool_context)
    server = MCPServer("kernelloop", instructions=INSTRUCTIONS, log_level="WARNING")
    whole = WorkloadTools(tool_context, is_elsewhere=is_elsewhere)
    for tool in (
        *kernel.judging,
        own.add_problem,
        own.export_attempt,
        whole.profile_workload,
        whole.optimize_workload,
        whole.export_workload,
    ):
        server.add_tool(_in_time(tool, call_seconds))
    for tool in (*kernel.reading, own.wait_for_verdict, own.list_problems, whole.wait_for_workload):
        plain_text = False if tool.__annotations__["return"] is str else None
        reads = ToolAnnotations(read_only_hint=True)
        server.add_tool(_in_time(tool, call_seconds), annotations=reads, structured_output=plain_text)
    if problem is not None and not tool_context.options.target_gpu:
        threading.Thread(target=own.warm_up, daemon=True).start()
    return server


def _in_time(tool: Callable[..., Any], seconds: float) -> Callable[..., Awaitable[Any]]:
    """Whatever a tool waits for, its call returns in time, and a fault reaches the agent in words."""
    unfinished: dict[str, Future[Any]] = {}

    @functools.wraps(tool)
    async def call(**arguments: Any) -> Any:
        # The same call again takes up the work that outlasted the last.
        key = repr(sorted(arguments.items()))
        future = unfinished.pop(key, None) or in_background(lambda: tool(**arguments))
        try:
            return await asyncio.wait_for(asyncio.wrap_future(future), seconds)
        except TimeoutError:
            unfinished[key] = future
            if tool.__annotations__["return"] is str:
                return _NOT_DONE
            raise ToolError(_NOT_DONE) from None  # Any other answer would have to pass for the tool's result.
        except KernelloopError as error:
            raise ToolError(str(error)) from None
        except ValidationError as error:
            first = error.errors()[0]
            raise ToolError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}.") from None

    return call
