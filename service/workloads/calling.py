"""Studying a workload from a script or a command."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kernelloop import settings as variables
from kernelloop.errors import InfraError, KernelloopError, ProblemError
from kernelloop.folders import check_replaceable, remove_folder, write_folder

from ...agent.ledger import Outcome
from ...agent.run.loop import check_can_run
from ...agent.settings import HostSettings, RunSettings
from ...optimizer.packaging.package import TOP_FILES, package_name
from ...optimizer.records import Study, StudySettings
from ...optimizer.study import StudySite, carry_out
from ...optimizer.workload.report import WorkloadProfile
from ...problems.spec import Problem
from ...sandbox.options import Options
from ..gateway import Gateway
from ..library.connect import open_gateway
from .backend import GatewayBackend, package_of

PathLike = str | os.PathLike[str]


def profile(
    workload: PathLike,
    *,
    out: PathLike | None = None,
    device: str = "auto",
    backward: bool = False,
    allow_read: Iterable[PathLike] = (),
    server: str | None = None,
    on_step: Callable[[str], None] = lambda _: None,
) -> WorkloadProfile:
    """Rank a workload's targets, as `kernelloop profile` does. Each one's problem is written under `out`."""
    settings = StudySettings(search=RunSettings(options=Options(device=device, backward=backward)))
    with open_gateway(server) as gateway:
        found, site = find_workload(gateway, os.fspath(workload), [*map(Path, allow_read)])
        site = replace(site, on_step=on_step, targets_folder=Path(out or targets_folder(found)))
        study = raise_if_failed(run_study(gateway, found, settings, site, threading.Event(), server))
    assert study.progress.profile
    return study.progress.profile


def optimize(
    workload: PathLike,
    out: PathLike,
    *,
    device: str = "auto",
    only: Iterable[str] = (),
    frozen_weights: bool = False,
    eager_only: bool = False,
    backward: bool = False,
    memory_gib: float | None = None,
    resume: bool = False,
    allow_read: Iterable[PathLike] = (),
    server: str | None = None,
    on_step: Callable[[str], None] = lambda _: None,
    **search: Any,
) -> Study:
    """Make a workload faster, as `kernelloop optimize` does, and write the package to `out` if there is a gain.

    `search` takes that command's settings, such as `model` and `attempts`. The figures are in the result's `progress`.
    """
    host = HostSettings(search.pop("base_url", None), search.pop("command", None))
    asked = RunSettings(options=Options(device=device, backward=backward), **search)
    settings = StudySettings(
        optimize=True,
        only=[*only],
        frozen_weights=frozen_weights,
        eager_only=eager_only,
        memory_gib=memory_gib,
        resume=resume,
        search=asked,
    )
    check_replaceable(Path(out), TOP_FILES)
    with open_gateway(server, warm=True, device=device) as gateway:
        found, site = find_workload(gateway, os.fspath(workload), [*map(Path, allow_read)])
        package = PackageFolder(gateway, Path(out))
        site = replace(site, on_step=on_step, host=host, on_best=package.follow)
        study = run_study(gateway, found, settings, site, threading.Event(), server)
        package.write(study)
    return raise_if_failed(study)


@dataclass
class PackageFolder:
    """Holds the package of a study's best plan so far."""

    gateway: Gateway
    folder: Path
    is_written: bool = False

    def write(self, study: Study) -> None:
        if study.progress.end_to_end:
            write_folder(package_of(self.gateway, study, self.folder.resolve().name), self.folder)
        elif self.is_written or ((study.progress.trials or study.progress.decisions) and self._is_from(study)):
            remove_folder(self.folder)
        self.is_written = study.progress.end_to_end is not None

    def _is_from(self, study: Study) -> bool:
        """Whether it holds a package that the study wrote before it was resumed."""
        readme = self.folder / "README.md"
        return readme.is_file() and f"kernelloop export {study.id} ".encode() in readme.read_bytes()

    def follow(self, study: Study) -> None:
        """While the study goes on. The last write says what went wrong, if it still does."""
        with suppress(KernelloopError):
            self.write(study)


def find_workload(gateway: Gateway, name_or_path: str, readable: list[Path]) -> tuple[Problem, StudySite]:
    found = gateway.find_problem(name_or_path)
    if found.format != "workload":
        raise ProblemError(
            f"{found.name} is no workload: it does not define get_model() and run(model).", "not_workload"
        )
    if missing := [path for path in readable if not path.exists()]:
        raise ProblemError(f"There is no {missing[0]} to allow reading.", "bad_option")
    path = Path(name_or_path).expanduser().resolve()
    folder = path if path.is_dir() else path.parent
    return found, StudySite(folder if path.exists() and (folder / found.entry).is_file() else None, readable)


def targets_folder(workload: Problem) -> Path:
    return Path("kernelloop-out", f"{package_name(workload.name)}_targets")


def is_elsewhere(server: str | None) -> bool:
    """A server that was named may be another machine, and a workload must run where its kernels are judged."""
    return bool(server or variables.server_url())


def run_study(
    gateway: Gateway,
    workload: Problem,
    settings: StudySettings,
    site: StudySite,
    stop: threading.Event,
    server: str | None,
) -> Study:
    if not is_elsewhere(server):
        study = _recorded(gateway, workload, settings, site.host)
        return carry_out(GatewayBackend(gateway, site), study, workload, site, stop)
    if site.readable or site.host != HostSettings():
        raise ProblemError(
            "The server runs the workload, so it takes no --allow-read, --base-url, --command or --prompts."
        )
    study, shown = gateway.studies.create(gateway.problem_id(workload), settings, hosted=True), None
    while study.state not in ("done", "interrupted"):
        if (step := f"waiting for {study.waits_for}" if study.waits_for else study.progress.step) != shown:
            site.on_step(shown := step)
        time.sleep(0.5)
        recipe = study.progress.recipe
        study = gateway.studies.stop(study.id) if stop.is_set() else gateway.studies.get(study.id)
        if study.progress.recipe != recipe:
            site.on_best(study)
    return study


def start_in_background(gateway: Gateway, study: Study, site: StudySite) -> None:
    """Carry out a recorded study in a thread of this process, which can read the user's own folders."""
    arguments = (GatewayBackend(gateway, site), study, gateway.problem(study.problem_id), site, threading.Event())
    threading.Thread(target=carry_out, args=arguments, daemon=True).start()


def _recorded(gateway: Gateway, workload: Problem, settings: StudySettings, host: HostSettings) -> Study:
    """A resumed study has settings of its own, so those are checked once they are known."""
    if settings.search.model or not settings.resume:
        check_can_run(settings.search, host)
    stored = settings.model_copy(update={"search": host.noted_in(settings.search)})
    study = gateway.studies.create(gateway.problem_id(workload), stored)
    if not settings.resume:
        return study
    try:
        check_can_run(study.settings.search, host)
        if not host.command and any(gateway.runs.get(x.run).asked_a_command for x in study.progress.searches.values()):
            raise ProblemError(f"Study {study.id} asked a command, and commands are not stored. Give --command again.")
    except ProblemError as error:
        gateway.studies.save(study.id, study.progress.ended(Outcome(ending="refused", message=str(error))))
        raise
    return study


def raise_if_failed(study: Study) -> Study:
    if (outcome := study.progress.outcome) and outcome.result == "failed":
        raise (ProblemError if outcome.ending == "refused" else InfraError)(outcome.message)
    return study
