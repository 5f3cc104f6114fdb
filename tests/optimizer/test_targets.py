"""Kinds of call and their ranges, by which a verdict on a few calls covers many."""

import copy
import itertools
import math
import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernelloop.optimizer.workload.entries import EntryLog, installed, taps_for
from kernelloop.optimizer.workload.messages import Survey
from kernelloop.optimizer.workload.recorder import sample_calls, write_target
from kernelloop.optimizer.workload.shares import Rates, Work
from kernelloop.optimizer.workload.stretching import Cost, Metered, stretched
from kernelloop.optimizer.workload.targets import CallKind, SeenCall, groups_of
from kernelloop.problems.captured.recording import Recording, all_sizes, draw_sizes, resized
from kernelloop.runtime.guards.calls import parts_of, signature_of, size_out_of_range
from kernelloop.runtime.guards.modules import facts_of


def attention_call(batch, new, past, index=1):
    layers = [SimpleNamespace(keys=torch.randn(batch, past + at, 4), used=past + at) for at in (-index, 0, 1)]
    hidden = torch.randn(batch, 8, new).transpose(1, 2)
    return [(hidden,), {"mask": torch.ones(new, past + new, dtype=torch.bool), "cache": SimpleNamespace(layers=layers)}]


def parts(call):
    return parts_of(*call, 1)


def form_of(parts):
    return signature_of(parts).form


def sizes_of(parts):
    return [*signature_of(parts).sizes.values()]


def are_in_range(sizes, ranges):
    return size_out_of_range(dict(enumerate(sizes)), dict(enumerate(ranges))) is None


def kind_of(shapes):
    calls = [SeenCall("", at, sizes_of(parts(attention_call(*shape)))) for at, shape in enumerate(shapes)]
    form, sizes = signature_of(parts(attention_call(*shapes[0])))
    return CallKind(0, form, [*sizes], calls)


sizes = st.tuples(st.integers(2, 4), st.integers(2, 9), st.integers(10, 40))


@given(st.lists(sizes, min_size=1, max_size=6), st.integers())
def test_recorded_and_drawn_calls_are_in_range_and_a_longer_one_is_not(shapes, seed):
    kind = kind_of(shapes)
    assert all(are_in_range(call.sizes, kind.ranges) for call in kind.calls)
    wanted = all_sizes(kind.ranges, draw_sizes(kind.size_facts(), random.Random(seed)))
    drawn = parts(resized(attention_call(*shapes[0]), 1, wanted))
    assert (form_of(drawn), sizes_of(drawn)) == (kind.form, wanted) and are_in_range(wanted, kind.ranges)
    assert not are_in_range(sizes_of(parts(attention_call(*shapes[0][:2], 41))), kind.ranges)


def test_sizes_that_went_together_stay_together():
    ranges = kind_of([(2, 3, 10), (4, 9, 17), (3, 2, 40)]).ranges
    unseen = attention_call(4, 5, 23)
    assert are_in_range(sizes_of(parts(unseen)), ranges)
    unseen[1]["mask"] = torch.ones(5, 27, dtype=torch.bool)
    assert not are_in_range(sizes_of(parts(unseen)), ranges)


class Layer(torch.nn.Module):
    def __init__(self, number, width=4):
        super().__init__()
        self.number, self.width, self.config = number, width, SimpleNamespace(read=1, unread=number)
        self.inner = torch.nn.Linear(width, width)

    def forward(self, x):
        return self.inner(x) * self.config.read


def test_instances_are_alike_but_for_their_number_and_never_by_name_alone():
    model = torch.nn.Sequential(Layer(0), Layer(1), Layer(2, width=64))
    _, layers, linears = groups_of(model)
    assert (layers.index_names, list(layers.configuration_of.values())) == (["number"], [0, 0, 1])
    assert linears.is_inside(layers) and not layers.is_inside(linears) and linears.index_names == []

    changed = copy.deepcopy(model[0])
    changed.config.read = 2
    namesake = type("Layer", (Layer,), {"forward": lambda self, x: x})(0)
    assert facts_of(model[0], ["number"]) == facts_of(model[1], ["number"])
    assert all(facts_of(each, ["number"]) != facts_of(model[0], ["number"]) for each in (changed, namesake))


