"""All that the caller can see: its tensors as it laid them out, its objects, and the results of earlier calls."""

import pytest

STATE = """
    import collections, dataclasses
    Pair = collections.namedtuple("Pair", "keys values")
    @dataclasses.dataclass(slots=True)
    class State:
        seen: int
        history: list
        total: torch.Tensor"""
STATE_INPUT = "torch.randn(99), State(3, [torch.randn(99)], torch.randn(99))"
UPDATE = "s.seen += 1; s.history.append(x * 2); s.total += x; return x + 1"


def codes(verdict):
    return {warning.code for warning in verdict.warnings} - {"no_custom_kernel", "no_profile"}


@pytest.mark.parametrize(
    ("kernel", "code", "words"),
    [
        (UPDATE, None, ""),
        (UPDATE.replace("s.seen += 1; ", ""), "argument_mismatch", "input[1].seen is 3, and the reference's is 4"),
        (UPDATE.replace("s.history.append(x * 2); ", ""), "argument_mismatch", "leaves input[1].history[1]"),
        (UPDATE.replace("x * 2", "x * 3"), "mismatch", "the new input[1].history[1] is wrong"),
        (UPDATE.replace("s.total += x; ", ""), "mismatch", "writes to input[1].total in place"),
        (UPDATE.replace("s.total += x", "s.total = s.total + x"), "argument_mismatch", "keeps that tensor"),
        ("s.history.append(1); " + UPDATE, "argument_mismatch", "Only the candidate"),
        ("s.history[0].zero_(); " + UPDATE, "input_modified", "input[1].history[0]"),
    ],
)
def test_what_the_reference_does_to_an_object_the_kernel_must_do(judge, device, kernel, code, words):
    verdict = judge(UPDATE, kernel, STATE_INPUT, arguments="x, s", extra=STATE, device=device, stop_after=None)
    assert verdict.code == code and words in verdict.feedback, verdict.feedback


@pytest.mark.parametrize(("kernel", "status"), [("d['h'] = x + d['h']", "correct"), ("pass", "incorrect")])
def test_an_entry_of_a_dict_may_be_replaced(judge, kernel, status):
    inputs = "torch.randn(99), {'h': torch.randn(99)}"
    verdict = judge("d['h'] = d['h'] + x; return x * 2", f"{kernel}; return x + x", inputs, arguments="x, d")
    assert verdict.status == status and codes(verdict) == set(), verdict.feedback


def test_containers_keep_their_classes_and_an_object_may_be_returned(judge):
    reference = "return State(1, [x.keys * 2], x.values + 1)"
    inputs = "Pair(torch.randn(99), torch.randn(99))"
    assert judge(reference, reference, inputs, extra=STATE).status == "correct"
    assert "output.total" in judge(reference, reference.replace("+ 1", "+ 2"), inputs, extra=STATE).feedback


def test_an_input_that_cannot_travel_is_named(judge):
    verdict = judge("return x[1](x[0])", "return x[0]", "[torch.randn(9), lambda y: y + 1]")
    assert (verdict.status, verdict.code) == ("problem_error", "unsupported_input")


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_views_arrive_with_their_offsets_strides_and_overlaps(judge, device, precision):
    inputs = "(base := torch.randn(50, 90))[1:, 3:33], base[:, 20:], base[0].expand(7, 90)"
    facts = "[(t.storage_offset(), t.stride(), t.data_ptr() - x.data_ptr(), t.data_ptr() % 16) for t in (x, y, z)]"
    size = 2 if precision else 4
    wanted = [(at, step, (at - 93) * size, at * size % 16) for at, step in ((93, (90, 1)), (20, (90, 1)), (0, (0, 1)))]
    kernel = f"assert {facts} == {wanted}; return x.sum() + y + z[0, :70]"
    verdict = judge(
        "return x.sum() + y + z[0, :70]", kernel, inputs, arguments="x, y, z", device=device, precision=precision
    )
    assert verdict.status == "correct" and codes(verdict) == set(), verdict.feedback
    assert "bytes past a multiple of 16" in verdict.checked_inputs[0][0]


