"""Which plan wins, and where its gain is said to come from."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernelloop.optimizer.plans import Plan, PlanResult, compiled_plans, on_one_scale, sources_of_gain
from kernelloop.optimizer.records import StudyProgress, StudySettings
from kernelloop.optimizer.standings import Entrant, Standings, beats
from kernelloop.optimizer.workload.messages import Survey
from kernelloop.sandbox.times import Speedup

GRAPHS, COMPILED = Plan(cuda_graphs=True, fixed_caches=True), Plan(compile_mode="default")
KERNELS = GRAPHS.model_copy(update={"kernels": ("Layer",)})
ALL = KERNELS.model_copy(update={"compile_mode": "default"})


def times(ratio, margin=1.05):
    return Speedup(ratio=ratio, low=ratio / margin, high=ratio * margin)


def test_a_plan_is_far_behind_by_its_own_race_and_not_by_eagers_times():
    standings = Standings(None, [], None)
    standings.compare(COMPILED, Plan(), times(12))
    standings.compare(KERNELS, COMPILED, times(1.5))
    standings.best = Entrant(KERNELS, speedup=times(11))
    assert standings.is_far_behind(COMPILED, 1.3) and not standings.is_far_behind(COMPILED, 2)
    assert not standings.is_far_behind(GRAPHS, 1.3)


def test_a_tie_goes_to_the_simpler_plan():
    assert beats(ALL, COMPILED, times(1.1)) and not beats(ALL, COMPILED, times(1.04))
    assert beats(COMPILED, ALL, times(0.995)) and not beats(COMPILED, ALL, times(0.96))
    assert beats(COMPILED, GRAPHS, times(1.04)) and not beats(COMPILED, GRAPHS, times(1.01))
    tuned = Plan(compile_mode="max-autotune")
    assert beats(tuned, COMPILED, times(1.1)) and not beats(tuned, COMPILED, times(1.04))


def test_no_gain_is_put_down_to_kernels_that_the_plan_does_not_have():
    sources = sources_of_gain(GRAPHS, {GRAPHS: times(1.9), KERNELS: times(1.5)})
    assert {part: each.ratio for part, each in sources.items()} == {"CUDA graphs": 1.9}


@given(st.lists(st.floats(0.2, 50), min_size=3, max_size=3))
def test_the_parts_factors_multiply_to_the_whole(ratios):
    sources = sources_of_gain(ALL, dict(zip((GRAPHS, KERNELS, ALL), map(times, ratios), strict=True)))
    assert sources.keys() == {*ALL.parts} and sources["kernels"].ratio == pytest.approx(ratios[1] / ratios[0], 1e-3)
    assert math.prod(each.ratio for each in sources.values()) == pytest.approx(ratios[2], 1e-3)


@pytest.mark.parametrize(
    ("device", "modes"),
    [("cpu", {"default", "max-autotune"}), ("cuda", {"default", "reduce-overhead", "max-autotune"})],
)
def test_each_plain_mode_is_a_plan(device, modes):
    plans = compiled_plans(device, Survey(), is_bound_by_launching=False)
    assert {plan.compile_mode for plan in plans if plan.is_peer} == modes
    assert len({plan.name for plan in plans}) == len(plans)


@pytest.mark.parametrize(
    ("given", "eager_only"),
    [
        ({}, False),
        ({"search": {"options": {"device": "cpu"}}}, False),
        ({"search": {"options": {"baselines": ["eager"]}}}, True),
        ({"search": {"options": {"baselines": ["eager"]}}, "eager_only": False}, False),
    ],
)
def test_torch_compile_is_raced_unless_a_request_leaves_it_out(given, eager_only):
    settings = StudySettings.model_validate(given)
    assert settings.eager_only == StudySettings.model_validate_json(settings.model_dump_json()).eager_only == eager_only


def test_a_study_from_before_plans_ships_its_kernels_and_graphs():
    decisions = [{"target": x, "class_name": x, "kept": x == "A", "reason": ""} for x in "AB"]
    stored = StudyProgress.model_validate({"decisions": decisions, "cuda_graphs": times(2).model_dump()})
    assert stored.shipped.plan == Plan(kernels=("A",), cuda_graphs=True)


def test_plans_from_races_at_different_speeds_are_ordered_as_they_were_judged():
    def result(plan, seconds, ratio=None):
        speedup = ratio and Speedup(ratio=ratio, low=ratio, high=ratio)
        return PlanResult(name=plan.name, plan=plan, seconds=seconds, speedup=speedup, reason="")

    raced = [result(Plan(), 12), result(Plan(kernels=("A",)), 9, 2), result(Plan(compile_mode="default"), 5, 1.5)]
    assert [each.seconds for each in on_one_scale([*raced, result(Plan(loss_head=True), None)])] == [12, 6, 8, None]
