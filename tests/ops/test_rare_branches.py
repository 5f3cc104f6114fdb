"""A limit or a special value that random inputs do not reach is never dropped from a program."""

import enum

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

WIDTH = 16
RARE = {
    "clamp": lambda y: y.clamp(max=300),
    "clamp in place": lambda y: (y * 1).clamp_(-300, 300),
    "hardtanh": lambda y: F.hardtanh(y, -300, 300),
    "minimum": lambda y: torch.minimum(y, torch.tensor(300.0)),
    "where": lambda y: torch.where(y.abs() > 300, 0, y),
    "shifted relu": lambda y: y - F.relu(y - 300),
    "threshold": lambda y: F.threshold(y, -300, 0),
    "nan_to_num": torch.nan_to_num,
    "one value": lambda y: y.masked_fill(y == 0, 1),
    "overflow": lambda y: y.clamp(torch.finfo(y.dtype).min, torch.finfo(y.dtype).max),
    "soft cap": lambda y: 5000 * torch.tanh(y / 5000),
}


class Limited(nn.Module):
    def __init__(self, formula, limit):
        super().__init__()
        self.formula, self.limit, self.g = formula, limit, nn.Parameter(torch.ones(WIDTH))
        self.one, self.two, self.three = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.conv = nn.Conv2d(WIDTH, WIDTH, 1)

    def forward(self, x):
        return self.formula(self, x)


def attending(m, x):
    q, k, v = (m.limit(layer(x)).unflatten(-1, (2, -1)).transpose(1, 2) for layer in (m.one, m.two, m.three))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


FORMULAS = {
    "activation": lambda m, x: F.gelu(m.limit(m.one(x))),
    "gated_activation": lambda m, x: F.silu(m.one(x)) * m.limit(m.two(x)),
    "rms_norm": lambda m, x: m.limit(x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)) * m.g,
    "self_attention": attending,
}


