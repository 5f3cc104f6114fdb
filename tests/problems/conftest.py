import textwrap

import pytest


@pytest.fixture
def load(tmp_path_factory):
    """Loads a problem in this process, as a judge or a runner would."""
    from kernelloop.problems.formats.load import load_task
    from kernelloop.problems.source.catalog import resolve_problem
    from kernelloop.problems.spec import ProblemSettings

    def load(path, **settings):
        problem, folder = resolve_problem(str(path)), tmp_path_factory.mktemp("problem")
        problem.write_to(folder)
        return load_task(problem, folder, ProblemSettings(**settings))

    return load


@pytest.fixture(scope="session")
def judge(evaluator):
    """A verdict on the CPU, with no timing unless it is asked for."""
    from kernelloop.problems.source.catalog import resolve_problem
    from kernelloop.sandbox.options import Options

    def judge(path, source, **options):
        options = {"device": "cpu", "stop_after": "check"} | options
        return evaluator.evaluate(resolve_problem(str(path)), textwrap.dedent(source), Options(**options))

    return judge
