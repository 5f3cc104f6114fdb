import pytest
import torch

PROBLEM = "import torch\ndef double(x): return x * 2\ndef get_inputs(): return [torch.rand(4)]\n"
WRAPPER = "def double(x):\n    return x + 1\n"


@pytest.mark.parametrize(
    "source",
    [
        f"import triton\n@triton.jit\ndef kernel(x):\n    pass\n{WRAPPER}",
        "def double(x): return x * 2\ndef kernel(x): return x + 1\n",
    ],
    ids=["beside a Triton kernel", "beside a copy of the reference"],
)
def test_the_candidates_entry_point_is_called(write, load, tmp_path, source):
    if "triton" in source:
        pytest.importorskip("triton")
    task = load(write("double.py", PROBLEM))
    model = task.build_candidate(task.load_candidate(source, tmp_path), task.cases[0], torch.device("cpu"))
    assert model(torch.tensor(5)) == 6
