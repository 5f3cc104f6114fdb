"""A compiled plan gives the plain model's results, and passes on whatever was not verified."""

import copy
import importlib
import json
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernelloop.optimizer.packaging.package import package_files
from kernelloop.optimizer.plans import Plan
from kernelloop.optimizer.records import Recipe
from kernelloop.optimizer.workload.entries import EntryLog, harmless_calls, installed
from kernelloop.runtime.guards.calls import parts_of, signature_of
from kernelloop.runtime.guards.snapshot import holders_in
from kernelloop.runtime.warm_up import NoOutline, make_call, outline_of_call
from torch import nn

from kernelloop.folders import write_folder

CPU = torch.device("cpu")


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.gain = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5)), 2.0

    def forward(self, x, shift=None):
        return self.inner(x) * self.gain + torch.randn_like(x) + (0 if shift is None else shift)


@pytest.fixture
def compiles(monkeypatch):
    """The graphs that reached Inductor. They run as they are: the studies' tests have the real one."""
    graphs = []
    monkeypatch.setattr(
        importlib.import_module("torch._inductor"), "compile", lambda x, *_: graphs.append(x) or x.forward
    )
    return graphs


@pytest.fixture
def package(tmp_path, monkeypatch, compiles):
    model = Noisy().eval()
    with torch.no_grad(), installed([log := EntryLog(model, "")]):
        for rows in (3, 5, 9):
            model(torch.randn(rows, 8))
    entry = log.entry(harmless_calls(log, holders_in(model), CPU))
    name = f"compiled_{tmp_path.name}"
    write_folder(package_files([], Recipe(plan=Plan(compile_mode="default"), entries=[entry])), tmp_path / name)
    monkeypatch.syspath_prepend(tmp_path)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using the reference")
        yield importlib.import_module(name)


class Twins:
    def __init__(self, package):
        self.plain = Noisy().eval()
        self.fast, self._package = package.accelerate(copy.deepcopy(self.plain)), package

    def is_served(self, call=lambda model: model(torch.ones(4, 8))):
        before, results = self._package.usage(self.fast).kernel_calls, []
        for model in (self.plain, self.fast):
            torch.manual_seed(3)
            results.append([call(model), torch.rand(1)])
        torch.testing.assert_close(*results)
        return self._package.usage(self.fast).kernel_calls > before


CHANGES = {
    "inner hook": lambda model: model.inner[0].register_forward_hook(lambda *call: call[-1] + 1),
    "inner forward": lambda model: setattr(model.inner[0], "forward", torch.sin),
    "other child": lambda model: model.inner.append(nn.Tanh()),
    "setting": lambda model: setattr(model, "gain", 3.0),
    "mode": lambda model: model.train(),
    "subclass": lambda model: setattr(
        model.inner[0], "__class__", type("Mine", (nn.Linear,), {"forward": lambda _, x: -x})
    ),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_model_goes_to_the_reference(package, change):
    twins = Twins(package)
    assert twins.is_served()
    for model in (twins.plain, twins.fast):
        change(model)
    assert not twins.is_served()


def test_new_weights_sizes_and_keywords_are_served_and_other_forms_are_not(package):
    twins = Twins(package)
    for model in (twins.plain, twins.fast):
        model.inner[0].weight.data += 1
        model.inner[0].bias = nn.Parameter(torch.ones(8))
    assert twins.is_served() and twins.is_served(lambda model: model(x=torch.ones(700, 8), shift=None))
    with pytest.warns(UserWarning, match=r"shift is of the type float, and was absent.*cover\(model\)"):
        assert not twins.is_served(lambda model: model(torch.ones(4, 8), 1.0))
    assert not twins.is_served(torch.autocast("cpu")(lambda model: model(torch.ones(4, 8))))
    assert not twins.is_served(torch.enable_grad()(lambda model: model(torch.ones(4, 8))))
    assert not twins.is_served(lambda model: torch.vmap(model, randomness="same")(torch.ones(2, 4, 8)))


def test_build_leaves_nothing_to_compile_and_no_trace(package, compiles):
    twins, calls = Twins(package), []
    twins.fast.register_forward_hook(lambda *_: calls.append(1))
    state = torch.get_rng_state()
    package.build()
    assert compiles and not calls and torch.get_rng_state().equal(state)
    built = len(compiles)
    assert all(twins.is_served(lambda model, rows=rows: model(torch.ones(rows, 8))) for rows in (3, 9, 77))
    assert len(compiles) == built


def test_copies_threads_and_restore(package):
    twins = Twins(package)
    assert twins.is_served()
    for duplicate in (copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))):
        twins.fast = duplicate(twins.fast)
        for model in (twins.plain, twins.fast):
            model.inner[0].weight.data *= 2
        assert twins.is_served()
    with ThreadPoolExecutor(4) as pool:
        means = [*pool.map(torch.no_grad()(lambda x: twins.fast(torch.full((4000, 8), x)).mean(0)), [0.0, 1.0] * 8)]
    for mean, x in zip(means, [0.0, 1.0] * 8, strict=True):
        torch.testing.assert_close(mean, 2 * twins.plain.inner(torch.full((8,), x)), atol=0.1, rtol=0)
    assert vars(package.restore(twins.fast)).keys() == vars(twins.plain).keys()


