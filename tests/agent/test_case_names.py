"""A captured problem's cases are named by their sizes."""

import torch
from kernelloop.agent.case_names import CaseNames
from kernelloop.problems.captured.storage import save
from kernelloop.problems.spec import Problem
from kernelloop.sandbox.verdict import Notice, Verdict


def test_a_numbered_call_becomes_its_sizes(tmp_path):
    hidden, mask = torch.zeros(8, 128, 64, dtype=torch.bfloat16), torch.ones(8, 128, dtype=torch.bool)
    calls = {"call37": [[hidden], {"mask": mask}], "call3": [hidden[:1]], "call4": [hidden[1:2]], "call0_args": [mask]}
    for stem, value in (calls | {"call0_kwargs": {"ids": torch.arange(5)}}).items():
        save(value, tmp_path / stem, [])
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()} | {"call9.safetensors": b"damaged"}
    names = CaseNames(Problem(name="layer", format="captured", files=files | {"problem.py": b""}))
    warning = Notice(code="torch_fallback", message="call=call3; call=0; call=call9")
    verdict = names.in_verdict(Verdict(status="incorrect", feedback="For call=call37: wrong", warnings=[warning]))
    assert verdict.feedback == "For bfloat16[8, 128, 64], bool[8, 128]: wrong"
    assert verdict.warnings[0].message == "bfloat16[1, 128, 64] (call 3); bool[8, 128], int64[5]; call=call9"
    assert names.in_text("call=call4, size1=7").endswith("(call 4) resized to size1=7")
