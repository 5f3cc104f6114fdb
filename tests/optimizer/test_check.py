"""The whole-model check, from both sides."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernelloop.optimizer.workload.check import WholeModelCheck
from kernelloop.optimizer.workload.distances import Distance
from kernelloop.optimizer.workload.loaded import LoadedWorkload
from kernelloop.optimizer.workload.survey import take_survey
from kernelloop.optimizer.workload.transcript import Transcriber, transcript_of
from torch import nn


class Checked:
    def __init__(self, model, run):
        self.model, self._run = model, run
        self._transcriber = Transcriber(model, [""])
        self.check = WholeModelCheck(model, torch.device("cpu"), self.transcribe)

    @torch.no_grad()
    def transcribe(self, seed, around=None, replace=None):
        torch.manual_seed(seed)
        with self._transcriber.recording(around, replace) as calls:
            return transcript_of(calls, self._run(self.model))

    def agreement(self, other, seed, run=None):
        got = Checked(other, run or self._run).transcribe(seed)
        return self.check.compare(got, self.transcribe(seed), seed)


class Widened(nn.Module):
    """The same model, with no rounding inside."""

    def __init__(self, model):
        super().__init__()
        self.dtype, self.inner = next(model.parameters()).dtype, copy.deepcopy(model).double()

    def forward(self, x):
        return self.inner(x.double() if x.is_floating_point() else x).to(self.dtype)


def layers(dtype):
    parts = [layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU())]
    return nn.Sequential(*parts).to(dtype)


@pytest.mark.parametrize(("dtype", "fault"), [(torch.float32, 3e-3), (torch.float16, 0.03), (torch.bfloat16, 0.2)])
@pytest.mark.parametrize("seed", range(3))
def test_other_rounding_passes_and_a_fault_in_one_layer_does_not(dtype, fault, seed):
    def run(model):
        logits = model(torch.randn(24, 64).to(dtype)) + torch.randn(24, 64).to(dtype) / 8
        return {"logits": logits, "count": 24, "array": logits.float().numpy(), "name": "a"}

    torch.manual_seed(seed)
    plain = layers(dtype)
    precise, faulty, same = Widened(plain), copy.deepcopy(plain), copy.deepcopy(plain)
    faulty[4].weight.data[:8] *= 1 + fault
    checked = Checked(plain, run)
    for number in range(4):  # The later ones may do without the truth.
        assert checked.agreement(copy.deepcopy(precise), number).passes
        assert "of model() is off" in checked.agreement(copy.deepcopy(faulty), number).fault
    changes = [
        (lambda found: {"count": 25}, "is off"),
        (lambda found: {"more": 1}, "The candidate returns"),
        (lambda found: {"name": "b"}, "a plain value differs"),
        (lambda found: {"logits": found["logits"][:1]}, "Wrong shape"),
        (lambda found: {"array": found["array"] * 1.01}, "['array'] of run(model) is off"),
        (lambda found: {"logits": found["logits"].index_fill(0, torch.tensor(3), torch.nan)}, "is off"),
    ]
    for change, words in changes:
        changed = checked.agreement(copy.deepcopy(same), seed, lambda x, change=change: (y := run(x)) | change(y))
        assert words in changed.fault


class PaddedAttention(nn.Module):
    """The last queries see no key. Their scores are lost in the sum with the mask, but not in the truth."""

    def __init__(self, fill):
        super().__init__()
        self.fill, self.qkv, self.out = fill, nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        query, key, value = self.qkv(x).chunk(3, -1)
        is_padding = torch.arange(len(x)) >= 56
        mask = (is_padding | is_padding[:, None]).to(x.dtype) * self.fill
        return x + self.out((query @ key.T + mask).softmax(-1) @ value)


@pytest.mark.parametrize(("dtype", "fill", "fault"), [(torch.float32, -1e9, 0.01), (torch.bfloat16, -1e4, 0.15)])
@pytest.mark.parametrize("seed", range(3))
def test_rows_that_eager_gets_far_wrong_excuse_no_fault_in_the_others(dtype, fill, fault, seed):
    torch.manual_seed(seed)
    plain = PaddedAttention(fill).to(dtype)
    precise, faulty, same = Widened(plain), copy.deepcopy(plain), copy.deepcopy(plain)
    faulty.out.weight.data *= 1 + fault
    checked = Checked(plain, lambda model: model(torch.randn(64, 32).to(dtype)))
    for number in range(4):
        assert all(checked.agreement(copy.deepcopy(right), number).passes for right in (precise, same))
        assert "in most elements" in checked.agreement(copy.deepcopy(faulty), number).fault


class Loss(nn.Module):
    """One number in fp32, from work in bf16. With another `order`, its sums round otherwise."""

    def __init__(self, inner, order, factor=1.0):
        super().__init__()
        self.inner, self.order, self.factor = copy.deepcopy(inner), order, factor

    def forward(self, x):
        parts = (self.inner.weight.split(self.order, 1), x.split(self.order, 1))
        return self.factor * sum(own @ weight.T for weight, own in zip(*parts, strict=True)).float().exp().mean()


def test_a_loss_that_eager_gets_right_by_luck_does_not_fail_a_right_model():
    torch.manual_seed(0)
    inner = nn.Linear(64, 16).bfloat16()
    for seed in range(0, 400, 10):
        checked = Checked(Loss(inner, 32), lambda model: model(torch.randn(4, 64).bfloat16()))
        assert checked.agreement(Loss(inner, 40), seed).passes
        assert checked.agreement(Loss(inner, 40, 1.02), seed).fault


def greedy(model):
    tokens, logits = torch.randint(64, (4,)), []
    for _ in range(60):
        logits.append(model(tokens))
        tokens = (logits[-1].argmax(-1) + torch.randint(64, (4,))) % 64
    return tokens, logits


@pytest.mark.slow
def test_a_flipped_token_neither_fails_a_right_model_nor_widens_the_bound():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Embedding(64, 64), layers(torch.float32), nn.Linear(64, 4096)).bfloat16()
    precise, small = Widened(plain), copy.deepcopy(plain)
    small[2].weight.data *= 0.9
    checked, flips = Checked(plain, greedy), 0
    for seed in range(4):
        ours, own = Checked(copy.deepcopy(precise), greedy).transcribe(seed), checked.transcribe(seed)
        flips += not ours[-1].outputs["output[0]"].equal(own[-1].outputs["output[0]"])
        found = checked.check.compare(ours, own, seed, thorough=True)
        assert found.passes and found.error < found.bound < 0.05
        assert checked.agreement(copy.deepcopy(small), seed).fault
    assert flips


class Cancelling(nn.Module):
    """With a large `offset`, rounding is all that is left of its input."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(64, dtype=torch.bfloat16))

    def forward(self, x, offset):
        return ((x + offset) - offset) * self.gain


