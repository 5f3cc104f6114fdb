"""The tools for working on a kernel. A tool's docstring and its arguments' descriptions are what a model reads."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Protocol

from pydantic import Field

from kernelloop.errors import ProblemError

from ...problems.text import check_size
from ...sandbox.languages import LanguageName
from ..brief import Brief
from ..knowledge.library import look_up
from ..ledger import Extras
from ..prompts.rendering import Prompts
from .results import AttemptResult

UNBOUND = object()
"""Marks an argument that names a path or another problem. The loop's own model never gets it."""

ProblemName = Annotated[
    str | None,
    Field(description="A name, an id, or a local file or folder. Optional if the server was given one."),
    UNBOUND,
]
StopAfter = Annotated[Literal["build", "check"] | None, Field(description="Stop early, to debug.")]
OwnAttempt = Annotated[str | None, Field(description="An attempt. Default: your last one at this problem.")]


class ToolContext(Protocol):
    """Where the tools find problems and attempts. Its faults are `ProblemError`s, which go back to the model."""

    def brief(self, problem: str | None, backend: LanguageName | None, *, compiled: bool, full: bool) -> Brief: ...

    def choose_target(self, gpu: str) -> None: ...

    def judge(self, problem: str | None, source: str, extras: Extras, parent: str | None) -> AttemptResult: ...

    def attempt(self, problem: str | None, id: str | None, default: Literal["best", "last"]) -> AttemptResult:
        """An attempt with its source. Without an id, the caller's best or last one."""
        ...

    def read_file(self, path: str) -> str: ...


class KernelTools:
    def __init__(self, context: ToolContext, prompts: Prompts) -> None:
        self._context, self._prompts = context, prompts

    @property
    def reading(self) -> list[Callable[..., Any]]:
        return [self.read_problem, self.search_knowledge, self.get_attempt]

    @property
    def judging(self) -> list[Callable[..., Any]]:
        return [self.compile_kernel, self.edit_kernel, self.profile_kernel]

    def read_problem(
        self,
        problem: ProblemName = None,
        backend: Annotated[LanguageName | None, Field(description="The language of the template.")] = None,
        compiled: Annotated[bool, Field(description="Add torch.compile's kernels. Slow the first time.")] = False,
        full: Annotated[bool, Field(description="Add all the code that it calls, and more similar winners.")] = False,
        target_gpu: Annotated[
            str | None,
            Field(description="Where there is no GPU: one to write for, such as H100, in this call and all later."),
            UNBOUND,
        ] = None,
    ) -> str:
        """The reference, its shapes, profile and random draws, the device, the rules, a candidate template, and what
        worked on a similar problem."""
        if target_gpu:
            self._context.choose_target(target_gpu)
        brief = self._context.brief(problem, backend, compiled=compiled, full=full)
        return self._prompts.render("read_problem.md.j2", brief=brief, room=3 if full else 1)

    def search_knowledge(
        self,
        query: Annotated[str, Field(description="A few words, or a page's name. Empty lists the pages.")] = "",
    ) -> str:
        """Look up techniques for a bottleneck or a GPU generation. The best page comes with a working example."""
        return look_up(query)

    def get_attempt(
        self,
        id: Annotated[str | None, Field(description="Default: your best attempt at the problem.")] = None,
        problem: ProblemName = None,
    ) -> AttemptResult:
        """Fetch your best attempt at a problem, or any attempt by its id, with its source and verdict."""
        return self._context.attempt(problem, id, "best")

    def compile_kernel(
        self,
        kernel_code: Annotated[str, Field(description="The whole candidate, in the form read_problem shows.")] = "",
        problem: ProblemName = None,
        file: Annotated[
            str | None, Field(description="A local file or folder, in place of kernel_code."), UNBOUND
        ] = None,
        stop_after: StopAfter = None,
        parent: Annotated[
            str | None, Field(description="The attempt to compare with. Default: your last one at this problem.")
        ] = None,
        against_compile: Annotated[bool, Field(description="Also time torch.compile. Slow the first time.")] = False,
        sanitize: Annotated[bool, Field(description="Also run under compute-sanitizer.")] = False,
        counters: Annotated[bool, Field(description="Also read Nsight Compute's counters. Takes 10 s.")] = False,
    ) -> AttemptResult:
        """Build a candidate, check it against the reference and time it."""
        if bool(kernel_code) == bool(file):
            raise ProblemError("Give either kernel_code or file.")
        extras = Extras(stop_after=stop_after, against_compile=against_compile, sanitize=sanitize, counters=counters)
        return self._context.judge(problem, self._context.read_file(file) if file else kernel_code, extras, parent)

    def edit_kernel(
        self,
        old_text: Annotated[str, Field(description="Exactly as it stands, and long enough to occur only once.")],
        new_text: Annotated[str, Field(description="What takes its place.")],
        id: OwnAttempt = None,
        replace_all: Annotated[bool, Field(description="Replace it wherever it occurs.")] = False,
        stop_after: StopAfter = None,
        problem: ProblemName = None,
    ) -> AttemptResult:
        """Change a part of an earlier candidate, and judge the result as compile_kernel does. Saves sending it all."""
        old = self._context.attempt(problem, id, "last")
        source, old_text = old.source or "", old_text.replace("\r\n", "\n")
        count = source.count(old_text) if old_text else 0
        if count == 0:
            raise ProblemError(f"Attempt {old.id} does not hold old_text. get_attempt shows its source.")
        if count > 1 and not replace_all:
            raise ProblemError(f"old_text occurs {count} times. Give more of what surrounds it, or set replace_all.")
        check_size(len(source) + count * (len(new_text) - len(old_text)))
        return self._context.judge(problem, source.replace(old_text, new_text), Extras(stop_after=stop_after), old.id)

    def profile_kernel(self, id: OwnAttempt = None, problem: ProblemName = None) -> AttemptResult:
        """Judge a correct candidate again with Nsight Compute's counters, and say what they mean. Takes 10 s."""
        old = self._context.attempt(problem, id, "last")
        return self._context.judge(problem, old.source or "", Extras(counters=True), old.id)
