import textwrap

import pytest
import torch
from kernelloop.problems.source.catalog import read_candidate

from kernelloop.errors import InvalidCandidate, ProblemError

CPU = torch.device("cpu")
PROBLEM = """
    import torch
    from offsets import OFFSET

    rows = 1 << 30
    width = 8
    shape = (rows, width)

    class Model(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(width))

        def forward(self, x, index):
            return (x * self.weight)[index] + OFFSET

    def get_inputs(): return [torch.randn(shape), torch.randint(rows, (9,))]
    def get_init_inputs(): return [width]
"""
NAMED_MODEL = """
    class Model(torch.nn.Module):
        def __init__(self, _):
            super().__init__()
            self.w = torch.nn.Parameter(torch.randn(width))

        def forward(self, x, index):
            return x[index] * self.w + OFFSET

    if __name__ == "__main__":
        raise SystemExit("only when run as a script")
"""


@pytest.fixture
def problem(write):
    write("offsets.py", "OFFSET = 2")
    return write("gather.py", PROBLEM)


def test_a_smaller_size_other_precision_and_class_name_are_recorded(problem, judge):
    verdict = judge(problem, NAMED_MODEL, sizes={"rows": 20}, precision="bf16", candidate_class="Model")
    assert verdict.status == "correct", verdict.feedback
    assert verdict.options.sizes == {"rows": 20}


def test_a_reply_saved_on_windows_is_judged_like_the_clean_file(problem, judge, tmp_path):
    code = textwrap.dedent(NAMED_MODEL).replace("class Model", "# größer, 快\nclass ModelNew").replace("    ", "\t")
    saved = tmp_path / "my kernel.py"
    saved.write_text(f"Here's one:\n```python\n{code}```\nEnjoy!", encoding="utf-16", newline="\r\n")
    verdict = judge(problem, read_candidate(saved), sizes={"rows": 20})
    assert verdict.status == "correct", verdict.feedback


def test_derived_sizes_follow_and_indices_are_not_cast(problem, load):
    task = load(problem, sizes={"rows": 20}, precision="fp16")
    x, index = task.make_inputs(task.cases[0], CPU).args
    assert (x.shape, x.dtype, index.dtype) == ((20, 8), torch.float16, torch.int64)


def test_an_unknown_size_lists_the_known_ones(problem, load):
    with pytest.raises(ProblemError, match="It has: rows, shape, width"):
        load(problem, sizes={"batch": 2})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class Model: ...", "--candidate-class Model"),
        ("class Model: ...\ndef get_inputs(): ...", "swapped"),
        ("class Fast: ...", "`Fast`: rename"),
        ("def custom_kernel(data): ...", "GPU MODE"),
        ("#include <torch/extension.h>\nint x;", "load_inline"),
    ],
)
def test_a_candidate_of_another_form_is_told_why(problem, load, tmp_path, source, message):
    with pytest.raises(InvalidCandidate, match=message):
        load(problem).import_candidate(source, tmp_path)


def test_a_missing_package_is_named(problem, judge):
    verdict = judge(problem, "import flash_gather\n", sizes={"rows": 20})
    assert verdict.exit_code == 1
    assert "flash_gather" in verdict.feedback