class Routed(nn.Module):
    """One of three experts for each row, by its first three numbers."""

    def __init__(self, choose):
        super().__init__()
        self.experts, self.choose = nn.Parameter(torch.randn(3, 64, 64) / 8), choose
        self.register_buffer("tilt", torch.zeros(3))

    def forward(self, x):
        return (x[:, None] @ self.experts[self.choose((x[:, :3] * 1.7).float() + self.tilt)])[:, 0]


CHOICES = {
    "topk": lambda scores: scores.topk(1).indices[:, 0],
    "argmax of a column": lambda scores: scores.T.argmax(0),
    "min": lambda scores: (-scores).min(1).indices,
}


@pytest.mark.parametrize("choose", CHOICES.values(), ids=CHOICES)
def test_a_near_tie_may_go_either_way_and_excuses_nothing_else(choose):
    def with_gap(gap):
        def run(model):
            inputs = torch.randn(5, 8, 64)
            inputs[:, :, :3] = torch.tensor([2.0, 1.0, 0.5]) + torch.rand(5, 8, 3) / 4
            inputs[1, 3, :3] = inputs[3, 0, :3] = torch.tensor([1.0, 1.0 - gap, 0.0])
            return [model(each) for each in inputs.bfloat16()]

        return Checked(copy.deepcopy(plain), run)

    def tilted(by, weights=1.0):
        (other := copy.deepcopy(plain)).tilt[1] = by
        other.experts.data *= weights
        return other

    torch.manual_seed(0)
    plain = Routed(choose).bfloat16()
    assert with_gap(2**-8).agreement(tilted(0.02), 0).passes
    assert "is off" in with_gap(2**-8).agreement(tilted(0.02, weights=1.03), 0).fault
    assert with_gap(2**-4).agreement(tilted(0.02), 0).passes
    assert "is off" in with_gap(2**-4).agreement(tilted(0.2), 0).fault


