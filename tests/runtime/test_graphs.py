"""A model whose calls are replayed from CUDA graphs must not be told from one that runs them."""

import copy
import gc
import importlib
import itertools
import pickle
import random
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from kernelloop.optimizer.packaging.package import package_files
from kernelloop.optimizer.plans import Plan
from kernelloop.optimizer.records import Recipe
from kernelloop.runtime.replay import Replay

from kernelloop.folders import write_folder

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    write_folder(package_files([], Recipe(plan=Plan(cuda_graphs=True))), folder / "only_graphs")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return importlib.import_module("only_graphs")


OWN_GENERATOR = np.random.RandomState()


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
            for seed in (torch.manual_seed, random.seed, np.random.seed, OWN_GENERATOR.seed):
                seed(rows)
            inputs = [torch.randn(rows, 8, device="cuda") for _ in range(10)]
            outputs = [model(x, state) for x in inputs]
            seen.append([outputs, inputs, vars(state), torch.rand(3), torch.rand(3, device="cuda")])
        torch.testing.assert_close(*seen)
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        return self.replays() - before


FINISHES = {
    "plain": (lambda y, x, state: {"y": y, "sums": [y.sum(0)]}, True),
    "draws": (lambda y, x, state: y + torch.randn_like(y), True),
    "cache": (lambda y, x, state: y + state.total.add_(y[0]), True),
    "item": (lambda y, x, state: y * y.max().item(), False),
    "mask": (lambda y, x, state: y[y > 0], False),
    "upload": (lambda y, x, state: y + torch.rand(8).cuda(), False),
    "upload without a wait": (lambda y, x, state: y + torch.ones(8).cuda(non_blocking=True), False),
    "host draw": (lambda y, x, state: y + torch.rand(()).item(), False),
    "random": (lambda y, x, state: y * (random.random() < 0.8), False),
    "numpy": (lambda y, x, state: y + np.random.rand(), False),
    "own generator": (lambda y, x, state: y * int(OWN_GENERATOR.rand() < 0.8), False),
    "waits": (lambda y, x, state: (torch.cuda.synchronize(), y)[1], False),
    "writes input": (lambda y, x, state: y + x.mul_(2), False),
    "returns a view": (lambda y, x, state: (y, state.total.add_(1)[:4]), False),
    "returns its input": (lambda y, x, state: (y, x), True),
    "returns a view of its input": (lambda y, x, state: (y, x[:1]), False),
    "counts": (lambda y, x, state: (setattr(state, "calls", state.calls + 1), y * state.calls)[1], False),
}


@pytest.mark.parametrize(("finish", "is_replayed"), FINISHES.values(), ids=FINISHES)
def test_a_call_is_replayed_only_if_that_cannot_be_seen(package, finish, is_replayed):
    twins = Twins(package, finish)
    assert bool(twins.agree()) == bool(twins.agree(rows=5)) == is_replayed


def test_a_graph_follows_weights_and_settings(package):
    twins = Twins(package, lambda y, x, state: y)
    changes = [
        lambda model: model.linear.weight.data.add_(1),
        lambda model: setattr(model.linear.bias, "data", model.linear.bias + 1),
        lambda model: setattr(model, "factor", 3.0),
    ]
    for change in changes:
        assert twins.agree()
        for model in twins.models:
            change(model)
    assert twins.agree()


def test_a_graph_outlives_one_that_was_captured_on_the_same_stream():
    weight, x = torch.randn(8192, 128, device="cuda"), torch.randn(8, 8192, device="cuda")
    product = x @ weight
    replays = [Replay(lambda x: x @ weight, (x,), {}) for _ in range(40)]  # torch has 32 streams.
    del replays[:32]
    torch.cuda.empty_cache()
    others = [torch.ones(2**23, device="cuda") for _ in range(32)]
    for replay in replays:
        torch.testing.assert_close(replay((x,), {}), product)
    assert all(each.eq(1).all() for each in others)


@pytest.mark.parametrize("where", ["inner", "global", "forward"])
def test_other_code_inside_the_model_runs_in_every_call(package, where):
    twins, seen = Twins(package, lambda y, x, state: y), []
    linear = twins.models[1].linear

    def note(module, *_):
        seen.extend([module] * (module is linear))

    assert twins.agree()
    if where == "forward":
        linear.forward = lambda x: (note(linear), type(linear).forward(linear, x))[1]
        undo = lambda: vars(linear).pop("forward")  # noqa: E731
    else:
        register = (
            linear.register_forward_hook if where == "inner" else torch.nn.modules.module.register_module_forward_hook
        )
        undo = register(note).remove
    try:
        assert (twins.agree(), twins.agree(), len(seen)) == (0, 0, 20)
    finally:
        undo()
    assert twins.agree()


class Keyed(torch.nn.Module):
    def forward(self, x, extras):
        if isinstance(extras, dict):
            return x * extras.get("scale", 1) + extras.get("shift", 0)
        return x + 1 if isinstance(extras, tuple) else x - 1


