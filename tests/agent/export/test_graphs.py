"""A model whose calls are replayed from CUDA graphs must not be told from one that runs them."""

import copy
import importlib
import types

import pytest
import torch
from kernelloop.agent.export.folder import write_export
from kernelloop.agent.export.model import model_files

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    write_export(model_files({}, cuda_graphs=True), (folder := tmp_path_factory.mktemp("graphs")) / "only_graphs")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return importlib.import_module("only_graphs")


class Model(torch.nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.linear, self.factor, self.finish = torch.nn.Linear(8, 8), 2.0, finish

    def forward(self, x, state):
        return self.finish(self.linear(x) * self.factor, x, state)


class Twins:
    def __init__(self, package, finish):
        self.models = [plain := Model(finish).cuda(), package.accelerate(copy.deepcopy(plain))]
        self.replays = lambda: package.graph_replays(self.models[1])
        self.states = [types.SimpleNamespace(total=torch.zeros(8, device="cuda"), calls=0) for _ in self.models]

    @torch.no_grad()
    def agree(self, rows=4):
        """Returns how many of ten calls were replayed."""
        before, seen = self.replays(), []
        for model, state in zip(self.models, self.states, strict=True):
            torch.manual_seed(rows)
            inputs = [torch.randn(rows, 8, device="cuda") for _ in range(10)]
            outputs = [model(x, state) for x in inputs]
            seen.append([outputs, inputs, vars(state), torch.rand(3), torch.rand(3, device="cuda")])
        torch.testing.assert_close(*seen)
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        return self.replays() - before


@pytest.mark.parametrize(
    ("finish", "is_replayed"),
    [
        (lambda y, x, state: {"y": y, "sums": [y.sum(0)]}, True),
        (lambda y, x, state: y + torch.randn_like(y), True),
        (lambda y, x, state: y + state.total.add_(y[0]), True),
        (lambda y, x, state: y * y.max().item(), False),
        (lambda y, x, state: y[y > 0], False),
        (lambda y, x, state: y + torch.rand(8).cuda(), False),
        (lambda y, x, state: y + torch.rand(()).item(), False),
        (lambda y, x, state: (torch.cuda.synchronize(), y)[1], False),
        (lambda y, x, state: y + x.mul_(2), False),
        (lambda y, x, state: (setattr(state, "calls", state.calls + 1), y * state.calls)[1], False),
    ],
    ids=["plain", "draws", "cache", "item", "mask", "upload", "host draw", "waits", "writes input", "counts"],
)
def test_a_call_is_replayed_only_if_that_cannot_be_seen(package, finish, is_replayed):
    twins = Twins(package, finish)
    assert bool(twins.agree()) == bool(twins.agree(rows=5)) == is_replayed


def test_a_graph_follows_weights_and_settings(package):
    twins = Twins(package, lambda y, x, state: y)
    changes = [
        lambda model: model.linear.weight.data.add_(1),
        lambda model: setattr(model.linear.bias, "data", model.linear.bias + 1),
        lambda model: setattr(model, "factor", 3.0),
        lambda model: model.linear.register_forward_hook(lambda *called: -called[2]),
    ]
    for change in changes:
        assert twins.agree()
        for model in twins.models:
            change(model)
    assert twins.agree()
