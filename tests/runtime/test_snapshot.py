"""A snapshot sees every change to what it holds, also where it goes by the versions of dicts."""

import copy
from collections import OrderedDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernelloop.runtime.guards.snapshot import Contents, Snapshot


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