@torch.no_grad()
def test_graphs_are_keyed_by_the_structure_of_the_arguments(package):
    model = package.accelerate(Keyed())
    for make in (lambda t: {"scale": t}, lambda t: {"shift": t}, lambda t: (t,), lambda t: [t]):
        for x, t in torch.randn(10, 2, 8, device="cuda"):
            torch.testing.assert_close(model(x, make(t)), Keyed()(x, make(t)))
    assert package.graph_replays(model) >= 4 * 5


@torch.no_grad()
def test_a_replay_that_differs_from_eager_is_never_served(package):
    steps = itertools.count(1)
    model, x = package.accelerate(Model(lambda y, x, state: x * next(steps)).cuda()), torch.ones(4, 8, device="cuda")
    factors = [int(model(x, None)[0, 0]) for _ in range(12)]
    assert factors == sorted(set(factors)) and package.graph_replays(model) == 0


@pytest.mark.parametrize("own_streams", [False, True])
@pytest.mark.parametrize("is_warm", [True, False])
def test_threads_get_their_own_results(package, is_warm, own_streams):
    plain = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8))).cuda()
    model, start = package.accelerate(copy.deepcopy(plain)), threading.Barrier(4)

    @torch.no_grad()
    def wrong_of(calls, barrier=None):
        barrier and barrier.wait()
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            results = [(x := torch.randn(64, 512, device="cuda"), model(x)) for _ in range(calls)]
            return sum(not torch.allclose(y, plain(x), atol=1e-4) for x, y in results)

    assert wrong_of(10 * is_warm) == 0
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(wrong_of, [200] * 4, [start] * 4)) == 0
    assert package.graph_replays(model) >= 800 * is_warm
    time.sleep(1.1)
    assert wrong_of(10) == 0 and package.graph_replays(model)


class Cache:
    def __init__(self):
        self.keys = torch.zeros(1, 8, device="cuda")


def add_to(y, x, cache):
    return cache.keys.add_(y[:1]).clone(), cache


def grow(y, x, cache):
    cache.keys = torch.cat([cache.keys, y[:1]])
    return y


@torch.no_grad()
def test_no_dead_cache_is_kept_alive_and_every_new_one_is_replayed(package):
    x, kept = torch.randn(4, 8, device="cuda"), []
    growing, static = (package.accelerate(Model(finish).cuda()) for finish in (grow, add_to))
    cache, old = Cache(), []
    for _ in range(20):
        old.append(weakref.ref(cache.keys))
        growing(x, cache)
    for _ in range(24):
        before, cache = package.graph_replays(static), Cache()
        kept.append(cache.keys)  # So that each has an address of its own.
        results = [static(x, cache) for _ in range(60)]
        torch.testing.assert_close(results[-1][0], 60 * results[0][0])
        assert results[-1][1] is cache and package.graph_replays(static) > before
        old += [weakref.ref(cache), weakref.ref(cache.keys)]
    del cache, kept, results
    gc.collect()
    assert not any(each() is not None for each in old)


@torch.no_grad()
def test_traffic_of_many_sizes_is_not_captured_again_and_again(package, monkeypatch):
    model, captures, chance = package.accelerate(torch.nn.Linear(8, 8).cuda()), [], random.Random(0)
    begin = torch.cuda.CUDAGraph.capture_begin
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda *x, **y: (captures.append(1), begin(*x, **y)))
    for _ in range(3000):
        model(torch.ones(chance.randint(1, 60), 8, device="cuda"))
    assert 16 <= len(captures) < 100


@torch.no_grad()
def test_a_copy_has_graphs_of_its_own_and_restore_leaves_nothing(package):
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8)).cuda(), torch.randn(4, 8, device="cuda")
    before = set(vars(model))
    package.accelerate(model)
    expected = [model(x) for _ in range(8)][-1]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin[0].bias += 1
        torch.testing.assert_close([twin(x) for _ in range(8)][-1], expected + 1)
        assert package.graph_replays(twin)
    torch.testing.assert_close(model(x), expected)
    assert set(vars(package.restore(model))) == before


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@torch.no_grad()
def test_a_model_on_another_gpu_is_replayed_there(package):
    plain = torch.nn.Linear(8, 8).to("cuda:1")
    model = package.accelerate(copy.deepcopy(plain))
    for x in torch.randn(10, 4, 8, device="cuda:1"):
        torch.testing.assert_close(model(x), plain(x))
    assert package.graph_replays(model)


@torch.no_grad()
def test_an_encoder_whose_mask_hides_nothing_is_replayed(package):
    from transformers import BertConfig, BertModel

    plain = BertModel(BertConfig(num_hidden_layers=4)).bfloat16().eval().cuda()
    model = package.accelerate(copy.deepcopy(plain))
    for tokens in torch.randint(1000, 9000, (8, 2, 23), device="cuda"):
        got, wanted = (each(tokens, attention_mask=torch.ones_like(tokens))[0].float() for each in (model, plain))
        assert (got - wanted).norm() < 0.03 * wanted.norm()
    assert package.graph_replays(model) == 4
