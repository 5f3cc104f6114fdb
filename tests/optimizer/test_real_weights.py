"""The whole-model check on a real model in bf16, through `generate`."""

import runpy
import threading
from contextlib import closing
from pathlib import Path

import pytest
from kernelloop.optimizer.bench.bench import WorkloadBench
from kernelloop.problems.source.catalog import resolve_problem
from kernelloop.sandbox.options import Options

WORKLOAD = Path(__file__).parents[2] / "benchmarks/models/smollm2.py"


@pytest.mark.slow
def test_the_plain_model_passes_and_each_planted_fault_is_refused(samples):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {error}")
    planted, options = runpy.run_path(str(samples / "planted_faults.py")), Options(device="cpu", timeout=400)
    with closing(WorkloadBench(resolve_problem(str(WORKLOAD)), options, None, [], threading.Event())) as bench:
        bench.take_survey()
        bench.require_checkable()
        for fault in planted["FAULTS"]:
            with bench.accelerated(planted["package_with"](fault, bench.folder), frozen_weights=False) as process:
                found = bench.check(process, 100)
            assert "is off by" in (found.fault or "") and found.bound < 0.1, fault.__name__
