"""A snapshot sees every change to what it holds, also where it goes by the versions of dicts."""

import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernelloop.runtime.graph_keys import GraphKeys
from kernelloop.runtime.guards.snapshot import Contents, Snapshot
from torch.nn.attention import SDPBackend, sdpa_kernel


def put_back(held, key):
    if key in held:
        old, held[key] = held[key], None
        held[key] = old


WRITES = {
    "set": lambda held, key: held.__setitem__(key, object()),
    "set again": lambda held, key: held.update(dict(held)),
    "put back": put_back,
    "delete": lambda held, key: held.pop(key, None),
    "default": lambda held, key: held.setdefault(key, object()),
    "clear": lambda held, key: held.clear(),
}


@given(
    kind=st.sampled_from([dict, OrderedDict]),
    keys=st.lists(st.sampled_from("abc"), unique=True),
    writes=st.lists(st.tuples(st.sampled_from([*WRITES]), st.sampled_from("abc")), max_size=4),
)
def test_it_holds_exactly_while_the_items_are_the_same(kind, keys, writes):
    held = kind((key, object()) for key in keys)
    before, contents = dict(held), Contents([{"other": 1}, held, [2]])
    for name, key in writes:
        WRITES[name](held, key)
        assert contents.holds() == (held == before)


@pytest.mark.parametrize("others", [0, 40])
def test_an_attribute_that_hot_code_sets_is_a_change(others):
    """The interpreter specialises such code, and then writes to an object's dict in a way of its own."""

    def set_to(target, value):
        target.setting = value

    target = type("Settings", (), {})()
    for number in range(others):
        setattr(target, f"other{number}", number)
    for number in range(300):
        set_to(target, number)
    for number in range(300):
        contents = Contents([vars(target)])
        assert contents.holds()
        set_to(target, -number - 1)
        assert not contents.holds()


def test_another_order_is_a_change():
    contents = Contents([held := OrderedDict(first=1, second=2)])
    held.move_to_end("first")
    assert not contents.holds()


def test_a_copy_watches_its_own_dicts():
    held, contents = copy.deepcopy([held := {"size": 1}, Contents([held])])
    assert contents.holds()
    held["size"] = 2
    assert not contents.holds()


def test_a_registry_that_loads_its_values_on_demand_is_not_asked_for_them():
    class Registry(dict):
        def values(self):
            raise ImportError

    model = torch.nn.Linear(2, 2)
    model.registry, model.table = Registry(), {}
    snapshot = Snapshot(model)
    assert snapshot.holds()
    model.table["scale"] = 2
    assert not snapshot.holds()


class Settings:
    shift = 1


class Scale:
    power = 1

    def __init__(self):
        self.factors = [1.0]

    def __call__(self, x):
        return (x * self.factors[0]) ** self.power


class Holding(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.kind, self.empty, self.scale = type("Kind", (), {"limit": 9}), type("Empty", (Settings,), {})(), Scale()
        self.skipped, self.table, self.method = set(), np.ones(3), Scale().__call__
        self.sizes, self.options, self.unread = [], {"weights": [torch.ones(1)]}, np.ones(3)

    def forward(self, x):
        self.sizes = []
        x = self.method(self.scale(x)).clamp(max=self.kind.limit) + self.empty.shift
        return x * self.table[len(self.skipped)] * self.options["weights"][0]


HIDDEN = {
    "a class": lambda model, patch: setattr(model.kind, "limit", 5),
    "an empty object": lambda model, patch: setattr(model.empty, "shift", 2),
    "its class": lambda model, patch: patch.setattr(Settings, "shift", 2),
    "a callable": lambda model, patch: model.scale.factors.insert(0, 2.0),
    "its own class": lambda model, patch: patch.setattr(Scale, "power", 2),
    "a method's object": lambda model, patch: setattr(model.method.__self__, "power", 2),
    "a set": lambda model, patch: model.skipped.add(3),
    "an array": lambda model, patch: model.table.fill(2),
    "another tensor": lambda model, patch: setattr(model, "options", {"weights": [torch.zeros(1)]}),
    "the list that a call has put in": lambda model, patch: model.sizes.append(1),
}


@pytest.mark.parametrize("change", HIDDEN.values(), ids=HIDDEN)
def test_a_setting_is_watched_in_any_kind_of_object(change, monkeypatch):
    snapshot = Snapshot(model := Holding())
    model(torch.ones(2)), model.unread.fill(2)
    assert snapshot.holds()
    change(model, monkeypatch)
    assert not snapshot.holds() and not snapshot.holds()


def test_a_hook_is_seen_in_a_table_that_was_emptied_by_replacing_it():
    snapshot = Snapshot(model := torch.nn.Sequential(torch.nn.ReLU()))
    model[0]._forward_hooks = OrderedDict()
    assert snapshot.holds()
    model[0].register_forward_hook(print)
    assert not snapshot.holds()


def test_a_large_array_is_compared_only_for_what_may_keep_its_values():
    (model := Holding()).table = np.ones(10_000)
    for_a_graph, for_compiled_code = Snapshot(model, []), Snapshot(model)
    model.table[-1] = 2
    assert not for_a_graph.holds() and for_compiled_code.holds()


def test_the_calls_that_another_packages_stand_in_counts_are_no_change():
    (model := Holding()).scale = type("DropIn", (Scale,), {"is_stand_in": True})()
    snapshot, model.scale.kernel_calls = Snapshot(model), 1
    assert snapshot.holds()


def test_calls_under_other_backend_settings_get_other_graphs():
    keys, call = GraphKeys(), ((torch.ones(2),), {})
    before = keys.of(*call)
    for setting in (sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=True, allow_tf32=False)):
        with setting:
            assert keys.of(*call) != before
    assert keys.of(*call) == before
