"""Triton kernels are compiled before the GPU is taken."""

import json
from pathlib import Path

import pytest
from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.sandbox.devices.inventory import Device
from kernelloop.sandbox.host import evaluation
from kernelloop.sandbox.host.compiler_caches import TRITON_FOLDER, carry_over
from kernelloop.sandbox.options import Options

PROBLEM = problem_from_source(
    "scale",
    """import torch
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4096))
    def forward(self, x): return x * self.weight
def get_inputs(): return [torch.randn(4096)]
def get_init_inputs(): return []
""",
)
CANDIDATE = """import torch
import triton
import triton.language as tl

@triton.autotune([triton.Config({"BLOCK": block}) for block in (256, 1024)], key=["n"], cache_results=True)
@triton.jit
def scale(x, weight, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i) * tl.load(weight + i))

class ModelNew(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4096).cuda())
    def forward(self, x):
        assert x.is_cuda
        out = torch.empty(x.shape, device="cuda")
        scale[lambda meta: (x.numel() // meta["BLOCK"],)](x.to("cuda"), self.weight, out, x.numel())
        return out
"""


@pytest.mark.nvcc
def test_every_configuration_is_compiled_without_a_gpu_and_no_made_up_time_is_kept(evaluator, tmp_path, monkeypatch):
    run_first_pass = evaluation.run_first_pass

    def run_and_keep(*arguments):
        failure = run_first_pass(*arguments)
        carry_over(arguments[5], tmp_path)
        return failure

    monkeypatch.setattr(evaluation, "run_first_pass", run_and_keep)
    assert evaluator.prebuild(PROBLEM, CANDIDATE, Options(), "9.0").status == "built"
    groups = [json.loads(path.read_text())["child_paths"] for path in tmp_path.rglob("__grp__scale.json")]
    binaries = [Path(group["scale.cubin"]) for group in groups]
    assert len(binaries) == 2 and all(path.is_relative_to(tmp_path) and path.exists() for path in binaries)
    assert not [*tmp_path.rglob("*.autotune.json")]


@pytest.mark.nvcc
def test_a_fault_in_a_kernel_is_reported_without_the_gpu(evaluator, monkeypatch):
    absent = Device("cuda:0", "cuda", "Some GPU", "9.0")
    monkeypatch.setattr("kernelloop.sandbox.evaluate.matching_devices", lambda _: [absent])
    verdict = evaluator.evaluate(PROBLEM, CANDIDATE.replace("tl.load(x + i)", "tl.load(y + i)"), Options())
    assert "check" not in verdict.seconds
    assert (verdict.status, verdict.code) == ("compile_error", "triton_error")


@pytest.mark.gpu
def test_the_runner_compiles_nothing(evaluator):
    refusal = """
import triton.backends.nvidia.compiler, triton.runtime.build
if torch.cuda.is_initialized():
    triton.backends.nvidia.compiler.CUDABackend.make_cubin = triton.runtime.build._build = None
"""
    for _ in range(3):  # The third gets a spare runner.
        verdict = evaluator.evaluate(PROBLEM, CANDIDATE + refusal, Options(device="cuda", stop_after="check"))
        assert verdict.status == "correct", verdict.feedback


def test_links_in_a_cache_are_not_followed(tmp_path):
    ended, fresh, hidden = (tmp_path / name for name in ("ended", "fresh", "hidden"))
    (kernel := ended / TRITON_FOLDER / "key").mkdir(parents=True)
    hidden.write_text('{"child_paths": {"a": "b"}}')
    (kernel / "__grp__kernel.json").symlink_to(hidden)
    (kernel / "kernel.cubin").write_bytes(b"code")
    carry_over(ended, fresh)
    assert [path.name for path in (fresh / TRITON_FOLDER / "key").iterdir()] == ["kernel.cubin"]
    assert hidden.read_text() == '{"child_paths": {"a": "b"}}'
