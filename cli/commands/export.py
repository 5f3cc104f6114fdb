"""`kernelloop export`: a folder that works without kernelloop."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from ..flags import Accept, AsJson, RankFlag, ServerFlag, make_options

app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command()
def export(
    target: Annotated[str, typer.Argument(help="The id of an attempt, a run or a study, or a problem's name.")],
    folder: Annotated[Path | None, typer.Argument(help="Where to write. Default: PROBLEM_kernel.")] = None,
    rank: RankFlag = "call",
    accept: Accept = None,
    test_data: Annotated[
        bool, typer.Option("--test-data", help="Include recorded weights, inputs and source, for its test.")
    ] = False,
    server: ServerFlag = None,
    as_json: AsJson = False,
) -> None:
    """Write a kernel, a drop-in module, a test and the evidence to a folder that works without kernelloop."""
    from kernelloop.folders import write_folder

    from ...optimizer.packaging.kernel_export import ExportOptions
    from ...optimizer.packaging.package import package_name
    from ...service.library.connect import open_gateway
    from ...service.library.exporting import files_of, find_attempt
    from ...service.workloads.backend import find_study, package_of

    asked = make_options(rank=rank, accept_warnings=accept)
    options = ExportOptions(asked.accept_warnings, test_data)
    with open_gateway(server) as gateway:
        if study := find_study(gateway, target):
            folder = folder or Path(package_name(f"fast_{study.workload}"))
            write_folder(files := package_of(gateway, study, folder.resolve().name, options), folder)
            facts = {"study": study.id, "folder": str(folder.resolve()), "files": sorted(files)}
            print(json.dumps(facts) if as_json else f"Exported study {study.id} to {folder}. See its README.md.")
            return
        attempt = find_attempt(gateway, target, asked.rank)
        folder = folder or Path(f"{package_name(attempt.problem)}_kernel")
        files = files_of(gateway, attempt, folder.resolve().name, options)
    write_folder(files, folder)
    if attempt.by_older_checker:
        print("It was judged by an older checker, so the export stands on a new verdict.", file=sys.stderr)
    if as_json:
        print(json.dumps({"attempt": attempt.id, "folder": str(folder.resolve()), "files": sorted(files)}))
    else:
        print(f"Exported attempt {attempt.id} to {folder}. Its README.md says how to use it.")
        print(f"Test it: python {shlex.quote(str(folder / 'test_kernel.py'))}")
