"""What the proposers choose, given a history."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernelloop.agent.brief import Brief
from kernelloop.agent.history import History
from kernelloop.agent.models.base import TokenLimits
from kernelloop.agent.prompts.guidance import comparison, profile_lines
from kernelloop.agent.prompts.rendering import Prompts
from kernelloop.agent.proposers.asker import Asker
from kernelloop.agent.proposers.knobs import read_knobs, set_knobs
from kernelloop.agent.proposers.model import ModelProposer
from kernelloop.agent.proposers.tuner import MOST_SETTINGS, Tuner
from kernelloop.agent.run.limits import Limits
from kernelloop.agent.settings import RunSettings
from kernelloop.problems.findings import Draw
from kernelloop.sandbox import verdict as records
from kernelloop.sandbox.options import Options
from kernelloop.sandbox.times import CaseResult, KernelTime, Speedup, Timing

from kernelloop.errors import ProblemError

TUNABLE = 'KNOBS = {"TILE": [8, 16, 32, 64, 128], "UNROLL": [1, 2, 4, 8]}\nTILE = 8  # é\nUNROLL: int = 1\n'
GPU = records.Environment(device="cuda:0", hardware="Some GPU", arch="9.0", cores=132, bandwidth_gbps=3352.0)
NOISE = Draw(operator="randn", distribution="normal", shape=[4096], dtype="float32", device="cuda", count=64)


@pytest.fixture
def proposer(wasteful):
    def proposer(**settings):
        report = records.ProblemReport(environment=GPU, rng="stream", draws=[NOISE])
        never_asked = SimpleNamespace(limits=TokenLimits())
        return ModelProposer(
            Asker(never_asked, RunSettings(**settings), Prompts(), Brief.of(wasteful, report, Options()))
        )

    return proposer


def prompt_of(plan):
    return plan.write.args[0].text


def test_a_failure_is_repaired_a_bounded_number_of_times(proposer, entry):
    chain = [entry(1), entry(2, parent=1), entry(3, parent=2)]
    plans = [proposer(repairs=2).plan(History(chain[:length]), []) for length in (1, 2, 3)]
    assert [plan.label for plan in plans] == ["repair of 1", "repair of 2", "new idea"]
    assert "fault 2" in prompt_of(plans[1]) and "fault 3" in prompt_of(plans[2])


def test_requests_underway_spread_over_the_failures_and_the_beam(proposer, entry):
    history = History([entry(number, 1 + number, origin="user") for number in (1, 2, 3, 4)] + [entry(5, origin="user")])
    underway = []
    for _ in range(9):
        underway.append(proposer(beam=3).plan(history, underway))
    parents = [plan.parent for plan in underway]
    assert [parents.count(f"attempt{number}") for number in (1, 2, 3, 4, 5)] == [0, 1, 2, 4, 1]
    assert None in parents, "Now and then it asks for a new idea."


def test_a_prompt_has_the_facts_and_stays_bounded(proposer, entry):
    history = History([entry(1, 3.0, source="best = 1\n" * 900), *map(entry, range(2, 300))])
    roomy, tight = (prompt_of(proposer(prompt_tokens=limit).plan(history, [])) for limit in (24_000, 2_000))
    for fact in ("Some GPU", "3352 GB/s", "64 x randn(4096)", "kernelloop/rng.cuh", "KNOBS", "3.00x", "fault 298"):
        assert fact in roomy and fact in tight
    assert "best = 1" in roomy and "best = 1" not in tight and "fault 200" not in roomy


def test_a_users_template_replaces_ours(tmp_path):
    (tmp_path / "draft.md.j2").write_text("Try number {{ turn }}.")
    assert Prompts(tmp_path).render("draft.md.j2", turn=3) == "Try number 3."
    with pytest.raises(ProblemError, match="'turn' is undefined"):
        Prompts(tmp_path).render("draft.md.j2")
    (tmp_path / "repair.md.j2").write_text("\n{% if %}")
    with pytest.raises(ProblemError, match=r"repair\.md\.j2, line 2"):
        Prompts(tmp_path).check()


def test_the_tuner_climbs_to_the_best_setting_without_repeats(entry):
    def speed(source):
        tile, unroll = (knob.value for knob in read_knobs(source))
        return 9 - abs(tile - 32) / 32 - abs(unroll - 4) / 4

    history = History([entry(1, speed(TUNABLE), source=TUNABLE)])
    while plan := Tuner(beam=3).plan(history, []):
        source, parent = plan.write.source, plan.parent.removeprefix("attempt")
        assert history.first_with(source) is None
        history.put(entry(history.next_number, speed(source), parent=parent, origin="tuner", source=source))
    assert [speed(one.proposal.source) for one in history.beam(3)] == [9]
    assert len(history.tries) <= MOST_SETTINGS + 1


@pytest.mark.parametrize("source", ["KNOBS = 3", "KNOBS = {'A': [1]}", "KNOBS = {'A': 1}\nA = 1", "KNOBS = f()", "(("])
def test_knobs_in_another_form_are_passed_over(source):
    assert read_knobs(source) == []


@given(*[st.integers() | st.booleans() | st.text(max_size=5) | st.floats(allow_nan=False, allow_infinity=False)] * 2)
def test_setting_knobs_changes_them_and_nothing_else(first, second):
    source = "KNOBS = {'A': [1], 'B': [2]}\nnote = 'é\x0c A = 1'; A, B = 1, 2\nC = A\n"
    names = {}
    exec(set_knobs(source, {"A": first, "B": second}), names)
    assert [names[name] for name in ("A", "B", "C", "note")] == [first, second, first, "é\x0c A = 1"]


def test_noise_does_not_end_a_plateau(entry):
    limits = Limits.of(RunSettings(plateau=2), "cpu", asks_model=True)
    assert limits.reached(History([entry(1, 2.0), entry(2, 2.01), entry(3)]), 0).ending == "plateau"
    assert limits.reached(History([entry(1, 2.0), entry(2, 2.5), entry(3)]), 0) is None


def test_the_default_time_ends_only_a_search_that_has_a_gain(entry):
    limits = Limits.of(RunSettings(), "cpu", asks_model=False)
    assert limits.out_of_time(History([entry(1, 1.01)]), 1000) is None
    assert limits.out_of_time(History([entry(1, 1.5)]), 1000).ending == "seconds"


def test_a_gain_that_noise_hid_is_measured_again(entry):
    wide = {"eager": Speedup(ratio=19, low=0.4, high=900)}
    hidden = entry(2).model_copy(update={"verdict": records.Verdict(status="correct", feedback="", speedup=wide)})
    assert History([entry(1, 1.01), hidden]).contenders(3) == [hidden]
    assert History([entry(1, 1.01)]).contenders(3) == []


@pytest.mark.parametrize(
    ("floors", "said", "unsaid"),
    [
        ({"compute_floor_us": 38}, "Little is left", "tensor cores"),
        ({"compute_floor_us": 10, "floor_needs_tensor_cores": True}, "on tensor cores is 10.0 us", "Little is left"),
        ({"compute_floor_us": 2000}, "writing the outputs is 5.0 us", "Little is left"),
        ({"floor_us": 400}, "avoids traffic", "Little is left"),
        (
            {"host_us": 9, "device_times": {"candidate": Timing(median_us=20, calls=9, samples_us=[20])}},
            "4.0 times",
            "by launching",
        ),
    ],
)
def test_a_floor_is_given_only_with_what_it_assumes(entry, floors, said, unsaid):
    times = {"candidate": Timing(median_us=40, calls=9, samples_us=[40])}
    case = CaseResult(name="a", weight=1, times=times, speedup={}, confirmable_us=1, **{"floor_us": 5} | floors)
    text = "\n".join(profile_lines(entry(1, 2.0).verdict.model_copy(update={"cases": [case], "environment": GPU})))
    assert said in text and unsaid not in text


def test_feedback_on_a_correct_kernel_says_where_the_time_goes(entry):
    kernel = KernelTime(name="fused", launches=3, total_us=10, custom=True, counters={"DRAM %": 41.0})
    times = {"candidate": Timing(median_us=40, calls=9, samples_us=[40])}
    case = CaseResult(name="a", weight=1, times=times, speedup={}, confirmable_us=1, floor_us=5, kernels=[kernel])
    resources = records.KernelResources(name="fused", registers=255, spill_bytes=96, shared_bytes=512)
    build = records.BuildReport(name="x", ok=True, cuda=True, path="split", seconds=1, kernels=[resources])
    verdict = entry(1, 2.0).verdict.model_copy(update={"cases": [case], "builds": [build], "environment": GPU})
    text = "\n".join(profile_lines(verdict))
    for fact in ("3 launch", "only 25%", "8.0 times", "255 registers", "spills 96 B", "512 B shared", "DRAM % 41"):
        assert fact in text
    assert "2.00 times faster" in comparison(verdict, entry(2, 1.0).verdict)
    assert "within the noise" in comparison(verdict, entry(2, 2.02).verdict)


@pytest.mark.parametrize(
    ("call_us", "counters", "said"),
    [
        (90, {}, "Limited by launching"),
        (41, {}, "Limited by memory access"),
        (41, {"dram_throughput_percent": 88, "compute_throughput_percent": 9}, "only fewer bytes"),
        (41, {"dram_throughput_percent": 8, "compute_throughput_percent": 9, "occupancy_percent": 12}, "more blocks"),
    ],
)
def test_a_correct_kernel_is_told_what_limits_it(entry, call_us, counters, said):
    kernel = KernelTime(name="fused", launches=1, total_us=40, custom=True, counters=counters)
    times = {"candidate": Timing(median_us=call_us, calls=9, samples_us=[call_us])}
    case = CaseResult(name="a", weight=1, times=times, speedup={}, confirmable_us=1, floor_us=5, kernels=[kernel])
    text = "\n".join(profile_lines(entry(1, 2.0).verdict.model_copy(update={"cases": [case], "environment": GPU})))
    assert said in text
