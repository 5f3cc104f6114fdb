"""What a problem or a candidate says stays text, wherever it is shown."""

import json

from kernelloop.optimizer.packaging.kernel_export import JudgedKernel
from kernelloop.optimizer.packaging.package import kernel_package
from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.sandbox.options import Options
from kernelloop.sandbox.verdict import Notice
from service_doubles import correct
from service_harness import PROBLEM

HOSTILE = "<img src=x>\x1b[2J\x9b\u202e[a](b)"
RAW = ("\x1b", "\x9b", "\u202e")


def test_in_an_exports_readme():
    warned = correct(hardware=HOSTILE).model_copy(update={"warnings": [Notice(code="a", message=HOSTILE)]})
    files = kernel_package(
        JudgedKernel(problem_from_source(HOSTILE, PROBLEM), "pass", warned, "a", confirmed=False), "fast"
    )
    readme = files["README.md"].decode()
    assert readme.count("&lt;img") == 3 and not any(each in readme for each in (*RAW, "<img", "[a](b)"))


def test_in_a_shown_problem_and_a_dump_and_under_a_name_that_reorders_text(command, gateway):
    name = "odd\u202ename"
    gateway.add_problem(problem_from_source(name, f"# {HOSTILE}\n{PROBLEM}"))
    gateway.judge(name, f"raise ValueError('{HOSTILE}')", Options(device="cpu"))
    shown, dumped = (
        command(*words).communicate()[0]
        for words in [("problems", "show", name), ("attempts", "dump", "--problem", name)]
    )
    assert "<img src=x>" in shown and HOSTILE in json.loads(dumped)["source"]
    assert not any(each in shown + dumped for each in RAW)
