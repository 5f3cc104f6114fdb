"""Matching goes by what a module computes: other names and spellings match, and look-alikes do not."""

import math

import pytest
import torch
import torch.nn.functional as F
from kernelloop.agent.proposers.knobs import read_knobs, set_knobs
from kernelloop.agent.proposers.library_starters import library_starters
from kernelloop.problems.spec import Problem
from torch import nn

WIDTH, HEADS, GROUPS, SIZE = 24, 4, 2, 6


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.g, self.b = formula, nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.zeros(WIDTH))
        self.one, self.two = nn.Linear(WIDTH, 10), nn.Linear(WIDTH, 10, bias=False)
        self.wide, self.columns = nn.Linear(WIDTH, 2 * WIDTH), nn.Parameter(torch.randn(WIDTH, WIDTH) / 5)

    def forward(self, x):
        return self.formula(self, x)


def rows(model, count=3):
    return model(torch.randn(2, count, WIDTH, generator=torch.Generator().manual_seed(count)))


def mean(x):
    return x.mean(-1, keepdim=True)


def gelu_new(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3))))


def halves(m, x):
    up, gate = m.wide(x).chunk(2, -1)
    return x + up * gate * torch.sigmoid(gate)


def in_place(m, x):
    y = x @ m.columns
    y += m.b
    return y.relu_().add_(x)


RMS, LAYER, GATED = {"rms_norm": 1}, {"layer_norm": 1}, {"gated_activation": 1, "linear": 2}
SPELLINGS = {
    "rsqrt": (lambda m, x: x * torch.rsqrt(mean(x.pow(2)) + 1e-5) * m.g, RMS),
    "sum and sqrt": (lambda m, x: m.g * x / ((x * x).sum(-1, keepdim=True) / WIDTH + 1e-6).sqrt(), RMS),
    "one plus": (lambda m, x: (x.double() * (mean(x.double() ** 2) + 1e-6) ** -0.5 * (1 + m.g)).type_as(x), RMS),
    "built in": (lambda m, x: F.rms_norm(x, [WIDTH], m.g, 1e-6), RMS),
    "vector norm": (lambda m, x: x / (x.norm(dim=-1, keepdim=True) ** 2 / WIDTH + 1e-6).sqrt(), RMS),
    "no eps": (lambda m, x: x / mean(x * x).sqrt() * m.g, RMS),
    "no bias": (lambda m, x: F.layer_norm(x, [WIDTH], m.g), LAYER),
    "variance": (lambda m, x: (x - mean(x)) / (x.var(-1, False, True) + 1e-12).sqrt() * m.g + m.b, LAYER),
    "gate second": (lambda m, x: m.one(x) * F.silu(m.two(x)), GATED),
    "gelu by hand": (lambda m, x: gelu_new(m.one(x)) * m.two(x), GATED),
    "halves": (halves, GATED | {"linear": 1}),
    "in place": (in_place, {"activation": 1, "linear": 1}),
    "einsum": (lambda m, x: F.relu(torch.einsum("btd,de->bte", x, m.columns)) ** 2, {"activation": 1, "linear": 1}),
}
LOOK_ALIKES = {
    "eps outside the root": lambda m, x: x / (mean(x * x).sqrt() + 1e-6) * m.g,
    "tiny eps outside the root": lambda m, x: x / (mean(x * x).sqrt() + 1e-12) * m.g,
    "tinier eps outside the root": lambda m, x: x / (mean(x.abs() ** 2).sqrt() + 1e-30) * m.g,
    "eps beside the length": lambda m, x: x / (x.norm(dim=-1, keepdim=True) + 1e-12) * WIDTH**0.5,
    "unbiased variance": lambda m, x: (x - mean(x)) / (x.var(-1, keepdim=True) + 1e-5).sqrt() * m.g,
    "sum for mean": lambda m, x: x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) * m.g,
    "over the tokens": lambda m, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6) * m.g,
    "over two dimensions": lambda m, x: F.layer_norm(x, x.shape[1:]),
    "variance about the mean only": lambda m, x: x * torch.rsqrt(x.var(-1, False, True) + 1e-6) * m.g,
    "clamped": lambda m, x: x * torch.rsqrt(mean(x * x).clamp(min=1e-6)) * m.g,
    "another gelu": lambda m, x: (y := m.one(x)) * torch.sigmoid(1.6 * y) * m.two(x),
    "capped gate": lambda m, x: F.silu(m.one(x).clamp(max=4)) * m.two(x),
    "leaky": lambda m, x: F.leaky_relu(m.one(x), 0.001),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_formula_matches_however_it_is_spelled(match, name):
    formula, counts = SPELLINGS[name]
    found = match(model := Formula(formula), rows)
    assert (found.counts, found.misses) == (counts, {})
    if "Formula" in found.programs:  # torch's own layer norm is one kernel already.
        fused, ran = found.fused("Formula")
        torch.testing.assert_close(rows(fused, 7), rows(model, 7))
        assert len(ran) == 1
    else:
        assert name == "no bias"


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_a_near_miss(match, name):
    found = match(Formula(LOOK_ALIKES[name]), rows)
    assert found.counts.keys() <= {"linear"} and len(found.misses) == 1


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return x / torch.sqrt(x.square().sum(-1, keepdim=True) / x.shape[-1] + 1e-5) * self.gamma


