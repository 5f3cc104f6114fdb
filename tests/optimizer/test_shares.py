import torch
from kernelloop.optimizer.workload import shares
from kernelloop.optimizer.workload.targets import groups_of


def test_a_holder_has_no_smaller_share_than_its_parts_when_marks_cost_it_nothing(monkeypatch):
    """So it is on a GPU that the host keeps busy."""
    clock = [0.0]

    class Block(torch.nn.Module):
        def forward(self, x):
            clock[0] += 1e-4
            return x

    def run():
        clock[0] += 1e-4
        return model(0)

    model = torch.nn.Sequential(Block(), Block(), Block())
    monkeypatch.setattr(shares, "_mark", lambda _: clock[0])
    found = shares.measure_shares(groups_of(model), run, torch.device("cpu"), plain_seconds=3.9e-4)
    assert 0.7 < found.of["Block"] <= found.of["Sequential"] < 0.8
