import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernelloop.problems.captured.redraw import redrawer


def redrawn(*examples):
    torch.manual_seed(1)
    return redrawer(list(examples))()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@given(
    st.lists(st.integers(0, 20), max_size=3),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.complex64, torch.int32, torch.bool]),
)
def test_shape_dtype_and_layout_are_kept(shape, dtype):
    example = (3 * torch.randn(shape)).to(dtype).permute(list(reversed(range(len(shape)))))
    (new,) = redrawn(example)
    assert (new.shape, new.dtype, new.stride()) == (example.shape, dtype, example.stride())
    assert new.isfinite().all()


def test_activations_are_new_and_keep_each_channels_range():
    example = torch.rand(500, 3) * torch.tensor([1.0, 1000.0, -1e-3])
    (new,) = redrawn(example)
    assert torch.isin(new, example).float().mean() < 0.01
    assert ((new >= example.amin(0)) & (new <= example.amax(0))).all()
    assert torch.allclose(new.std(0), example.std(0), rtol=0.15)


def test_indices_change_and_stay_valid():
    edges = torch.stack([torch.randint(5, (99,)), torch.randint(100, 200, (99,))])
    experts = torch.rand(40, 8).topk(3).indices
    new_edges, new_experts = redrawn(edges, experts)
    assert not new_edges.equal(edges) and not new_experts.equal(experts)
    assert new_edges[0].max() < 5 and new_edges[1].min() >= 100
    assert all(len(set(row)) == 3 for row in new_experts.tolist())


def test_structure_is_kept():
    lengths = torch.tensor([3, 1, 4, 2, 9, 6])
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    causal = torch.full((9, 9), -torch.inf).triu(1)
    padding = torch.arange(10) < lengths[:, None]
    new = redrawn(lengths, offsets, causal, padding)
    assert all(map(torch.equal, new[:3], (lengths, offsets, causal)))
    assert not new[3].equal(padding)
    assert new[3].equal(torch.arange(10) < new[3].sum(1, keepdim=True))


def test_constraints_on_values_are_kept():
    factor = torch.randn(12, 12)
    bias = torch.randn(4, 7).masked_fill(torch.rand(4, 7) < 0.3, -torch.inf)
    examples = torch.randn(30, 5).softmax(-1), factor @ factor.T, torch.rand(20).sort().values, bias
    probabilities, definite, grid, new_bias = new = redrawn(*examples)
    assert not any(map(torch.equal, new, examples))
    assert torch.allclose(probabilities.sum(-1), torch.ones(30))
    assert definite.equal(definite.T) and torch.linalg.eigvalsh(definite).min() > 0
    assert (grid.diff() >= 0).all()
    assert new_bias.isinf().equal(bias.isinf())


def test_views_keep_their_offsets_and_overlaps():
    packed = torch.randn(20, 90)
    first, second, repeated = redrawn(packed[:, 1:31], packed[:, 30:60], packed[0].clone().expand(4, 90))
    assert (first.storage_offset(), first.stride(), repeated.stride()) == (1, (90, 1), (0, 1))
    assert second.data_ptr() - first.data_ptr() == 29 * 4 and not first.equal(packed[:, 1:31])
