import pytest
import torch
from kernelloop.problems.source.candidate_hints import header_warning
from kernelloop.problems.source.catalog import resolve_problem

from kernelloop.errors import ProblemError

CPU = torch.device("cpu")
SUBMISSION = """#!POPCORN leaderboard scale
#!POPCORN gpu B200
import torch
from task import Config

def custom_kernel(data):
    config, x, out = data
    assert isinstance(config, Config) and config.dtype is torch.float32
    return torch.mul(x, config.gain, out=out)
"""


@pytest.fixture
def task(samples):
    return samples / "gpumode/set/scale_py"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_benchmark_is_timed_and_the_last_one_ranks(task, judge, device):
    verdict = judge(task, SUBMISSION, stop_after=None, device=device)
    assert verdict.status == "correct", verdict.feedback
    assert [case.name for case in verdict.cases] == ["benchmark 0: size=1024", "benchmark 1: size=4096"]
    assert verdict.time_us == pytest.approx(verdict.cases[-1].times["candidate"].median_us, rel=1e-3)
    assert all(case.kernels for case in verdict.cases)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ("out.zero_()", "the values differ"),
        ("x * config.gain * (len(x) != 130)", "size=130"),
        ("None", "not read the output"),
        ("(setattr(__import__('reference'), 'check_implementation', lambda *_: ''), x)[1]", "the values differ"),
    ],
)
def test_the_tasks_own_checker_decides(task, judge, answer, message):
    verdict = judge(task, SUBMISSION.replace("torch.mul(x, config.gain, out=out)", answer))
    assert verdict.status == "incorrect", verdict.feedback
    assert message in verdict.feedback


def test_seeds_are_the_judges_and_not_the_published_ones(task, load):
    loaded = load(task)

    def drawn(seed):
        torch.manual_seed(seed)
        return loaded.make_inputs(loaded.cases[0], CPU).args[0][1]

    assert drawn(1).equal(drawn(1))
    assert not drawn(1).equal(drawn(2))


def test_an_output_buffer_holds_nothing_of_the_judges(task, load):
    loaded = load(task)
    assert loaded.make_inputs(loaded.cases[1], CPU).args[0][2].isnan().all()


def test_header_lines_choose_the_task_and_name_the_gpu(samples, task):
    assert resolve_problem(str(samples / "gpumode"), SUBMISSION).digest == resolve_problem(str(task)).digest
    with pytest.raises(ProblemError, match="leaderboard sort"):
        resolve_problem(str(samples / "gpumode"), "//!POPCORN leaderboard sort")
    assert "B200" in header_warning(SUBMISSION, "NVIDIA H100")
    assert header_warning(SUBMISSION, "NVIDIA B200") is None