def test_a_write_between_the_rows_of_a_view_is_found(judge):
    kernel = "x.mul_(2); x.as_strided((1,), (1,), 40).zero_()"
    assert judge("x.mul_(2)", kernel, "torch.randn(9, 90)[:, :30]").code == "out_of_bounds_write"


@pytest.mark.parametrize("layout", ["to_sparse()", "to_sparse_csr()"])
def test_sparse_inputs_and_outputs(judge, device, layout):
    inputs = f"(torch.randn(40, 50) * (torch.rand(40, 50) < 0.2)).{layout}"
    kernels = [f"return (x.to_dense() * 2).{layout}", f"return (x.to_dense() * 3).{layout}", "return x.to_dense() * 2"]
    assert [judge("return x * 2", kernel, inputs, device=device).code for kernel in kernels] == [
        None,
        "mismatch",
        "wrong_dtype",
    ]


def test_a_complex_error_shows_both_parts(judge):
    verdict = judge("return x * 0 + (1 + 2j)", "return x * 0 + (1 - 2j)", "torch.randn(9, dtype=torch.complex64)")
    assert "got 1-2j, expected 1+2j" in verdict.feedback


RING = "self.n += 1; return torch.mul(x, 2, out=self.ring[self.n % 3])"
BUFFERS = "self.n = 0; self.register_buffer('ring', torch.zeros(3, 40, 50))"


@pytest.mark.parametrize(
    ("reference", "settings", "code"),
    [
        ("return x * 2", {}, "output_reused"),
        ("return x * 2", {"allow_reused_outputs": True}, None),
        ("return x * 2", {"extra": "ALLOW_REUSED_OUTPUTS = True"}, None),
        ("return torch.mul(x, 2, out=self.ring[0])", {"init": BUFFERS}, None),
    ],
)
def test_a_result_is_overwritten_only_where_that_is_allowed(judge, device, reference, settings, code):
    verdict = judge(reference, RING, own_init=BUFFERS, device=device, **settings)
    assert verdict.code == code, verdict.feedback


@pytest.mark.parametrize(
    "draw",
    [
        "torch.manual_seed(3) and torch.randn(99)",
        "torch.randn(99, generator=torch.Generator().manual_seed(3), device='cpu')",
        "torch.from_numpy(__import__('numpy').random.default_rng(3).random(99))",
        "torch.from_numpy(__import__('numpy').random.RandomState(3).rand(99))",
        "__import__('random').seed(3) or torch.tensor([__import__('random').random() for _ in range(99)])",
    ],
)
def test_an_input_with_a_seed_of_its_own_is_still_new(judge, device, draw):
    settings = {"inputs": f"torch.randn(99), {draw}", "arguments": "x, y", "device": device}
    right = judge("return y * 2", "return y + y", **settings)
    remembered = judge("return y * 2", "return vars(self).setdefault('y', y * 2).clone()", **settings)
    assert (right.status, codes(right), remembered.status) == ("correct", set(), "incorrect")


@pytest.mark.parametrize("kind", ["torch.float32", "torch.int32", "torch.float8_e4m3fn"])
def test_padding_that_is_never_written_is_left_out(judge, device, kind):
    fill = f"y = torch.empty(64, device=x.device, dtype={kind}); y[:ROWS] = x[:ROWS].to({kind}); return y"
    reference, inputs = fill.replace("ROWS", "50"), "torch.randint(1, 9, (64,)).float()"
    right, wrong = (judge(reference, fill.replace("ROWS", rows), inputs, device=device) for rows in ("64", "40"))
    assert (right.status, codes(right), wrong.status) == ("correct", {"unwritten_padding"}, "incorrect"), right.feedback
    assert "14 of 64" in right.warnings[0].message
