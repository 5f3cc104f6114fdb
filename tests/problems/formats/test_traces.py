"""SOL-ExecBench's and flashinfer-bench's files, in small sets of our own, with the real judge."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernelloop.problems.formats.traces.schema import size_of
from kernelloop.problems.source.catalog import resolve_problem
from kernelloop.problems.source.problem_sets import find_problem_set
from kernelloop.sandbox.options import Options
from safetensors.torch import save_file

from kernelloop.errors import ProblemError

DEFINITION = {
    "name": "scale",
    "description": "Scales rows, and sums half of each.",
    "axes": {
        "rows": {"type": "var"},
        "width": {"type": "const", "value": 200},
        "half": {"type": "expr", "expression": "width // 2"},
    },
    "inputs": {
        "x": {"shape": ["rows", "width"], "dtype": "float32"},
        "norm_weight": {"shape": ["width"], "dtype": "float32"},
        "factor": {"shape": None, "dtype": "float32"},
    },
    "outputs": {
        "y": {"shape": ["rows", "width"], "dtype": "float32"},
        "z": {"shape": ["rows", "half"], "dtype": "float32"},
    },
    "reference": "def run(x, norm_weight, factor):\n    return {'z': x[:, :100] + 1, 'y': x * norm_weight * factor}\n",
}
FILLS = "def run(x, weight, factor, y, z):\n    y.copy_(x * weight * factor)\n    z.copy_(x[:, :100] + 1)\n"
CHECK = Options(device="cpu", stop_after="check")


def workload(rows, **more):
    inputs = {"x": {"type": "random"}, "norm_weight": {"type": "random"}, "factor": {"type": "scalar", "value": 3.0}}
    return {"uuid": f"rows-{rows}", "axes": {"rows": rows}, "inputs": inputs | more.pop("inputs", {})} | more


def solution(source, **spec):
    files = [
        {"path": "main.py", "content": "from parts.kernel import run\n"},
        {"path": "parts/kernel.py", "content": source},
    ]
    return json.dumps(
        {"name": "mine", "definition": "scale", "sources": files, "spec": {"entry_point": "main.py::run"} | spec}
    )


@pytest.fixture
def sol(write):
    write(
        "sol/workload.jsonl",
        "\n".join(map(json.dumps, [workload(4), workload(8, tolerance={"required_matched_ratio": 1})])),
    )
    return write("sol/definition.json", json.dumps(DEFINITION)).parent


@pytest.fixture
def flashinfer(write, tmp_path):
    stored = {"x": {"type": "safetensors", "path": "./blob/x.safetensors", "tensor_key": "x"}}
    save_file({"x": torch.randn(4, 200)}, write("set/blob/x.safetensors", ""))
    write("set/workloads/misc/scale.jsonl", json.dumps({"definition": "scale", "workload": workload(4, inputs=stored)}))
    return write("set/definitions/misc/scale.json", json.dumps(DEFINITION))


@pytest.mark.parametrize(
    ("candidate", "status", "words"),
    [
        (solution(FILLS), "correct", ""),
        (FILLS, "correct", ""),
        (
            solution("def run(x, w, f):\n    return x * f, x[:, :100] + 1", destination_passing_style=False),
            "correct",
            "",
        ),
        (solution(FILLS + "    y[0, 0] = 99\n"), "incorrect", "For workload=1, rows=8: y is beyond"),
        (solution(FILLS.replace("z.copy_", "(")[:-1] + ")"), "incorrect", "z is all zeros"),
        (solution(FILLS.replace("weight * f", "wieght * f")), "runtime_error", "sources/parts/kernel.py:2"),
        (solution(FILLS).replace("main.py::", "other.py::"), "invalid", "in none of its sources"),
    ],
    ids=["fills", "bare", "weight of ones", "own tolerance", "unwritten", "raises", "no entry"],
)
def test_a_solution_is_judged_by_its_workloads_own_rules(evaluator, sol, candidate, status, words):
    verdict = evaluator.evaluate(resolve_problem(str(sol)), candidate, CHECK)
    assert verdict.status == status and words in " ".join(verdict.feedback.split()), verdict.feedback


def test_flashinfer_draws_weights_at_random_and_reads_stored_inputs(evaluator, flashinfer, tmp_path):
    assert find_problem_set(tmp_path / "set") == {"flashinfer-scale": flashinfer}
    problem = resolve_problem(str(flashinfer))
    assert evaluator.evaluate(problem, solution(FILLS), CHECK).status == "correct"
    assert evaluator.evaluate(problem, solution(FILLS.replace("* weight ", "")), CHECK).status == "incorrect"


def test_check_writes_traces_and_the_score(command, sol, write, tmp_path):
    times = {"rows-4": {"baseline_ms": 1e6, "sol_ms": 1e-9}, "rows-8": {"baseline_ms": 2e-9, "sol_ms": 1e-9}}
    flags = [
        "--device",
        "cpu",
        "--json",
        "--trace",
        "out/t.jsonl",
        "--score-times",
        write("times.json", json.dumps(times)),
    ]
    sources = [solution(FILLS), solution(FILLS + "    y[0, 0] = 99\n")]
    results = [json.loads(command("check", sol, write("s.json", x), *flags).communicate()[0]) for x in sources]
    assert [each["sol_score"] for each in results] == [pytest.approx(0.5, abs=1e-3), 0]
    traces = [json.loads(line) for line in (tmp_path / "out/t.jsonl").read_text().splitlines()]
    summary = [(each["solution"], each["workload"]["uuid"], each["evaluation"]["status"]) for each in traces]
    assert summary == [
        ("mine", "rows-4", "PASSED"),
        ("mine", "rows-8", "PASSED"),
        ("mine", "rows-8", "INCORRECT_NUMERICAL"),
    ]
    assert (
        traces[0]["evaluation"]["performance"]["latency_ms"]
        == results[0]["cases"][0]["times"]["candidate"]["median_us"] / 1e3
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("{", "workload.jsonl, line 2: it is not"),
        (json.dumps(workload(1) | {"axes": {}}), "line 2: it gives no value to the axis rows"),
        (json.dumps(workload(-1)), "line 2: axes.rows"),
        (json.dumps(workload(1, inputs={"x": {"type": "safetensors", "path": "../a.safetensors"}})), "is missing"),
    ],
)
def test_a_faulty_workload_is_named_by_its_line(sol, write, line, words):
    write("a.safetensors", "")
    write("sol/workload.jsonl", f"{json.dumps(workload(2))}\n{line}\n")
    with pytest.raises(ProblemError, match=words):
        resolve_problem(str(sol))


@given(st.integers(1, 999), st.integers(1, 99), st.text("an+*/(9. _", max_size=12))
def test_an_axis_is_arithmetic_and_nothing_else(a, n, noise):
    assert size_of("(a + n - 1) // n * n", {"a": a, "n": n}) == -(-a // n) * n
    try:
        assert size_of(noise, {"a": a, "n": n}) >= 0
    except ValueError as error:
        assert "is not a size" in str(error)
