"""The library's kernels inside the plans that a GPU gets: with fixed caches, and with Inductor around them."""

import threading
from contextlib import closing

import pytest
from kernelloop.agent.proposers.library_starters import library_starters
from kernelloop.optimizer.bench.bench import WorkloadBench
from kernelloop.optimizer.packaging.kernel_export import ExportOptions, JudgedKernel, export_kernel
from kernelloop.optimizer.packaging.package import package_files
from kernelloop.optimizer.plans import Plan
from kernelloop.optimizer.records import Recipe
from kernelloop.problems.source.catalog import resolve_problem
from kernelloop.sandbox.options import Options

from kernelloop.folders import write_folder

TARGET = "Qwen3MoeDecoderLayer"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_mixture_of_experts_is_served_and_passes_the_check(evaluator, samples, tmp_path, device):
    workload, options = resolve_problem(str(samples / "families/experts.py")), Options(device=device, timeout=600)
    with closing(WorkloadBench(workload, options, None, [], threading.Event())) as bench:
        profile = bench.profile([TARGET], as_on_a_gpu=True)
        assert bench.record(TARGET, tmp_path) is None
        assert {"decode_attention", "routed_experts"} <= {each.operator for each in profile.matches}
        (starter,) = library_starters(problem := resolve_problem(str(tmp_path / TARGET)), device)
        verdict = evaluator.evaluate(problem, starter.source, options.model_copy(update={"baselines": ("eager",)}))
        assert verdict.status == "correct", verdict.feedback
        export = export_kernel(JudgedKernel(problem, starter.source, verdict, "one", True), ExportOptions(), TARGET)
        plan = Plan(kernels=(TARGET,), fixed_caches=True, cuda_graphs=device == "cuda", compile_mode="default")
        entries = [entry.model_copy(update={"warm_up": []}) for entry in bench.survey.entries]
        write_folder(package_files([export], Recipe(plan=plan, entries=entries)), package := bench.folder / "p/fast")
        with bench.accelerated(package, plan, frozen_weights=False) as process:
            assert bench.check(process, 1).passes and bench.check_cover(process, plan).passes
            counts = bench.counts(process)
    assert counts.targets[TARGET].kernel_calls > 20 and (device == "cpu" or counts.graph_replays), counts
    assert counts.whole.reference_calls.keys() == {"a first call is checked against the reference"}, counts
