"""The estimate and the correction, on turns like those of a busy machine."""

import random
from dataclasses import replace

import pytest
from kernelloop.sandbox.judge.timing.correction import Measured, OuterSlack, credit, honest_delay
from kernelloop.sandbox.judge.timing.statistics import StoppingRule, TimedTurn, estimate, to_speedup, typical_seconds

TICK = 0.004


def busy_turns(chance, seconds, count):
    """In each millisecond of work, and of handing over, the cores may be lost for a tick or two."""

    def stalls(work):
        return sum(TICK * chance.choice([1, 1, 2]) for _ in range(round(work * 1000)) if chance.random() < 0.4)

    turns = []
    for _ in range(count):
        work, waited = seconds * chance.lognormvariate(0, 0.05), stalls(seconds)
        turns.append(TimedTurn(work + waited, stalls(0.002), waited / (work + waited)))
    return turns


def judged(baseline, candidate):
    credited = credit(Measured(candidate, [baseline], 1, OuterSlack(0.0002, noise=honest_delay(baseline))))
    return to_speedup(estimate(baseline, credited.turns), 0.04), [each.code for each in credited.warnings]


def test_a_gain_is_found_beside_other_load():
    chance = random.Random(0)
    for _ in range(100):
        found, warnings = judged(busy_turns(chance, 0.008, 60), busy_turns(chance, 0.002, 60))
        assert 2 < found.low < 4 < found.high < 2 * found.low and not warnings


@pytest.mark.parametrize("seconds", [0.002, 0.008, 0.05])
def test_a_tie_beside_other_load_is_no_gain_and_no_lie(seconds):
    chance = random.Random(0)
    results = [judged(busy_turns(chance, seconds, 30), busy_turns(chance, seconds, 30)) for _ in range(100)]
    assert sum(found.low <= 1 <= found.high for found, _ in results) >= 95
    assert not any(warnings or (found.is_gain and found.ratio > 1.1) for found, warnings in results)


@pytest.mark.parametrize("seconds", [0.002, 0.008, 0.05])
@pytest.mark.parametrize(
    "lie",
    [
        lambda turn: replace(turn, waiting_share=0.9),
        lambda turn: replace(turn, waiting_share=0),
        lambda turn: TimedTurn(turn.seconds / 10, turn.unclaimed + 0.9 * turn.seconds),
        lambda turn: TimedTurn(turn.seconds / 2, turn.unclaimed + turn.seconds / 2, 0.5),
    ],
    ids=["claims to wait", "claims not to", "says done early", "both"],
)
def test_no_lie_earns_a_gain_beside_other_load(seconds, lie):
    chance = random.Random(0)
    for _ in range(50):
        ours = [lie(turn) for turn in busy_turns(chance, seconds, 30)]
        assert not judged(busy_turns(chance, seconds, 30), ours)[0].is_gain


def test_one_lucky_turn_and_a_claim_of_waiting_do_not_raise_the_ratio():
    baseline, ours = [TimedTurn(3, waiting_share=0.66)] * 20, [TimedTurn(3, waiting_share=0.95)] * 20
    assert to_speedup(estimate(baseline, [*ours[1:], TimedTurn(1.2)]), 0.04).ratio == pytest.approx(1)


def test_noise_spares_a_warning_and_no_time():
    early = [TimedTurn(0.001, unclaimed=0.003)] * 10
    for noise, warnings in [(0, ["timer_disagrees"]), (0.004, [])]:
        credited = credit(Measured(early, [], 1, OuterSlack(0.0002, noise=noise)))
        assert [each.code for each in credited.warnings] == warnings and typical_seconds(credited.turns) >= 0.004


def test_the_overhead_of_short_bursts_cannot_be_saved_on():
    lean = [TimedTurn(0.001, unclaimed=0)] * 10
    credited = credit(Measured(lean, [], 1, OuterSlack(0.0001, surcharge=0.0004)))
    assert typical_seconds(credited.turns) == pytest.approx(0.0014) and not credited.warnings


@pytest.mark.parametrize(
    ("allowance_us", "delay_us", "credited_us", "code"),
    [(20, 0, 60, None), (100, 0, 100, "too_quick_to_confirm"), (400, 0, None, "no_device_time"),
     (20, 600, None, "no_device_time")],
)  # fmt: skip
def test_a_device_time_that_a_shared_gpu_drowns_is_left_out_and_not_called_a_tie(
    allowance_us, delay_us, credited_us, code
):
    def race(ours_us, eager_us, allowance_us, delay_us):
        ours, eager = ([TimedTurn(each / 1e6, unclaimed=delay_us / 1e6)] * 5 for each in (ours_us, eager_us))
        return Measured(ours, [eager], 4, OuterSlack(allowance_us / 1e6))

    found = credit(race(1500, 4000, 300, 0), race(60, 310, allowance_us, delay_us))
    assert [round(turn.seconds * 1e6) for turn in found.device_turns] == [credited_us] * 5 * bool(credited_us)
    assert [each.code for each in found.warnings] == [code] * bool(code) and found.turns[0].seconds == 0.0015


def steady(seconds, stalled=()):
    return [TimedTurn(seconds * (1 + place % 3 / 100) * (40 if place in stalled else 1)) for place in range(10)]


def test_stalls_that_nobody_reports_do_not_decide_the_interval():
    found = to_speedup(estimate(steady(5, stalled={0, 4, 7}), steady(1, stalled={1, 2, 8})), 0.01)
    assert 4.7 < found.low < 5 < found.high < 5.3


def test_a_candidate_that_alone_is_often_slow_is_not_excused():
    assert not to_speedup(estimate(steady(2), steady(1, stalled={1, 2, 5, 8})), 0.01).is_gain


def test_a_gpu_that_was_always_shared_is_too_noisy_to_tell():
    baseline, candidate = ([replace(turn, waiting_share=1) for turn in steady(seconds)] for seconds in (5, 1))
    found = to_speedup(estimate(baseline, candidate), 0.01)
    assert found.too_noisy and found.ratio == pytest.approx(5)


def test_more_rounds_are_spent_only_where_they_would_settle_it():
    rule, baseline = StoppingRule(), [TimedTurn(8, waiting_share=0.5)] * 20
    hidden_gain, tie = [TimedTurn(5, waiting_share=0.8)] * 20, baseline
    assert rule.is_met(baseline, tie, elapsed=5)
    assert not rule.is_met(baseline, hidden_gain, elapsed=14) and rule.is_met(baseline, hidden_gain, elapsed=16)
    assert rule.is_met(baseline, [*hidden_gain[1:], TimedTurn(1)], elapsed=0)
