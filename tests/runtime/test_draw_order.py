"""Compiled code must give each draw the numbers that the model gives it."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from kernelloop.runtime import gathered_draws
from kernelloop.runtime.draw_order import stream_options
from kernelloop.runtime.replay import Replay
from torch.fx.experimental.proxy_tensor import make_fx


def noisy(z):
    """Inductor fuses the first line with the last, which then wants the later draws before the earlier ones."""
    shifted = z + 1
    first, dropped = torch.randn(z.shape), F.dropout(z, 0.5)
    product = first @ dropped.T
    return shifted, product, (shifted * torch.rand_like(z) + torch.empty_like(z).normal_()).sin()


@pytest.mark.slow
@pytest.mark.parametrize("trains", [False, True])
def test_a_fusion_does_not_move_a_draw(trains):
    def backend(graph, inputs):
        return torch._inductor.compile(graph, inputs, stream_options(trains=trains))

    z = torch.randn(16, 8, requires_grad=trains)
    results = [
        (torch.manual_seed(0), call(z), torch.rand(1))[1:] for call in (noisy, torch.compile(noisy, backend=backend))
    ]
    torch.testing.assert_close(*results)


@torch.library.custom_op("kernelloop_tests::jitter", mutates_args=())
def jitter(z: torch.Tensor) -> torch.Tensor:
    """It does not say that it draws."""
    return z + torch.rand_like(z)


jitter.register_fake(torch.empty_like)


def sweeps(z):
    z = F.dropout(z.cumsum(0), 0.25)
    for _ in range(9):
        z = z / 2 + torch.randn(z.shape, device=z.device)
    z = F.dropout(z, 0.25)
    for _ in range(8):
        z = z / 2 + torch.rand_like(z)
    return z


def gatherings_in(graph):
    """How many draws each has."""
    return [node.args[0] for node in graph.nodes if str(node.target).endswith(".draws.default")]


def compiled_with_a_count(function, counts, **how):
    def gather(graph, real=gathered_draws.gather_draws):
        real(graph)
        counts.extend(gatherings_in(graph))

    def backend(graph, inputs):
        with patch.object(gathered_draws, "gather_draws", gather), torch._inductor.config.patch(fx_graph_cache=False):
            return torch._inductor.compile(graph, inputs, stream_options(trains=False))

    return torch.compile(function, backend=backend, **how)


def assert_same_stream(one, other, z):
    torch.testing.assert_close(
        *[(torch.manual_seed(1), f(z), torch.rand(4, device=z.device))[1:] for f in (one, other)]
    )


@pytest.mark.slow
def test_gathered_draws_get_the_models_numbers_and_large_ones_are_left_alone(monkeypatch):
    monkeypatch.setattr(gathered_draws, "_DEVICE_KIND", "cpu")
    compiled = compiled_with_a_count(sweeps, counts := [], dynamic=True)
    for rows in (5, 33, 2**15):
        assert_same_stream(sweeps, compiled, torch.randn(rows, 3))
    assert counts == [9, 8]


@pytest.mark.parametrize(
    ("between", "counts"),
    [(torch.sin, [16]), (jitter, [8, 8]), (torch.bernoulli, [8, 8]), (lambda z: z + torch.randn(1), [8, 8])],
)
def test_no_draw_is_gathered_past_another_or_past_a_foreign_operator(monkeypatch, between, counts):
    def draws(z):
        for step in range(16):
            z = (between(z) if step == 8 else z).add(torch.randn(z.shape)).sigmoid()
        return z

    monkeypatch.setattr(gathered_draws, "_DEVICE_KIND", "cpu")
    traced = make_fx(draws, tracing_mode="fake")(z := torch.rand(20))
    gathered_draws.gather_draws(traced.graph)
    traced.recompile()
    assert gatherings_in(traced.graph) == counts
    assert_same_stream(draws, traced, z)


def test_a_long_run_of_draws_is_gathered_in_bounded_parts(monkeypatch):
    def draws(z):
        return sum(torch.randn(z.shape) * step for step in range(270))

    monkeypatch.setattr(gathered_draws, "_DEVICE_KIND", "cpu")
    traced = make_fx(draws)(z := torch.rand(20))
    gathered_draws.gather_draws(traced.graph)
    traced.recompile()
    assert gatherings_in(traced.graph) == [256, 14]
    assert_same_stream(draws, traced, z)


@pytest.mark.gpu
@torch.no_grad()
def test_gathered_draws_keep_the_stream_in_a_cuda_graph():
    compiled, z = compiled_with_a_count(sweeps, counts := []), torch.randn(500, 3, device="cuda")
    assert_same_stream(sweeps, compiled, z)
    replay = Replay(compiled, (z,), {})
    for _ in range(3):
        assert_same_stream(sweeps, lambda x: replay((x,), {}), torch.randn_like(z))
    assert counts == [9, 8]
