import pytest
import torch
from kernelloop.problems.tensors.flops import flops_of

aten = torch.ops.aten


@pytest.mark.parametrize("key_heads", [8, 2])
def test_attention_costs_the_same_however_many_heads_share_their_keys(key_heads):
    query, key = torch.empty(3, 8, 5, 16), torch.empty(3, key_heads, 7, 16)
    found = flops_of(aten._scaled_dot_product_flash_attention.default, (query, key, key), {}, None)
    assert found == 2 * (2 * 3 * 8 * 5 * 7 * 16)


def test_only_products_count():
    x = torch.ones(4, 4)
    assert [flops_of(op, (x, x), {}, x) for op in (aten.mm.default, aten.mul.Tensor)] == [2 * 4**3, 0]