def rows(model, scale=1.0):
    return model(scale * torch.randn(2, 3, WIDTH, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("operator", FORMULAS)
def test_each_formula_matches_without_a_limit(match, operator):
    found = match(Limited(FORMULAS[operator], lambda y: y), rows)
    assert found.counts[operator] == 1 and ("weight=module.g" in str(found.programs)) == (operator == "rms_norm")


@pytest.mark.parametrize("operator", FORMULAS)
@pytest.mark.parametrize("limit", RARE)
def test_a_rare_branch_is_no_part_of_a_match(match, operator, limit):
    found = match(Limited(FORMULAS[operator], RARE[limit]), rows)
    if operator == "rms_norm":  # What comes before the limit is a norm too, without the weight.
        assert "weight=module.g" not in str(found.programs)
    else:
        assert operator not in found.counts


@pytest.mark.parametrize("limit", RARE.values(), ids=RARE)
@pytest.mark.usefixtures("gains_anywhere")
@pytest.mark.parametrize("layer", [lambda m, x: m.one(x), lambda m, x: m.conv(x.mT[..., None])])
def test_an_activation_keeps_its_limit(match, layer, limit):
    model = nn.Sequential(Limited(lambda m, x: F.relu(m.limit(layer(m, x))), limit))
    fused, ran = match(model, rows).fused()
    for scale in (1e4, torch.inf):
        torch.testing.assert_close(rows(fused, scale), rows(model, scale), equal_nan=True, atol=0.1, rtol=1e-4)
    assert ran


@pytest.mark.parametrize(
    "relu",
    [
        lambda y: y.clamp(min=0),
        lambda y: torch.where(y > 0, y, 0),
        lambda y: y * (y > 0),
        lambda y: torch.maximum(y, torch.tensor(0.0)),
        lambda y: (y + y.abs()) / 2,
    ],
)
def test_a_bend_at_zero_matches_in_any_spelling(match, relu):
    assert match(Limited(lambda m, x: relu(m.one(x)), None), rows).counts["activation"] == 1


SIZES = {"vocab_size": 50, "hidden_size": WIDTH, "intermediate_size": 24, "num_attention_heads": 2, "eos_token_id": 2}


def steps(model):
    cache = transformers.DynamicCache(config=model.config)
    return [model(torch.tensor([tokens]), past_key_values=cache).logits for tokens in ([3, 4, 5], [6], [7])]


@pytest.mark.slow
def test_olmos_clipped_projections_are_a_near_miss(match):
    model = transformers.OlmoForCausalLM(transformers.OlmoConfig(**SIZES, num_hidden_layers=1, clip_qkv=8.0))
    found = match(model, steps)
    assert "decode_attention" not in found.counts and "clamp" in found.misses["attention", "OlmoAttention"]


class Experts(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.limit = limit
        self.gate, self.up, self.down = (nn.Parameter(torch.randn(3, WIDTH, WIDTH) / 4) for _ in range(3))

    def forward(self, x, chosen, shares):
        gate, up = ((each[chosen] @ x[:, None, :, None]) for each in (self.gate, self.up))
        inner = F.silu(gate) * (
            self.limit(up) if callable(self.limit) else up.clamp(max=self.limit) if self.limit else up
        )
        return ((self.down[chosen] @ inner)[..., 0] * shares[..., None]).sum(1)


def routed(model, scale=1.0):
    x = scale * torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(0))
    return [each(x, torch.tensor([[0, 1], [2, 0]]), torch.full((2, 2), 0.5)) for each in model]


@pytest.mark.parametrize("limit", RARE)
def test_experts_with_a_limit_are_a_near_miss(match, limit):
    found = match(nn.ModuleList([Experts(RARE[limit])]), routed)
    assert "routed_experts" not in found.counts and ("experts", "Experts") in found.misses


def test_a_limit_of_one_layer_among_many_is_kept(match):
    model = nn.ModuleList(Experts(10.0 if at == 7 else None) for at in range(12))
    fused, ran = match(model, routed).fused("Experts")
    torch.testing.assert_close(routed(fused, 100), routed(model, 100), atol=0.1, rtol=1e-4)
    assert ran == ["experts"] * 11


Limit = enum.Enum("Limit", ["NONE", "TEN"])


class SetExperts(Experts):
    def __init__(self, setting):
        super().__init__(None)
        self.setting = setting

    def forward(self, x, chosen, shares):
        y = super().forward(x, chosen, shares)
        if callable(self.setting):
            return self.setting(y)
        return y if self.setting in ((), Limit.NONE) else y.clamp(-10, 10)


@pytest.mark.parametrize("tokens", [2, 20])
@pytest.mark.parametrize(
    ("settings", "count"),
    [([(), (-10, 10)], 1), ([*Limit], 1), ([lambda y: y, RARE["clamp"]], 0)],
)
def test_a_limit_is_kept_whatever_kind_of_setting_holds_it(match, settings, count, tokens):
    def run(model):
        routed(model[:1])
        model[1](torch.randn(tokens, WIDTH), torch.tensor([[0, 1]] * tokens), torch.ones(tokens, 2))

    fused, ran = match(model := nn.ModuleList(map(SetExperts, settings)), run).fused()
    torch.testing.assert_close(routed(fused, 100), routed(model, 100), atol=0.1, rtol=1e-4)
    assert len(ran) == count


def test_a_limit_at_one_size_is_kept(match):
    def run(model, scale=1.0):
        return routed(model, scale), model[0](torch.full((3, WIDTH), scale), torch.eye(3, 2).long(), torch.ones(3, 2))

    model = nn.ModuleList([SetExperts(lambda y: y.clamp(-10, 10) if len(y) == 3 else y)])
    torch.testing.assert_close(run(match(model, run).fused()[0], 100.0), run(model, 100.0), atol=0.1, rtol=1e-4)


class Special(Experts):
    def forward(self, x, chosen, shares):
        return self.special(super().forward, x, chosen, shares)


def with_identity(mix, x, chosen, shares):
    return mix(x, chosen.clamp(max=2), shares * (chosen < 3)) + x * (shares * (chosen >= 3)).sum(1, keepdim=True)


def clamping_the_last(mix, x, chosen, shares):
    return mix(x, chosen, shares).clamp(max=300) if 2 in chosen else mix(x, chosen, shares)


SPECIAL = {
    "none": lambda mix, *given: mix(*given),
    "no expert": lambda mix, x, chosen, shares: mix(x, chosen.clamp(max=2), shares * (chosen < 3)),
    "identity": with_identity,
    "wrapped": lambda mix, x, chosen, shares: mix(x, chosen % 3, shares),
    "scaled": lambda mix, x, chosen, shares: mix(x, chosen, shares * (1 + 0.2 * (chosen == 2)).to(shares)),
    "clamped": clamping_the_last,
}


@pytest.mark.parametrize("name", SPECIAL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_that_treat_a_number_apart_do_not_match(match, name, dtype):
    torch.manual_seed(0)
    (model := Special(None).to(dtype)).special = SPECIAL[name]
    given = torch.randn(2, WIDTH).to(dtype), torch.tensor([[0, 1], [1, 0]]), torch.ones(2, 2).to(dtype)
    assert ("routed_experts" in match(model, lambda model: model(*given)).counts) == (name in ("none", "no expert"))


@pytest.mark.slow
def test_a_floor_at_the_lowest_float_before_the_softmax_is_no_rare_branch(match):
    config = transformers.XGLMConfig(vocab_size=50, d_model=WIDTH, ffn_dim=24, num_layers=1, attention_heads=2)
    assert match(transformers.XGLMForCausalLM(config), steps).counts["decode_attention"] == 1