def test_without_a_compiler_the_reference_serves(package, monkeypatch):
    monkeypatch.setattr("torch._inductor.compile", lambda *_: 1 / 0)
    twins = Twins(package)
    with pytest.warns(UserWarning, match="torch.compile failed: ZeroDivisionError"):
        twins.is_served()
    assert not twins.is_served()


def test_a_frame_that_dynamo_fails_on_runs_plainly_and_those_inside_it_are_compiled(package, compiles, monkeypatch):
    def compile_inner(code, *rest, **how):
        if code.co_filename.endswith("compiled.py"):  # As torch 2.11 does around a model that `runpy` has loaded.
            raise ModuleNotFoundError("No module named '<run_path>'")
        return trace(code, *rest, **how)

    trace = torch._dynamo.convert_frame.compile_frame
    monkeypatch.setattr("torch._dynamo.convert_frame.compile_frame", compile_inner)
    assert Twins(package).is_served() and compiles


def test_a_model_that_a_call_changes_is_not_warmed_up():
    model = nn.BatchNorm1d(4)
    with torch.no_grad(), installed([log := EntryLog(model, "")]):
        model(torch.randn(5, 4))
    before = copy.deepcopy(model.state_dict())
    assert log.outlines and not harmless_calls(log, holders_in(model), CPU)
    torch.testing.assert_close(model.state_dict(), before)


tensors = st.builds(
    lambda shape, dtype, flip: torch.full(shape, 77).to(dtype).transpose(0, -flip),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from([torch.bfloat16, torch.int64, torch.bool]),
    st.booleans(),
)
arguments = st.recursive(
    tensors | st.sampled_from([None, True, 3, 0.5, "mean", torch.float16, dict]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from(["a", 0]), inner)
        | st.builds(lambda held: Holder(held), inner)
    ),
    max_leaves=6,
)


class Holder:
    def __init__(self, held):
        self.held = held


@given(arguments)
@torch.no_grad()
def test_a_made_up_call_has_the_form_and_sizes_of_the_real_one_and_none_of_its_values(argument):
    text, made = json.dumps(outline_of_call((argument,), {"again": argument})), []
    make_call(lambda *args, **kwargs: made.append(parts_of(args, kwargs, None)), json.loads(text), CPU)
    assert signature_of(made[0]) == signature_of(parts_of((argument,), {"again": argument}, None)) and "77" not in text


@pytest.mark.parametrize("argument", ["What is my password?", threading.Lock(), SimpleNamespace(callback=print)])
def test_a_call_with_a_text_or_code_has_no_outline(argument):
    with torch.no_grad(), pytest.raises(NoOutline):
        outline_of_call((argument,), {})
