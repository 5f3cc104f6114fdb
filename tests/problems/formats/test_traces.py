"""SOL-ExecBench's and flashinfer-bench's files, in small sets of our own, with the real judge."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernelloop.cli.actions.traces import append_traces
from kernelloop.problems.formats.traces.schema import size_of
from kernelloop.problems.source.catalog import resolve_problem
from kernelloop.problems.source.problem_sets import find_problem_set
from kernelloop.runtime.tensors.compare import form_fault
from kernelloop.sandbox.options import Options
from kernelloop.sandbox.verdict import Verdict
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


def test_stored_inputs_may_lie_in_the_folder_that_the_environment_names(flashinfer, tmp_path, monkeypatch):
    digest = resolve_problem(str(flashinfer)).digest
    (tmp_path / "data").mkdir()
    (tmp_path / "set/blob").rename(tmp_path / "data/blob")
    with pytest.raises(ProblemError, match="FLASHINFER_TRACE_DIR"):
        resolve_problem(str(flashinfer))
    monkeypatch.setenv("FLASHINFER_TRACE_DIR", str(tmp_path / "data"))
    assert resolve_problem(str(flashinfer)).digest == digest


def floats(*shape):
    return {"shape": list(shape) or None, "dtype": "float32"}


@pytest.fixture
def define(write):
    """A problem of one definition, saved with its keys sorted."""

    def define(workloads, *, is_flashinfer=False, **definition):
        definition = {"name": "sample", "axes": {"n": {"type": "var"}}} | definition
        lines = "\n".join(json.dumps({"uuid": str(at), "inputs": {}} | each) for at, each in enumerate(workloads))
        write("set/workloads/misc/d.jsonl" if is_flashinfer else "sol/workload.jsonl", lines)
        name = "set/definitions/misc/d.json" if is_flashinfer else "sol/definition.json"
        path = write(name, json.dumps(definition, sort_keys=True))
        return resolve_problem(str(path if is_flashinfer else path.parent))

    return define


def test_sorted_keys_swap_neither_inputs_nor_outputs_nor_axes(evaluator, define):
    problem = define(
        [{"axes": {"n": 8}}],
        axes={"n": {"type": "var"}, "m": {"type": "expr", "expression": "2 * n"}}
        | {"k": {"type": "expr", "expression": "m + 1"}},
        inputs={"x": floats("k", "n"), "shift": floats("n")},
        outputs={"total": floats("n"), "moved": floats("k", "n")},
        reference="def run(x, shift):\n    moved = x - shift\n    total = x.sum(0)\n    return total.float(), moved\n",
    )
    fills = "def run(x, shift, total, moved):\n    total.copy_(x.sum(0))\n    moved.copy_(x - shift)\n"
    verdict = evaluator.evaluate(problem, fills, CHECK)
    assert verdict.status == "correct" and "[17, 8]" in verdict.checked_inputs[0][0], verdict.feedback


@pytest.mark.parametrize("parameters", ["x, offset", "x", "a, b, c"])
def test_inputs_that_cannot_be_matched_to_the_reference_are_refused(define, parameters):
    with pytest.raises(ProblemError, match=f"run\\({parameters}\\), and its inputs are shift, x"):
        define(
            [{"axes": {"n": 8}}],
            inputs={"x": floats("n"), "shift": floats("n")},
            outputs={"y": floats("n")},
            reference=f"def run({parameters}): ...",
        )


@pytest.mark.parametrize("source", ["scalar", "custom"])
def test_workloads_that_differ_only_in_a_scalar_get_their_own_outputs(evaluator, define, source):
    problem = define(
        [{"axes": {"n": n}, "inputs": {"count": {"type": source, "value": n}}} for n in (8, 16)],
        inputs={"x": floats(32), "count": {"shape": None, "dtype": "int32"}},
        outputs={"y": floats("n")},
        reference="def run(x, count):\n    return x[:count] * 2\ndef draw(axes, _):\n    return {'count': axes['n']}\n",
        custom_inputs_entrypoint="draw",
    )
    verdict = evaluator.evaluate(problem, "def run(x, count, y):\n    y.copy_(x[:count] * 2)\n", CHECK)
    assert verdict.status == "correct", verdict.feedback


INDEXER = """
import torch
def run(q_index_fp8, k_index_cache_fp8, weights, seq_lens, block_table):
    pages = k_index_cache_fp8.view(torch.uint8).flatten(1)
    keys = pages[:, :128].contiguous().view(torch.float8_e4m3fn).float().reshape(-1, 16)
    keys = keys * pages[:, 128:].contiguous().view(torch.float32).reshape(-1, 1)
    chosen = torch.full((2, 6), -1, dtype=torch.int32)
    for row in range(2):
        tokens = (block_table[row, :, None] * 8 + torch.arange(8)).flatten()[: seq_lens[row]]
        scores = weights[row] @ (q_index_fp8[row].float() @ keys[tokens].T).relu()
        best = tokens[scores.topk(min(6, len(tokens))).indices]
        chosen[row, : len(best)] = best
    return chosen
