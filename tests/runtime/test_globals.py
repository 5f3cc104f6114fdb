"""Guards see a change to what a `forward` reads outside its module."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
import transformers
from kernelloop.runtime.guards.code import reachable_code
from kernelloop.runtime.guards.modules import describe_module
from kernelloop.runtime.guards.snapshot import Snapshot

SOURCE = """
import torch

class Config:
    shift = 1

CONFIG, OPTIONS, SCALES, SEEN = Config(), {"scale": 2, "inner": {"power": 1}, "calls": 0}, [1, 2], []
CONFIG.limit, TEMPERATURE = 9, torch.tensor(1.0)

def with_offset(offset):
    def set_offset(new):
        nonlocal offset
        offset = new
    return (lambda x: x + offset), set_offset

add_offset, set_offset = with_offset(0)

class Reading(torch.nn.Module):
    def forward(self, x):
        from users_options import BIAS
        x = x * project.settings.GAIN / TEMPERATURE + BIAS
        x = add_offset(x * OPTIONS["scale"] * SCALES[x.dim()] + CONFIG.shift)
        return x.clamp(max=CONFIG.limit) ** OPTIONS["inner"]["power"]

class Counting(torch.nn.Module):
    def forward(self, x):
        OPTIONS["calls"] += 1
        return x * OPTIONS["scale"]

class Collecting(torch.nn.Module):
    def forward(self, x):
        SEEN.append(x)
        return x
"""
CONSTANTS = {
    "a key": lambda own: own.OPTIONS.update(scale=3),
    "an inner key": lambda own: own.OPTIONS["inner"].update(power=2),
    "an inner dict": lambda own: own.OPTIONS.update(inner={"power": 2}),
    "an attribute": lambda own: setattr(own.CONFIG, "limit", 5),
    "a class's attribute": lambda own: setattr(own.Config, "shift", 2),
    "a closure": lambda own: own.set_offset(1),
}
OTHERS = {
    "a list": lambda own: own.SCALES.reverse(),
    "a tensor on the host": lambda own: own.TEMPERATURE.fill_(2),
    "a module in a package": lambda own: setattr(own.project.settings, "GAIN", 2),
    "an import inside it": lambda own: setattr(sys.modules["users_options"], "BIAS", 2),
}


@pytest.fixture
def own(monkeypatch):
    project, options = ModuleType("project"), ModuleType("users_options")
    project.settings = ModuleType("project.settings")
    project.settings.GAIN = options.BIAS = 1
    monkeypatch.setitem(sys.modules, "users_options", options)
    exec(SOURCE, held := {"__name__": "users_model", "project": project})
    return SimpleNamespace(**held)


@pytest.mark.parametrize("change", CONSTANTS.values(), ids=CONSTANTS)
def test_another_constant_makes_another_module(own, change):
    snapshot, before = Snapshot(model := own.Reading()), describe_module(model)
    model(torch.ones(2))
    assert snapshot.holds()
    change(own)
    assert not snapshot.holds() and describe_module(model)["facts"] != before["facts"]


@pytest.mark.parametrize("change", OTHERS.values(), ids=OTHERS)
def test_other_changes_are_seen(own, change):
    snapshot = Snapshot(own.Reading())
    change(own)
    assert not snapshot.holds()


@pytest.mark.parametrize("name", ["Counting", "Collecting"])
def test_a_call_that_writes_to_a_global_is_seen_and_leaves_the_module_the_same(own, name):
    snapshot, before = Snapshot(model := getattr(own, name)()), describe_module(model)
    model(torch.ones(2))
    assert not (snapshot.holds() or snapshot.holds_but_for_tensors()) and describe_module(model) == before


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Llama", "GPT2", "Mixtral", "Gemma2"])
def test_transformers_own_globals_stay_as_they_are(family):
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    config = getattr(transformers, f"{family}Config")(**sizes, num_attention_heads=2, num_key_value_heads=2)
    model, tokens = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.tensor([[3, 4, 5]])
    model.generate(tokens, max_new_tokens=2)
    snapshot = Snapshot(model)
    model.generate(tokens, max_new_tokens=3)
    assert snapshot.holds()


def test_a_lambda_is_told_by_its_own_text():
    lambdas = {
        "one line": (lambda x: x + 1, lambda x: x - 1),
        "other lines": lambda x: x * 1,
        "the same": lambda x: x + 1,
    }
    plus, minus, times, again = (reachable_code(x).digest for x in (*lambdas.pop("one line"), *lambdas.values()))
    assert len({plus, minus, times}) == 3 and plus == again
