"""The tools for a whole model."""

import time
from pathlib import Path
from typing import Annotated

from pydantic import Field

from kernelloop.folders import write_folder

from ...agent.settings import RunSettings
from ...optimizer.records import Study, StudySettings
from ..workloads.backend import package_of
from ..workloads.calling import find_workload, start_in_background
from .results import Exported
from .tool_context import GatewayToolContext

WorkloadName = Annotated[
    str, Field(description="A local file with get_model() and run(model), or an added one's name.")
]
StudyId = Annotated[str, Field(description="From profile_workload or optimize_workload.")]


class WorkloadTools:
    def __init__(self, tool_context: GatewayToolContext, *, is_elsewhere: bool) -> None:
        self._tool_context, self._gateway, self._is_elsewhere = tool_context, tool_context.gateway, is_elsewhere

    def profile_workload(self, workload: WorkloadName) -> Study:
        """Rank a whole model's modules by their share of its time. Each target's `problem` works in the other tools."""
        return self._start(workload, StudySettings(search=RunSettings(options=self._tool_context.options)))

    def optimize_workload(
        self,
        workload: WorkloadName,
        only: Annotated[list[str] | None, Field(description="The classes to work on. Default: by the profile.")] = None,
        attempt: Annotated[
            str | None, Field(description="Your attempt at the class in `only`, to try as well.")
        ] = None,
        seconds: Annotated[float | None, Field(gt=0, description="A limit for the whole study.")] = None,
        eager_only: Annotated[bool, Field(description="Leave out torch.compile, which takes minutes.")] = False,
    ) -> Study:
        """Race plans for the whole model, made of torch.compile, CUDA graphs, the library's kernels and yours."""
        source = self._gateway.get(attempt, source=True).source if attempt else None
        search = RunSettings(options=self._tool_context.options, start_from=source, seconds=seconds)
        return self._start(
            workload, StudySettings(optimize=True, only=only or [], eager_only=eager_only, search=search)
        )

    def wait_for_workload(self, id: StudyId) -> Study:
        """Wait for a study to end. If `state` is still `running`, `progress.step` says why: call this again."""
        deadline = time.monotonic() + self._tool_context.wait_seconds * 0.8
        while (study := self._gateway.studies.get(id)).state == "running" and time.monotonic() < deadline:
            time.sleep(0.3)
        # The recipe is long, and only an export needs it.
        return study.model_copy(update={"progress": study.progress.model_copy(update={"recipe": None})})

    def export_workload(self, id: StudyId, folder: Annotated[str, Field(description="A local folder.")]) -> Exported:
        """Write a package with accelerate(model), which needs no kernelloop."""
        target = Path(folder).expanduser().resolve()
        write_folder(files := package_of(self._gateway, self._gateway.studies.get(id), target.name), target)
        return Exported(attempt=id, folder=str(target), files=sorted(name for name in files if "/" not in name))

    def _start(self, workload: str, settings: StudySettings) -> Study:
        found, site = find_workload(self._gateway, workload, [])
        study = self._gateway.studies.create(self._gateway.problem_id(found), settings, hosted=self._is_elsewhere)
        if not self._is_elsewhere:
            start_in_background(self._gateway, study, site)
        return self.wait_for_workload(study.id)