class Stage(nn.Module):
    """A Llama layer with other names, rotated neighbours, attention by hand, and its cache in and out as tensors."""

    def __init__(self, twist=None):
        super().__init__()
        sizes = {"a": GROUPS * SIZE, "b": WIDTH, "c": GROUPS * SIZE, "d": WIDTH, "e": WIDTH, "f": WIDTH, "g": WIDTH}
        self.maps = nn.ModuleDict({name: nn.Linear(WIDTH, size, bias=False) for name, size in sizes.items()})
        self.first, self.second, self.twist = Scale(), Scale(), twist

    def forward(self, x, angles, past):
        def turned(heads):
            even, odd, (cos, sin) = heads[..., ::2], heads[..., 1::2], angles
            odd = -odd if self.twist == "mirrored" else odd
            return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)

        y, maps = self.first(x), self.maps
        v, q, k = (maps[name](y).unflatten(-1, (-1, SIZE)).transpose(1, 2) for name in "abc")
        keys, values = torch.cat([past[0], turned(k)], 2), torch.cat([past[1], v], 2)
        shared = [each.repeat_interleave(HEADS // GROUPS, 1) for each in (keys, values)]
        scores = torch.einsum("bhtd,bhsd->bhts", turned(q), shared[0]) / math.sqrt(SIZE)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        weights = weights / (weights.sum(-1, keepdim=True) + (self.twist == "a sink"))
        x = maps["d"](torch.einsum("bhts,bhsd->bthd", weights, shared[1]).flatten(2)) + x
        gate = maps["f"](y := self.second(x))
        return (keys, values), x + maps["g"](maps["e"](y) * (gate / (1 + torch.exp(-gate))))


def step(model, batch=2, length=5):
    generator = torch.Generator().manual_seed(length)
    x, angles = torch.randn(batch, 1, WIDTH, generator=generator), torch.randn(SIZE // 2, generator=generator)
    return model(
        x, (angles.cos(), angles.sin()), torch.randn(2, batch, GROUPS, length, SIZE, generator=generator).unbind()
    )


def test_a_hand_written_layer_matches_as_transformers_llama_does(match):
    found = match(model := Stage(), step)
    assert found.counts == {"decode_attention": 1, "gated_activation": 1, "linear": 7, "rms_norm": 2}
    fused, ran = found.fused("Stage")
    torch.testing.assert_close(step(fused, 3, 11), step(model, 3, 11))
    assert ran == ["linear", "attention", "linear", "linear", "linear"]


@pytest.mark.parametrize("before", [None, (None, None)])
def test_a_cache_may_be_stored_as_a_tuple(match, before):
    class Storing(Stage):
        def forward(self, x, angles, past, store):
            store["present"], x = super().forward(x, angles, past)
            return x

    def stored(model, *sizes):
        store = {} if before is None else {"present": before}
        return step(lambda *args: model(*args, store), *sizes), store

    fused, ran = match(model := Storing(), stored).fused("Storing")
    torch.testing.assert_close(stored(fused, 3, 11), stored(model, 3, 11))
    assert "attention" in ran


@pytest.mark.parametrize(("twist", "reason"), [("mirrored", "rotary embedding"), ("a sink", "softmax")])
def test_other_attention_is_refused_with_its_reason(match, twist, reason):
    found = match(Stage(twist), step)
    assert "decode_attention" not in found.counts and reason in found.misses["attention", "Stage"]


class Buffered(nn.Module):
    """Keeps its cache in buffers, and makes its mask and its rotary tables from the position."""

    def __init__(self, tables, mask, place=lambda position: position):
        super().__init__()
        self.place = place
        self.qkv, self.out, self.tables, self.mask = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), tables, mask
        angles = torch.arange(16)[:, None] * (rates := torch.rand(SIZE // 2))
        held = {"rates": rates, "cos": angles.cos(), "sin": angles.sin(), "causal": torch.ones(16, 16).tril().bool()}
        for name, tensor in (held | {name: torch.zeros(2, HEADS, 16, SIZE) for name in ("keys", "values")}).items():
            self.register_buffer(name, tensor)

    def turned(self, heads, position):
        (cos, sin), (low, high) = self.tables(self, position), heads.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    def forward(self, x, position):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, SIZE)).permute(2, 0, 3, 1, 4)
        place = self.place(position)
        self.keys[:, :, place], self.values[:, :, place] = self.turned(k, position), v
        y = F.scaled_dot_product_attention(self.turned(q, position), self.keys, self.values, self.mask(self, position))
        return x + self.out(y.transpose(1, 2).flatten(2))


TABLES = {
    "looked up": lambda m, at: (m.cos[at][None, None], m.sin[at][None, None]),
    "computed": lambda m, at: ((angles := at[:, None].float() * m.rates).cos(), angles.sin()),
}
MASKS = {
    "compared": lambda m, at: torch.arange(16, device=at.device) <= at[:, None],
    "looked up": lambda m, at: m.causal[None, None, at],
    "added, with a window": lambda m, at: torch.where((at[:, None] - torch.arange(16)) // 3 == 0, 0.0, -torch.inf),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("tables", TABLES.values(), ids=TABLES)
def test_a_mask_and_rotary_tables_may_be_made_from_the_position(match, tables, mask):
    def steps(model, count=3):
        inputs = torch.randn(count, 2, 1, WIDTH, generator=torch.Generator().manual_seed(count))
        return [model(x, torch.tensor([at])) for at, x in enumerate(inputs)]

    found = match(model := Buffered(tables, mask), steps)
    assert (found.counts, found.misses) == ({"decode_attention": 1, "linear": 2}, {})
    fused, ran = found.fused("Buffered")
    torch.testing.assert_close(steps(fused, 9), steps(model, 9))
    assert ran == ["linear", "attention", "linear"] * 9


@pytest.mark.parametrize(
    "place", [lambda at: at % 16, lambda at: at.clamp(max=15), lambda at: at.clamp(min=1), lambda at: at & 15]
)
def test_a_ring_buffer_or_a_clamped_position_is_a_near_miss(match, place):
    model = Buffered(TABLES["computed"], MASKS["compared"], place)
    found = match(model, lambda model: model(torch.ones(2, 1, WIDTH), torch.tensor([2])))
    assert "decode_attention" not in found.counts and "ring buffer" in found.misses["attention", "Buffered"]


@pytest.mark.parametrize(
    ("move", "is_plain"),
    [
        (lambda at, by: at.add_(1), True),
        (lambda at, by: at.copy_(at + 1), True),
        (lambda at, by: at.copy_((at + 1) % 16), False),
        (lambda at, by: at.copy_((at + 1).clamp(max=15)), False),
        (lambda at, by: at.add_(by), False),
    ],
)
def test_a_position_is_counted_only_if_it_always_moves_by_one(match, move, is_plain):
    class Counting(Buffered):
        def forward(self, x, position, by):
            return (super().forward(x, position), move(position, by))[0]

    model = Counting(lambda m, at: (m.cos[0], m.sin[0]), lambda m, at: None)
    model.turned = lambda heads, position: heads
    found = match(model, lambda model: model(torch.ones(2, 1, WIDTH), torch.tensor([2]), torch.tensor([1])))
    assert ("add_(1)" in str(found.programs) or "counter=" in str(found.programs)) == is_plain


class Masked(nn.Module):
    def __init__(self, weigh):
        super().__init__()
        self.weigh, self.qkv = weigh, nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x, mask, past=None):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, SIZE)).permute(2, 0, 3, 1, 4)
        if past:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        return self.weigh(q, k, v, mask).transpose(1, 2).flatten(2)


def filled(low):
    return lambda q, k, v, mask: torch.where(mask, q @ k.mT, low).softmax(-1) @ v


MASKINGS = {
    "built in": F.scaled_dot_product_attention,
    "-inf": filled(-torch.inf),
    "lowest": filled(torch.finfo().min),
    "-1e9": lambda q, k, v, mask: (q @ k.mT).masked_fill(~mask, -1e9).softmax(-1) @ v,
    "all or some": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask | ~mask.any(-1, keepdim=True)),
}


