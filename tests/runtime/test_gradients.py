"""A backward pass that goes to the reference repeats the call as it was made."""

import gc
import weakref

import pytest
import torch
from kernelloop.runtime.generators import torch_generators
from kernelloop.runtime.gradients import Inventory, Recomputation
from torch import nn


def test_under_its_autocast_and_in_its_mode():
    model, x, results = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Tanh()), torch.randn(4, 8), []
    for is_recomputed in (False, True):
        torch.manual_seed(0)
        with torch.autocast("cpu"):
            recomputation = Recomputation(Inventory.of(model.train()), ((x,), {}), torch_generators(None))
            output = recomputation.attached_to(model(x)) if is_recomputed else model(x)
        results.append(torch.autograd.grad(output.float().sum(), [*model.eval().parameters()], create_graph=True))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def recomputable(model, x):
    return Recomputation(Inventory.of(model), ((x,), {}), torch_generators(None)).attached_to(model(x))


class Remembering(nn.Linear):
    """It replaces a number and a tensor in each call, and keeps a result for others to look at."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.calls, self.mean = 0, torch.zeros(8)

    def forward(self, x):
        self.calls += 1
        self.last = super().forward(x - self.mean).tanh() * self.calls
        self.mean = x.detach().mean(0)
        return self.last


class Recurrent(nn.Linear):
    def forward(self, x):
        self.hidden = super().forward(x + getattr(self, "hidden", 0)).tanh()
        return self.hidden * 1


STATEFUL = {
    "spectral norm as a hook": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "spectral norm as a parametrization": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "batch norm": lambda: nn.BatchNorm1d(8),
    "attributes": lambda: Remembering(8, 8),
    "a state with a history": lambda: Recurrent(8, 8),
}


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("layer", STATEFUL.values(), ids=STATEFUL)
def test_from_the_state_that_it_began_with_and_apart_from_earlier_steps(layer, order):
    results = []
    for call in (nn.Module.__call__, recomputable):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), layer(), nn.Tanh())
        for _ in range(3):
            inputs = torch.randn(2, 4, 8, requires_grad=True)
            loss = (call(model, inputs[0]) * call(model, inputs[1])).sum()
            if order == 2:
                loss = torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()
            loss.backward()
            vars(model[1]).pop("hidden", None)
        results.append([each.grad for each in model.parameters()])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["weight", "table"])
def test_not_after_a_frozen_weight_or_a_large_buffer_has_changed(name):
    model, x = nn.Linear(8, 8).requires_grad_(False), torch.randn(4, 8, requires_grad=True)
    model.register_buffer("table", torch.zeros(2**18 + 1))
    output = recomputable(model, x)
    getattr(model, name).add_(1)
    with pytest.raises(RuntimeError, match="weight or buffer has been modified"):
        torch.autograd.grad(output.sum(), x, create_graph=True)


def test_a_model_that_stores_its_loss_keeps_no_earlier_one_alive():
    model, losses = nn.Linear(8, 8), []
    for _ in range(3):
        model.loss = recomputable(model, torch.randn(4, 8)).sum()
        model.loss.backward()
        losses.append(weakref.ref(model.loss))
    gc.collect()
    assert [each() is None for each in losses] == [True, True, False]
