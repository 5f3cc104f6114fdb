"""The whole-model check on a real model in bf16, through `generate`."""

import runpy
from pathlib import Path

import pytest
import torch
from kernelloop.optimizer.workload.loaded import LoadedWorkload

WORKLOAD = Path(__file__).parents[2] / "benchmarks/models/smollm2.py"


@pytest.mark.slow
def test_the_plain_model_passes_and_each_planted_fault_is_refused(samples):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {error}")

    def loaded():
        workload = LoadedWorkload(WORKLOAD, WORKLOAD.parent, torch.device("cpu"), list, backward=False)
        workload.listen_at([""])
        return workload

    plain = loaded()
    own, check = plain.transcribe(100), plain.new_check()
    assert check.compare(loaded().transcribe(100), own, 100, thorough=True).passes
    for fault in runpy.run_path(str(samples / "planted_faults.py"))["FAULTS"]:
        fault((faulty := loaded()).model)
        found = check.compare(faulty.transcribe(100), own, 100, thorough=True)
        assert "is off by" in (found.fault or "") and found.bound < 0.1, fault.__name__
