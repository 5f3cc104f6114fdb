"""Which of a model's modules a study searches."""

from collections import Counter

import pytest
import torch
from kernelloop.optimizer.budget import targets_to_search
from kernelloop.optimizer.workload.profiling import Exercises, Timings, profile_model
from kernelloop.optimizer.workload.shares import Rates, Shares, Work
from torch import nn


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.Linear(64, 64), nn.Sequential(nn.Linear(64, 8), nn.Tanh())

    def forward(self, x):
        return self.head(x + nn.functional.gelu(self.layer(x)))


@pytest.mark.parametrize(("in_block", "searched"), [(0.2, ["Policy", "Sequential"]), (0.8, ["Sequential"])])
@torch.no_grad()
def test_the_whole_model_is_searched_if_most_of_its_time_is_outside_blocks(in_block, searched):
    def run():
        return model(torch.ones(1, 64))

    model, shares = Policy(), {"Policy": 1.0, "Sequential": in_block}
    timings = Timings(1.0, Shares(shares, Counter(shares.keys()), {x: {} for x in shares}), Work(), Rates(1, 1), None)
    profile, _ = profile_model(model, Exercises(run, run, []), torch.device("cpu"), [], timings)
    assert [each.name for each in targets_to_search(profile, [])] == searched
    assert profile.targets[0].operators == ["linear"]