@pytest.mark.parametrize("name", MASKINGS)
@pytest.mark.parametrize("operator", ["self_attention", "decode_attention"])
def test_attention_that_gives_values_where_every_key_is_hidden_does_not_match(match, operator, name):
    length, past = (5, None) if operator == "self_attention" else (1, torch.randn(2, 2, HEADS, 4, SIZE).unbind())
    given = torch.randn(2, length, WIDTH), torch.ones(2, 1, length, 5, dtype=torch.bool), past
    found = match(Masked(MASKINGS[name]), lambda model: model(*given))
    assert (operator in found.counts and not found.misses) == (name in ("built in", "-inf"))


def zeroing(m, x):
    return m.one(x), m.zero(x.clone())


class Zero(nn.Module):
    def forward(self, x):
        return x.zero_().cumsum(1)


COPIES = {
    "of the input": lambda m, x: (m.one(x), x.clone()),
    "of a result": lambda m, x: (y := m.one(x), y.clone()),
    "of a weight": lambda m, x: (m.one(x), m.g.clone()),
    "by two casts": lambda m, x: (m.one(x), x.double().float()),
    "behind a view": lambda m, x: (m.one(x), x.clone().unsqueeze(0)),
    "of a view": lambda m, x: (y := m.one(x), y.split(5, -1)[0].contiguous()),
    "for a module that writes to it": zeroing,
}


