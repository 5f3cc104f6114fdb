"""Attention must not lose its fused kernel to a mask that tells no keys apart."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from kernelloop.runtime.fused_attention import lift_query_masks
from kernelloop.runtime.transformers_adapter import as_if_captured


@pytest.mark.parametrize(
    ("keys", "settings", "is_lifted"), [(1, {"scale": 0.3}, True), (7, {}, False), (1, {"dropout_p": 0.5}, False)]
)
@pytest.mark.slow
def test_compiled_attention_gives_the_same_without_a_mask_of_queries(keys, settings, is_lifted):
    def attention(qkv, visible):
        return F.scaled_dot_product_attention(*qkv, visible.expand(2, 1, -1, qkv.shape[-2]), **settings)

    def backend(graph, inputs):
        lift_query_masks(graph)
        lifted.append(any(node.target is torch.where for node in graph.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    lifted, results = [], []
    for call in (attention, torch.compile(attention, backend=backend, dynamic=True)):
        torch.manual_seed(0)
        qkv = torch.randn(3, 2, 4, 7, 8, requires_grad=True)
        output = call(qkv, torch.rand(2, 1, 7, keys) < 0.6)
        results.append([output, torch.autograd.grad(output.square().sum(), qkv)])
    torch.testing.assert_close(*results)
    assert {*lifted} == {is_lifted}


@pytest.mark.parametrize("mask", [None, torch.ones(2, 5, dtype=torch.int64)])
def test_under_a_capture_an_encoder_makes_a_mask_only_if_it_was_given_one(monkeypatch, mask):
    def noting(*args, attn_mask, **settings):
        masks.append(attn_mask)
        return attention(*args, attn_mask, **settings)

    masks, attention = [], F.scaled_dot_product_attention
    model = hf.BertModel(hf.BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1, intermediate_size=8)).eval()
    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    with as_if_captured():
        model(torch.randint(9, (2, 5)), attention_mask=mask)
    assert [each is None for each in masks] == [mask is None]
