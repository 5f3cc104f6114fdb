"""Modules have one structure if a kernel for one could serve the other."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from kernelloop.ops.matching.structure import structure_of
from kernelloop.ops.matching.trace import trace_call


class Gate(torch.nn.Module):
    def __init__(self, formula, width):
        super().__init__()
        self.formula, self.one, self.two = formula, torch.nn.Linear(width, width), torch.nn.Linear(width, width)

    def forward(self, x):
        return self.formula(self, x)


def structure(formula, *shape):
    return structure_of(trace_call(Gate(formula, shape[-1]), [torch.randn(shape)], {}, None))


def gated(m, x):
    return F.silu(m.one(x)) * m.two(x)


def test_sizes_views_and_the_order_of_steps_do_not_count():
    def reordered(m, x):
        rows = x.transpose(0, 1).reshape(-1, x.shape[-1])
        return m.two(rows).mul_(F.silu(m.one(rows)))

    assert structure(gated, 4, 8) == structure(reordered, 2, 3, 24)


@pytest.mark.parametrize(
    "other",
    [
        lambda m, x: F.gelu(m.one(x)) * m.two(x),
        lambda m, x: F.silu(m.two(x)) * m.one(x),
        lambda m, x: F.silu(m.one(x)) * m.two(x) + x,
    ],
)
def test_operators_and_their_wiring_count(other):
    assert structure(gated, 4, 8) != structure(other, 4, 8)


def test_two_families_share_the_structure_of_their_mlp_but_not_of_attention_with_a_bias(match):
    def structures(config, width):
        sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 1, "vocab_size": 50}
        model = hf.AutoModel.from_config(config(**sizes, num_attention_heads=2, num_key_value_heads=2))
        return match(model, lambda model: model(torch.ones(1, 3, dtype=torch.long))).structures

    llama, qwen = structures(hf.LlamaConfig, 16), structures(hf.Qwen2Config, 32)
    assert llama["LlamaMLP"] == qwen["Qwen2MLP"] != []
    assert llama["LlamaAttention"] != qwen["Qwen2Attention"]