"""


def test_an_indexer_is_judged_by_the_scores_of_the_tokens_that_it_chooses(evaluator, define, write):
    tables = {"seq_lens": torch.tensor([21, 4]), "block_table": torch.tensor([[900, 700, 800], [600, 0, 0]])}
    save_file({name: x.int() for name, x in tables.items()}, write("set/blob/t.safetensors", ""))
    stored = {name: {"type": "safetensors", "path": "blob/t.safetensors", "tensor_key": name} for name in tables}
    problem = define(
        [{"axes": {"n": 2}, "inputs": stored}],
        is_flashinfer=True,
        name="dsa_topk_indexer_fp8_small",
        inputs={
            "q_index_fp8": {"shape": ["n", 4, 16], "dtype": "float8_e4m3fn"},
            "k_index_cache_fp8": {"shape": [1000, 8, 1, 20], "dtype": "int8"},
            "weights": floats("n", 4),
            "seq_lens": {"shape": ["n"], "dtype": "int32"},
            "block_table": {"shape": ["n", 3], "dtype": "int32"},
        },
        outputs={"topk_indices": {"shape": ["n", 6], "dtype": "int32"}},
        reference=INDEXER,
    )
    for right, changed, words in [
        ("return chosen", "return chosen.flip(1)", "Correct"),
        ("] = best", "] = best + 40", "not one of that sequence's tokens"),
        ("] = best", "] = best[0]", "twice"),
        ("min(6,", "min(5,", "another number of tokens"),
        ("scores.topk", "scores.neg().topk", "chooses other tokens"),
    ]:
        assert words in evaluator.evaluate(problem, INDEXER.replace(right, changed), CHECK).feedback


@pytest.mark.parametrize(
    ("name", "result", "status"),
    [
        ("dsa_sparse_attention_h16_ckv512_kpe64_topk2048_ps64", "x * 2", "correct"),
        ("dsa_sparse_attention_h16_ckv512_kpe64_topk2048_ps64", "x * 2, x", "incorrect"),
        ("other_attention", "x * 2", "runtime_error"),
    ],
)
def test_only_two_definitions_may_leave_out_lse(evaluator, define, name, result, status):
    problem = define(
        [{"axes": {"n": 64}}],
        is_flashinfer=True,
        name=name,
        inputs={"x": floats("n")},
        outputs={"output": floats("n"), "lse": floats("n")},
        reference="def run(x):\n    output, lse = x * 2, x + 1\n    return output, lse\n",
    )
    assert evaluator.evaluate(problem, f"def run(x):\n    return {result}\n", CHECK).status == status


def test_imaginary_parts_are_compared(evaluator, define):
    right = "import torch\ndef run(x):\n    return torch.complex(x, x)\n"
    specs = {"inputs": {"x": floats("n")}, "outputs": {"y": floats("n") | {"dtype": "complex64"}}}
    problem = define([{"axes": {"n": 64}}], reference=right, **specs)
    verdicts = [evaluator.evaluate(problem, each, CHECK) for each in (right, right.replace("x, x", "x, -x"))]
    assert [each.status for each in verdicts] == ["correct", "incorrect"]


def test_flashinfer_passes_no_infinity(evaluator, define):
    masked = "def run(x):\n    return x.masked_fill(x < 0, -float('inf'))\n"
    specs = {"inputs": {"x": floats("n")}, "outputs": {"y": floats("n")}}
    verdict = evaluator.evaluate(
        define([{"axes": {"n": 64}}], is_flashinfer=True, reference=masked, **specs), masked, CHECK
    )
    assert verdict.status == "problem_error" and "not finite in the reference itself" in verdict.feedback


def test_check_writes_traces_and_the_score(cli, sol, write, tmp_path):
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
    results = [json.loads(cli("check", sol, write("s.json", x), *flags).stdout) for x in sources]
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
    ("got", "status"), [(torch.ones(3), "INCORRECT_SHAPE"), (torch.ones(2).half(), "INCORRECT_DTYPE")]
)
def test_a_trace_names_a_wrong_form_under_our_comparison(sol, tmp_path, got, status):
    fault = form_fault({"output": got}, {"output": torch.ones(2)})
    verdict = Verdict(status="incorrect", code=fault.code, feedback=f"For workload=0: {fault.message}")
    append_traces(tmp_path / "t.jsonl", resolve_problem(str(sol)), FILLS, "mine", verdict)
    assert json.loads((tmp_path / "t.jsonl").read_text())["evaluation"]["status"] == status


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