def test_a_plan_whose_tie_is_excused_gets_no_room_from_eagers_own_flip():
    def run(model):
        inputs = torch.randn(260, 64)
        inputs[:, :3] = torch.tensor([2.0, 1.0, 0.5]) + torch.rand(260, 3) / 4
        inputs[0, :3] = torch.tensor([1.21875, 0.0, 1.2265625])  # These two round to one score, and the first wins.
        inputs[-1, :3] = torch.tensor([1.0, 1.0 - 2**-8, 0.0])
        return [model(each) for each in inputs.bfloat16().split(256)]

    torch.manual_seed(0)
    plain = Routed(CHOICES["argmax of a column"]).bfloat16()
    (other := copy.deepcopy(plain)).tilt[1:] = 0.02
    assert Checked(copy.deepcopy(plain), run).agreement(copy.deepcopy(other), 0).passes
    other.experts.data *= 1.05
    assert "is off" in Checked(plain, run).agreement(other, 0).fault


def test_a_near_tie_that_decides_a_shape_leaves_a_fault_a_fault():
    class Cutting(nn.Linear):
        def forward(self, x):
            return super().forward(x)[: 4 + (x[0, :2] * 1.7).argmax()]

    def run(model):
        inputs = torch.randn(8, 64)
        inputs[0, :2] = torch.tensor([1.0, 1.0 - 2**-8])
        return model(inputs.bfloat16())

    (faulty := copy.deepcopy(plain := Cutting(64, 64).bfloat16())).weight.data *= 1.1
    assert "is off" in Checked(plain, run).agreement(faulty, 0).fault


def test_calls_under_a_transform_are_judged_by_what_the_run_makes_of_them():
    def run(model):
        return torch.vmap(torch.func.jacrev(model))(torch.randn(4, 64))

    (faulty := copy.deepcopy(plain := layers(torch.float32)))[0].weight.data *= 1.1
    checked = Checked(copy.deepcopy(plain), run)
    assert checked.agreement(plain, 0).passes and "run(model) is off" in checked.agreement(faulty, 0).fault


def test_the_truth_of_a_model_that_clamps_at_the_least_number_of_its_type():
    class Clamping(nn.Linear):
        def forward(self, x):
            return torch.max(y := super().forward(x), torch.full((), torch.finfo(y.dtype).min))

    plain = Clamping(8, 8)
    assert Checked(copy.deepcopy(plain), lambda model: model(torch.randn(4, 8))).agreement(plain, 0).passes


