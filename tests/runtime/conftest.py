import importlib
import itertools
import sys
import textwrap
import warnings

import pytest
from kernelloop.problems.source.catalog import problem_from_source, resolve_problem
from kernelloop.sandbox.options import Options
from kernelloop.service.library.exporting import files_of

import kernelloop

_numbers = itertools.count()


@pytest.fixture(scope="session")
def modules(samples):
    sys.path.append(str(samples))
    return importlib.import_module("modules")


@pytest.fixture(scope="session")
def judged(gateway, tmp_path_factory):
    """The attempt of a kernel, at a problem's source or at a module with an example call."""

    def judged(problem, kernel, example=None, **options):
        if isinstance(problem, str):
            found = problem_from_source("sample", textwrap.dedent(problem))
        else:
            with warnings.catch_warnings(action="ignore"):
                found = resolve_problem(
                    str(kernelloop.capture(problem, [example], tmp_path_factory.mktemp("captured")))
                )
        attempt = gateway.judge(found, textwrap.dedent(kernel), Options(**{"device": "cpu"} | options))
        assert attempt.status == "correct", attempt.verdict.feedback
        return gateway.get(attempt.id, source=True)

    return judged


@pytest.fixture(scope="session")
def exported(gateway, judged, tmp_path_factory):
    """The same, exported and imported."""
    sys.path.append(str(root := tmp_path_factory.mktemp("packages")))

    def exported(*arguments, **options):
        name = f"exported{next(_numbers)}"
        for path, content in files_of(gateway, judged(*arguments, **options), name).items():
            (root / name / path).parent.mkdir(parents=True, exist_ok=True)
            (root / name / path).write_bytes(content)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    return exported
