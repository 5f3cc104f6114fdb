"""What `kernelloop profile` and `kernelloop optimize` do with a workload."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernelloop.errors import ProblemError
from kernelloop.folders import check_replaceable

from ...agent.settings import HostSettings, RunSettings
from ...optimizer.packaging.package import TOP_FILES
from ...optimizer.records import Study, StudySettings
from ...sandbox.options import Options
from ...service.gateway import Gateway
from ...service.library.connect import open_gateway
from ...service.workloads.calling import PackageFolder, find_workload, run_study, targets_folder
from ..views.run import RunView
from ..views.study import StudyView, study_as_json
from .signals import stop_on_signal

_FOR_TARGETS = {"rng", "tolerances", "allow_tf32", "allow_reused_outputs", "backward"}
"""The settings of a problem that make sense for each target of a workload."""


@dataclass(frozen=True)
class WorkloadFlags:
    only: list[str] = field(default_factory=list)
    frozen_weights: bool = False
    allow_read: list[Path] = field(default_factory=list)
    memory_gib: float | None = None


def profile_workload(
    workload: str, options: Options, out: Path | None, allow_read: list[Path], server: str | None, *, as_json: bool
) -> int:
    """Returns the exit code."""
    view = StudyView(to_stderr=as_json)
    with open_gateway(server) as gateway, stop_on_signal() as stop:
        found, site = find_workload(gateway, workload, allow_read)
        site = replace(site, on_step=view.step, targets_folder=out or targets_folder(found))
        study = run_study(gateway, found, StudySettings(search=RunSettings(options=options)), site, stop, server)
    view.show(study, None)
    if as_json:
        profile = study.progress.profile
        facts = {"id": study.id, "message": study.progress.outcome and study.progress.outcome.message}
        print(json.dumps(facts | (profile.model_dump(mode="json") if profile else {"targets": []})))
    return _exit_code(study)


def optimize_workload(
    gateway: Gateway,
    workload: str,
    search: RunSettings,
    host: HostSettings,
    flags: WorkloadFlags,
    folder: Path,
    *,
    resume: bool,
    server: str | None,
    as_json: bool,
) -> int:
    if changed := search.options.problem_settings().model_dump(exclude_defaults=True, exclude=_FOR_TARGETS):
        raise ProblemError(f"A workload sets its own {next(iter(changed))}, in get_model() and run().", "bad_option")
    check_replaceable(folder, TOP_FILES)
    chosen = {
        "only": flags.only,
        "frozen_weights": flags.frozen_weights,
        "resume": resume,
        "memory_gib": flags.memory_gib,
    }
    settings = StudySettings(
        optimize=True, eager_only="compile" not in search.options.baselines, search=search, **chosen
    )
    view, (found, site) = StudyView(to_stderr=as_json), find_workload(gateway, workload, flags.allow_read)
    site = replace(site, host=host, on_step=view.step, watch=lambda run: RunView(run, gateway.url, to_stderr=as_json))
    package = PackageFolder(gateway, folder)
    with stop_on_signal() as stop:
        study = run_study(gateway, found, settings, replace(site, on_best=package.follow), stop, server)
    try:
        package.write(study)
    except ProblemError as error:
        raise ProblemError(f"{error} Then run: kernelloop export {study.id} FOLDER") from None
    path = folder if package.is_written else None
    view.show(study, path)
    if as_json:
        print(json.dumps(study_as_json(gateway, study, path)))
    return _exit_code(study)


def _exit_code(study: Study) -> int:
    return study.progress.outcome.exit_code if study.progress.outcome else 3