class Shifting(torch.nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def forward(self, x):
        return x.roll(self.shift, 1)


def test_a_setting_that_looks_like_an_index_is_one_only_if_the_result_does_not_depend_on_it():
    model = torch.nn.Sequential(Shifting(0), Shifting(3), Layer(0), Layer(1))
    _, shifting, layers, _ = groups = groups_of(model)
    with torch.no_grad():
        sample_calls(groups, lambda: model(torch.arange(8.0).view(2, 4)))
    assert (shifting.index_names, len(shifting.configurations), layers.index_names) == ([], 2, ["number"])


@pytest.mark.parametrize(("width", "rows", "typical"), [(8, [1, 64], 64), (256, [100] + [1] * 20, 1)])
@torch.no_grad()
def test_a_kernel_is_timed_on_the_call_where_the_memory_traffic_is(width, rows, typical):
    groups = groups_of(model := torch.nn.Linear(width, width))
    samples = sample_calls(groups, lambda: [model(torch.ones(count, width)) for count in rows])["Linear"]
    assert [len(each.call[0][0]) for each in samples if each.weight] == [typical]


@torch.no_grad()
def test_a_size_that_is_both_sides_of_an_image_counts_twice_in_what_is_drawn():
    (group,) = groups_of(model := torch.nn.ReLU())
    shapes = [(batch, channels, side, side) for batch in (1, 8) for channels, side in [(4, 32), (64, 3)]]
    sample_calls([group], lambda: [model(torch.ones(shape)) for shape in shapes])
    facts = group.commonest_kinds[0].size_facts()
    drawn = {math.prod(all_sizes(facts["sizes"], draw_sizes(facts, random.Random(seed)))) for seed in range(200)}
    assert 8 * 4 * 32 * 32 < max(drawn) <= 4 * (8 * 4 * 32 * 32)


class Weighted(torch.nn.Module):
    def forward(self, x, shares, ids):
        return x * shares[:, :1] + ids[:, None]


@torch.no_grad()
def test_a_larger_call_has_rows_of_its_own_and_valid_shares_and_indices(tmp_path):
    def run():
        for rows in (1, 1, 3):
            model(torch.rand(rows, 8) + 1, torch.randn(rows, 4).softmax(-1), torch.randint(5, (rows,)))

    (group,) = groups_of(model := Weighted())
    write_target(group, sample_calls([group], run)["Weighted"], None, [], torch.device("cpu"), tmp_path / "target")
    recording = Recording(tmp_path / "target")
    first, again = ((torch.manual_seed(1), recording.call("call0", size0=100)[0])[1] for _ in "ab")
    x, shares, ids = first
    assert len(x.unique(dim=0)) == 100 and x.min() >= 1 and x.max() <= 2 and ids.max() < 5
    torch.testing.assert_close((shares.sum(-1), first), (torch.ones(100), again))


@pytest.mark.parametrize(
    ("rows", "columns", "has_raced"), [([0, 1], [1, 0], False), ([[1], [0]], [0, 2], False), ([1, 1], [2, 2], True)]
)
def test_two_writes_to_one_place_are_a_race(rows, columns, has_raced):
    table, indices = torch.zeros(2, 3), (torch.tensor(rows), torch.tensor(columns))
    with (meter := Metered()):
        table.index_put_(indices, torch.arange(2.0))
    assert meter.has_raced == has_raced


def test_attention_costs_the_scores_that_its_truth_holds():
    with (meter := Metered()):
        torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 2, 500, 4))
    assert meter.cost.moved_bytes > 2 * 500 * 500 * 4


