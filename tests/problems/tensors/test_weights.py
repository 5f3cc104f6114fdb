import pytest
import torch
from kernelloop.problems.tensors import weights


@pytest.mark.parametrize("shape", [(1, 7, 33), (501,), (3, 1, 90)])
def test_a_large_weight_is_changed_piece_by_piece_to_the_same_values(monkeypatch, shape):
    start = torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    whole, in_pieces = (torch.nn.ParameterList([start.clone()]) for _ in range(2))
    weights.change_weights(whole, weights.list_weights(whole))
    monkeypatch.setattr(weights, "_LARGEST_PIECE", 16)
    weights.change_weights(in_pieces, weights.list_weights(in_pieces))
    assert max(piece.numel() for piece in weights._pieces(start)) <= 16
    assert torch.allclose(whole[0], in_pieces[0]) and not torch.allclose(whole[0], start)
