"""The candidates that kernelloop writes itself."""

import pytest
from kernelloop.agent.brief import Brief
from kernelloop.agent.prompts.rendering import Prompts
from kernelloop.agent.proposers.wrappers import wrappers
from kernelloop.problems.source.catalog import problem_from_source, resolve_problem
from kernelloop.sandbox.options import Options
from kernelloop.sandbox.verdict import Environment, ProblemReport

# Stochastic and stateful, and it writes to its input: all that a wrapper must keep.
AWKWARD = """
import torch

size = 64


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(size))

    def forward(self, x, y):
        self.total += x
        y.mul_(2)
        return self.total + torch.randn_like(x), y + 1


def get_inputs():
    return [torch.randn(size), torch.randn(size)]


def get_init_inputs():
    return []
"""


def brief_of(problem, device, options=None, backend=None):
    report = ProblemReport(environment=Environment(device=device, hardware=""), rng="stream")
    return Brief.of(problem, report, options or Options(), backend)


def test_with_no_model_torch_compile_keeps_the_stream_and_the_users_sizes(run):
    options = Options(device="cpu", sizes={"size": 32})
    _, [first, *_] = run(problem=problem_from_source("awkward", AWKWARD), options=options, attempts=1)
    assert (first.proposal.label, first.verdict.status) == ("torch.compile default", "correct"), first.verdict.feedback


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize("sample", ["sakana.py", "robust", "gpumode/set/scale_py"])
def test_wrappers_are_distinct_files_that_define_the_entry_point(samples, sample, device):
    brief = brief_of(resolve_problem(str(samples / sample)), device)
    sources = [wrapper.source for wrapper in wrappers(brief)]
    assert len(set(sources)) == len(sources) >= 3
    assert all(brief.entry_point in compile(source, "", "exec").co_names for source in sources)


@pytest.mark.parametrize("change", ["candidate_class", "own_files"])
def test_a_wrapper_fits_a_problem_that_cannot_just_be_copied(evaluator, change):
    source = AWKWARD.replace("super()", "super(Model, self)")
    source += "\nassert __file__.endswith('problem.py')\n" * (change == "own_files")
    options = Options(
        device="cpu", stop_after="check", candidate_class="ModelNew" if change == "own_files" else "Model"
    )
    problem = problem_from_source("awkward", source)
    graph = wrappers(brief_of(problem, "cuda:0", options))[0]  # With no GPU it just calls the reference.
    verdict = evaluator.evaluate(problem, graph.source, options)
    assert verdict.status == "correct", verdict.feedback


@pytest.mark.gpu
@pytest.mark.parametrize("place", [0, 2], ids=["graph", "reduce-overhead"])
def test_graphs_keep_state_writes_and_the_stream(evaluator, place):
    problem = problem_from_source("awkward", AWKWARD)
    source = wrappers(brief_of(problem, "cuda:0"))[place].source
    verdict = evaluator.evaluate(problem, source, Options(device="cuda"))
    assert verdict.status == "correct", verdict.feedback


@pytest.mark.parametrize(
    "backend", ["cpp", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "triton"))]
)
def test_the_template_in_a_prompt_is_a_working_candidate(evaluator, samples, backend):
    problem = problem_from_source("copy", (samples / "double.py").read_text().replace("x * 2", "x.clone()"))
    device = "cpu" if backend == "cpp" else "cuda"
    source = Prompts().render("candidate.py.j2", brief=brief_of(problem, device, backend=backend))
    verdict = evaluator.evaluate(problem, source, Options(device=device, stop_after="check"))
    assert verdict.status == "correct", verdict.feedback