@pytest.mark.parametrize("formula", COPIES.values(), ids=COPIES)
def test_a_copy_stays_a_copy(match, formula):
    (model := Formula(formula)).zero = Zero()
    fused, ran = match(model, rows).fused("Formula")
    first, second = fused(x := torch.ones(2, 3, WIDTH))
    second.fill_(7)
    assert ran == ["linear"] and (x == 1).all()
    torch.testing.assert_close(first, model(torch.ones(2, 3, WIDTH))[0])
    torch.testing.assert_close(fused(x)[1], model(x)[1])


def test_attention_that_writes_to_a_copy_of_its_cache_is_a_near_miss(match):
    class Copying(Masked):
        def forward(self, x, position, past):
            q, *new = self.qkv(x).unflatten(-1, (3, HEADS, SIZE)).permute(2, 0, 3, 1, 4)
            k, v = (old.clone().index_copy_(2, position, each) for old, each in zip(past, new, strict=True))
            return self.weigh(q, k, v).transpose(1, 2).flatten(2)

    given = torch.randn(2, 1, WIDTH), torch.tensor([2]), [torch.randn(2, HEADS, 4, SIZE) for _ in "kv"]
    found = match(Copying(F.scaled_dot_product_attention), lambda model: model(*given))
    assert "decode_attention" not in found.counts and "a copy" in found.misses["attention", "Copying"]


def half_norm(m, x):
    return m.g * (x * torch.rsqrt(mean(x.float() ** 2) + 1e-6)).half()


def narrow(x):
    return (x / 4).half()


WIDE_STREAMS = {
    "norm": lambda m, x: (m.one(narrow(x)), half_norm(m, x)),
    "norm before a product": lambda m, x: m.one(half_norm(m, x)),
    "residual": lambda m, x: x + narrow(x) @ m.columns,
    "sum before a norm": lambda m, x: (m.one(narrow(x)), half_norm(m, (x + x * -0.9999).half())),
    "sum of narrow terms": lambda m, x: (narrow(x) @ m.columns).float() + narrow(x * 2.5).float(),
}


@pytest.mark.parametrize("formula", WIDE_STREAMS.values(), ids=WIDE_STREAMS)
def test_an_fp32_stream_is_not_cast_down_to_the_weights_dtype(match, formula):
    torch.manual_seed(0)
    fused, ran = match(model := Formula(formula).half(), rows).fused("Formula")
    x = torch.full((2, 3, WIDTH), 1e5)
    torch.testing.assert_close(fused(x), model(x), atol=0.01, rtol=0.01)
    assert ran


def test_a_packed_sequence_does_not_hide_the_layers_beside_it(match):
    def recurrent(m, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [3, 2], batch_first=True)
        return F.relu(m.one(nn.utils.rnn.pad_packed_sequence(m.cell(packed)[0])[0]))

    (model := Formula(recurrent)).cell = nn.GRU(WIDTH, WIDTH)
    found = match(model, rows)
    assert found.counts["activation"] == 1 and not any(operator == "any" for operator, _ in found.misses)


def test_calls_under_vmap_are_passed_over(match):
    found = match(Formula(lambda m, x: m.one(x)), lambda model: (torch.vmap(model)(torch.ones(2, WIDTH)), rows(model)))
    assert found.counts == {"linear": 1}