def test_a_bound_that_zeros_would_meet_cannot_tell_and_no_later_seed_inherits_a_wide_one():
    offsets = {0: 400, 1: 16, 2: 0, 3: 0}

    def run(model):
        return model(torch.randn(24, 64).bfloat16(), offsets[torch.initial_seed()])

    checked, small = Checked(Cancelling(), run), Cancelling()
    small.gain.data *= 0.95
    hopeless, wide = (checked.agreement(Cancelling(), seed) for seed in (0, 1))
    assert "zeros would meet" in hopeless.cannot_tell and not hopeless.passes
    assert wide.passes and wide.bound > 0.05
    assert all(checked.agreement(copy.deepcopy(small), seed).fault for seed in (2, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_truth_keeps_the_models_draws_and_leaves_it_as_it_was(dtype):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.lstm = nn.BatchNorm1d(24).eval(), nn.LSTM(64, 64)

        def forward(self, x):
            return nn.functional.dropout(self.lstm(self.norm(x.mul_(2)) + torch.randn_like(x))[0], 0.3)

    def run(model):
        return model(x := torch.randn(8, 24, 64).to(dtype)), x

    plain = Recurrent().to(dtype)
    other, before = copy.deepcopy(plain), copy.deepcopy(plain.state_dict())
    found = Checked(plain, run).agreement(other, 0)
    assert found.passes and 0 < found.error < found.bound < 0.05
    torch.testing.assert_close(plain.state_dict(), before, rtol=0, atol=0)


@given(st.integers(0, 2**31), st.floats(1e-3, 1e3), st.floats(0, 2))
def test_a_distance_is_relative_and_fill_values_do_not_hide_it(seed, scale, factor):
    truth = torch.randn(512, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) * scale
    masked = [torch.cat([each, torch.full((4,), fill)]) for each in (truth * factor, truth) for fill in (-1e9 * scale,)]
    for pair in ((truth * factor, truth), masked):
        assert Distance.of(*pair).typical == pytest.approx(abs(1 - factor), rel=0.02, abs=1e-9)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gpus_dropout_inside_attention_does_not_blur_the_truth(tmp_path, dtype):
    (path := tmp_path / f"dropping_{dtype}.py").write_text(f"""import torch
def get_model():
    return torch.nn.TransformerEncoderLayer(64, 2, 96, activation="gelu", dtype=torch.{dtype})
def run(model):
    output = model(torch.randn(24, 4, 64, device="cuda", dtype=torch.{dtype}))
    (loss := (output * torch.randn_like(output)).sum()).backward()
    return loss.detach()
""")
    workload = LoadedWorkload(path, tmp_path, torch.empty(0, device="cuda").device, list, backward=True)
    workload.listen_at([entry.path for entry in take_survey(workload).entries])
    own = workload.transcribe(1)
    found = workload.new_check().compare(own, own, 1, thorough=True)
    assert found.passes and found.error < 0.03, found


def test_a_distance_is_the_same_in_pieces(monkeypatch):
    truth = torch.randn(7, 9, generator=torch.Generator().manual_seed(0)).relu()
    whole = Distance.of(truth.bfloat16(), truth)
    monkeypatch.setattr("kernelloop.optimizer.workload.distances._PIECE", 8)
    assert whole.worst > whole.typical > 0 and Distance.of(truth.bfloat16(), truth) == pytest.approx(whole)


class Attending(nn.Module):
    def __init__(self, attention=None, gain=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.qkv, self.attention, self.gain = nn.Linear(16, 48).bfloat16(), attention, gain

    def forward(self, x, mask):
        attention = self.attention or nn.functional.scaled_dot_product_attention
        return x / 4 + attention(*self.qkv(x).chunk(3, -1), mask) * self.gain


def test_left_padding_does_not_widen_the_bound_and_may_get_zeros(attention_as_cudnns):
    mask = torch.ones(12, 12, dtype=torch.bool).tril() & (torch.arange(12) >= torch.arange(8).view(-1, 1, 1, 1))
    checked = Checked(Attending(), lambda model: model(torch.randn(8, 2, 12, 16).bfloat16(), mask))
    for right in (Attending(), Attending(attention_as_cudnns)):
        assert (found := checked.agreement(right, 1)).passes and found.bound < 0.02
    assert "is off" in checked.agreement(Attending(gain=0.9), 2).fault