def test_a_float_that_varies_has_a_range_and_one_that_does_not_has_its_value():
    def call(step, scale=0.5):
        return parts([(torch.ones(2), step), {"scale": scale}])

    form, sizes = signature_of(call(0.0))
    kind = CallKind(0, form, [*sizes], [SeenCall("", 0, sizes_of(call(step))) for step in (0.1, 0.9, 0.4)])
    wanted = all_sizes(kind.ranges, draw_sizes(kind.size_facts(), random.Random(5)))
    assert sizes_of(parts(resized([(torch.ones(2), 0.1), {"scale": 0.5}], 1, wanted))) == wanted
    served = [are_in_range(sizes_of(each), kind.ranges) for each in (call(0.77), call(1.0), call(0.4, scale=0.6))]
    assert served == [True, False, False] and form_of(call(1)) != kind.form


def test_ranges_are_widened_as_far_as_the_module_takes_them_and_its_calls_stay_cheap():
    ranges = [{"low": 3, "high": 20, "sum_of": []} for _ in range(3)] + [{"low": 6, "high": 40, "sum_of": [0, 1]}]

    def cost_at(sizes):
        return Cost(sizes["size0"] + 1000 * sizes["size1"] ** 2, 0) if 2 <= sizes["size2"] <= 100 else None

    found = [(rule["low"], rule["high"]) for rule in stretched(ranges, cost_at, "cpu")]
    assert found == [(1, 8192), (1, 256), (3, 64), (2, 8448)]


def test_a_view_with_gaps_keeps_them_at_other_sizes():
    call = [(torch.randn(4, 9, 8)[:, -1],), {}]
    smaller = resized(copy.deepcopy(call), None, [3, 8])
    assert form_of(parts(smaller)) == form_of(parts(call)) and smaller[0][0].equal(call[0][0][:3])


@torch.no_grad()
def test_layers_are_recorded_with_the_mask_that_transformers_makes_inside_a_graph():
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(hidden_size=8, num_attention_heads=2, intermediate_size=8, num_hidden_layers=1)).eval()
    masks, tokens = [], torch.ones(2, 5, dtype=torch.long)
    model.encoder.layer[0].register_forward_pre_hook(lambda _, args: masks.append(args[1]))
    with installed([log := EntryLog(model, "")]):
        plain = model(tokens, attention_mask=tokens)
    with installed(
        taps_for(model, Survey(entries=[log.entry([])], has_calls_without_cache=log.has_calls_without_cache))
    ):
        torch.testing.assert_close(model(tokens, attention_mask=tokens)[0], plain[0])
    model(tokens, attention_mask=tokens)
    assert [each is None for each in masks] == [True, False, True]


def test_a_device_that_is_often_taken_away_keeps_its_rates(monkeypatch):
    clock = itertools.accumulate(itertools.cycle([0.5, 0.5, 0.001, 0.5]))
    monkeypatch.setattr("kernelloop.optimizer.workload.shares.time", SimpleNamespace(perf_counter=lambda: next(clock)))
    assert round(Rates.of(torch.device("cpu"), Work()).flops_a_second / (2 * 512**3)) == 1000


def test_a_cut_mask_still_shows_each_sequence_a_token():
    padded = torch.arange(6) >= torch.tensor([[0], [4], [6]])
    (cut,) = resized([padded], None, [3, 2])
    assert cut.tolist() == [[True, True], [False, True], [False, False]]


WRITES = {
    "by indexing": (lambda cache, at: cache.__setitem__((slice(None), at), torch.randn(2, 3)), True),
    "by index_copy_": (lambda cache, at: cache.index_copy_(1, at, torch.randn(2, 3)), True),
    "in other rows": (lambda cache, at: cache.index_put_((torch.tensor([0, 0, 1]), at), torch.randn(3)), False),
    "of one value": (lambda cache, at: cache.__setitem__((slice(None), at), 1.0), False),
    "that adds up": (lambda cache, at: cache[0].index_put_((at,), torch.randn(3), accumulate=True), False),
}


@pytest.mark.parametrize(("write", "races"), WRITES.values(), ids=WRITES)
def test_a_size_at_which_repeated_positions_race_is_noticed(write, races):
    for positions, expected in [([0, 1, 2], False), ([0, 1, 0], races)]:
        with Metered() as meter:
            write(torch.zeros(2, 8), torch.tensor(positions))
        assert meter.has_raced == expected