def test_a_module_that_changes_its_own_state_gets_no_program(match):
    def counting(m, x):
        m.calls += 1
        return m.one(x)

    (model := Formula(counting)).register_buffer("calls", torch.zeros(()))
    assert match(model, rows).programs.keys() == {"Linear"}


@pytest.mark.parametrize(
    "is_rare",
    [
        lambda x: x.isinf().any(),
        lambda x: x.max().tolist() > 99,
        lambda x: len(x[x > 99]),
        lambda x: torch.rand(1) is None,
    ],
)
@pytest.mark.slow
def test_a_branch_that_the_trace_did_not_take_or_a_random_draw_is_never_dropped(match, is_rare):
    found = match(Formula(lambda m, x: m.two(x) if is_rare(x) else m.one(x)), rows)
    assert found.programs.keys() == {"Linear"}


def test_what_lies_beside_an_unknown_operator_is_counted_and_told(match):
    found = match(Formula(lambda m, x: (m.one(x) * F.silu(m.two(x))).cumsum(1)), rows)
    assert found.counts == GATED and found.programs.keys() == {"Linear"}
    assert [*found.misses] == [("gated_activation", "Formula")] and "cumsum" in str(found.misses)


def test_instances_with_other_constants_get_their_own_programs(match):
    model = nn.Sequential(nn.RMSNorm(WIDTH, 1e-6), nn.RMSNorm(WIDTH, 0.5), nn.RMSNorm(WIDTH, 0.5, False))
    found = match(model, rows)
    fused, ran = found.fused("RMSNorm")
    torch.testing.assert_close(rows(fused, 5), rows(model, 5))
    assert len(found.programs["RMSNorm"].programs) == len(ran) == found.counts["rms_norm"] == 3


def test_instances_that_differ_in_a_childs_class_get_their_own_programs(match):
    class Holder(nn.Module):
        def __init__(self, activation):
            super().__init__()
            self.parts = nn.ModuleList([nn.Linear(WIDTH, WIDTH), activation])

        def forward(self, x):
            return self.parts[1](self.parts[0](x))

    fused, ran = match(model := nn.Sequential(Holder(nn.ReLU()), Holder(nn.SiLU())), rows).fused("Holder")
    torch.testing.assert_close(rows(fused, 2), rows(model, 2))
    assert ran == ["linear", "linear"]


def test_a_tied_weight_is_one_place(match):
    model = nn.Sequential(nn.Embedding(9, WIDTH), nn.Linear(WIDTH, 9))
    model[1].weight = model[0].weight
    found = match(model, lambda model: model(torch.arange(3)))
    assert (found.counts, found.misses) == ({"linear": 1}, {})


def test_a_residual_that_is_passed_in_is_added_by_the_norm(match):
    class AddNorm(Scale):
        def forward(self, x, residual):
            total = x.float() + residual.float()
            return super().forward(total).to(x.dtype), total.to(x.dtype)

    inputs = torch.randn(2, 3, WIDTH, dtype=torch.bfloat16)
    fused, ran = match(model := AddNorm().bfloat16(), lambda model: model(*inputs)).fused("AddNorm")
    torch.testing.assert_close(fused(*inputs), model(*inputs), atol=0.03, rtol=0.03)
    assert ran == ["norm"]


def test_a_sum_that_is_returned_in_fp32_is_not_made_by_a_narrow_norm(match):
    class AddNorm(Scale):
        def forward(self, x, residual):
            return super().forward(total := x.float() + residual.float()).to(x.dtype), total

    inputs = torch.full((2, 3, WIDTH), 4e4, dtype=torch.float16)
    fused, _ = match(model := AddNorm().half(), lambda model: model(*inputs)).fused()
    torch.testing.assert_close(fused(*inputs), model(*inputs))


def test_the_tuner_finds_a_gpu_starters_knob_and_a_damaged_file_gives_no_starter(match):
    def starters(text, device):
        files = {"problem.py": b"", "programs.json": text.encode()}
        return library_starters(Problem(name="stage", format="captured", files=files), device)

    text = match(Stage(), step).programs["Stage"].model_dump_json()
    ((on_gpu,), (on_cpu,)) = starters(text, "cuda"), starters(text, "cpu")
    (knob,) = read_knobs(set_knobs(on_gpu.source, {"LINEAR_BLOCK_N": 8}))
    assert (knob.value, knob.choices, on_gpu.name) == (8, (2, 4, 8), "library: attention, linear")
    assert "block_n=LINEAR_BLOCK_N" in on_gpu.source and not read_knobs(on_cpu.source)
    assert starters(text[:-9], "cpu") == []
