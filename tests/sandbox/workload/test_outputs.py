"""The bound on a whole run's outputs, from both sides."""

import copy

import pytest
import torch
from kernelloop.sandbox.workload.outputs import OutputCheck, outputs_of


@pytest.mark.parametrize(("dtype", "fault"), [(torch.float32, 1e-3), (torch.float16, 0.05), (torch.bfloat16, 0.3)])
@pytest.mark.parametrize("seed", range(3))
def test_other_rounding_passes_and_a_fault_in_one_layer_does_not(dtype, fault, seed):
    torch.manual_seed(seed)
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(64, 64), torch.nn.LayerNorm(64), torch.nn.GELU())]
    model = torch.nn.Sequential(*layers).to(dtype)
    precise, faulty = copy.deepcopy(model).double(), copy.deepcopy(model)
    faulty[4].weight.data[:8] *= 1 + 3 * fault

    def run(seed, other=model):
        torch.manual_seed(seed)
        x = torch.randn(24, 64).to(dtype).to(other[0].weight.dtype)
        with torch.no_grad():
            logits = other(x).to(dtype) + torch.randn(24, 64).to(dtype) / 8
        return {"logits": logits, "count": 24}

    check, expected = OutputCheck(model, run), outputs_of(run(seed))
    assert check.compare(outputs_of(run(seed, precise)), expected, seed).fault is None
    assert "['logits'] is off" in check.compare(outputs_of(run(seed, faulty)), expected, seed).fault
    for changes, words in [({"count": 25}, "is off"), ({"more": 1}, "too many"), ({"count": 24.0}, "float32")]:
        assert words in check.compare(outputs_of(run(seed) | changes), expected, seed).fault
    one_nan = run(seed)
    one_nan["logits"][3, 3] = torch.nan
    assert check.compare(outputs_of(one_nan), expected, seed).fault
