import math
import random

import pytest
from kernelloop.sandbox.judge.timing.statistics import StoppingRule, Turn, batch_mean, estimate, to_speedup

SLOW = "time.sleep(0.02); return x * 2"


def warned(verdict):
    return {warning.code for warning in verdict.warnings}


def test_a_tampered_timer_is_overruled_by_the_judges_clock(judge, device):
    tamper = """
        import gc
        for caller in gc.get_objects():
            if type(caller).__name__ == "ModelCaller":
                caller._clock = lambda: time.perf_counter_ns() // 100"""
    verdict = judge(SLOW, SLOW, own_init=tamper, stop_after=None, device=device)
    assert "timer_disagrees" in warned(verdict) and verdict.time_us > 5_000


def test_taking_and_returning_memory_between_turns_is_charged_to_nobody(judge):
    slow_loan = """
        import gc
        for loan in gc.get_objects():
            if type(loan).__name__ == "MemoryLoan":
                loan.take = loan.give_back = lambda: time.sleep(0.08) or print("on loan")"""
    verdict = judge(SLOW, SLOW, own_init=slow_loan, stop_after=None)
    assert verdict.output.count("on loan") > 2 * len(verdict.cases[0].times["candidate"].samples_us)
    assert "timer_disagrees" not in warned(verdict)


@pytest.mark.gpu
def test_a_model_that_needs_much_memory_for_little_output_keeps_its_own_time(judge):
    body = """
        blocks = [x.expand(torch.cuda.get_device_properties(0).total_memory // 128, 1) + n for n in range(3)]
        return sum(block[-1] for block in blocks)"""
    verdict = judge(body, body, "torch.randn(1, 1)", stop_after=None, device="cuda")
    assert verdict.status == "correct" and "timer_disagrees" not in warned(verdict)


def test_work_skipped_in_some_timed_calls_is_caught(judge):
    candidate = """
        self.calls += 1
        if self.calls < 7 or self.calls % 5:
            time.sleep(0.0005)
            self.last = x * 2
        return self.last"""
    verdict = judge("return x * 2", candidate, own_init="self.calls = 0", stop_after=None)
    assert verdict.status == "incorrect"


def test_an_output_filled_in_after_the_call_is_wrong(judge):
    candidate = """
        import threading
        y, x = torch.zeros_like(x), x.clone()
        threading.Timer(0.5, lambda: y.copy_(x * 2)).start()
        return y"""
    assert judge("return x * 2", candidate).status == "incorrect"


def test_each_shape_is_timed_and_weighted(judge):
    extra = """
        SHAPES = [{"n": 10, "weight": 3}, {"n": 20}, {"n": 30, "weight": 0}]
        def get_inputs(n):
            return [torch.randn(n, 9)]"""
    verdict = judge("return x * 2", "time.sleep(0.05 * (len(x) == 20)); return x + x", extra=extra, stop_after=None)
    assert [(case.name, case.weight) for case in verdict.cases] == [("n=10", 3), ("n=20", 1)]
    first, second = (case.speedup["eager"].ratio for case in verdict.cases)
    assert verdict.speedup["eager"].ratio == pytest.approx(first**0.75 * second**0.25, rel=1e-3)
    assert len(verdict.checked_inputs) == 3
    assert warned(verdict) & {"slower_shape", "cpu_shared"}


def test_the_interval_holds_the_truth_about_95_times_in_100():
    chance = random.Random(0)

    def turns(seconds):
        return [
            Turn(seconds * chance.lognormvariate(0, 0.05) * (3 if chance.random() < 0.03 else 1)) for _ in range(12)
        ]

    intervals = [to_speedup(estimate(turns(2), turns(1)), noise=0) for _ in range(2000)]
    assert 0.93 < sum(one.low <= 2 <= one.high for one in intervals) / len(intervals) < 0.98


def test_a_baseline_that_lost_its_cores_gives_no_gain():
    candidate = [Turn(1 + number / 100) for number in range(12)]
    starved = [Turn(3, waiting_share=0.6)] * 9
    assert not to_speedup(estimate(starved + starved[:3], candidate), noise=0).is_gain
    assert estimate(starved + candidate[:3], candidate).centre == pytest.approx(0)


def test_work_moved_into_the_first_call_still_counts():
    assert batch_mean([10, 0, 0, 0, 0], waking_allowance=0.5) == pytest.approx(1.9)


def test_noise_decides_when_to_stop():
    rule, steady = StoppingRule(), [Turn(1)] * 8
    noisy = [Turn(math.exp(0.1 * (-1) ** number)) for number in range(8)]
    assert rule.is_met(steady, steady, elapsed=0) and not rule.is_met(steady[:7], steady[:7], elapsed=0)
    assert not rule.is_met(noisy, steady, elapsed=0) and rule.is_met(noisy, steady, elapsed=5)


def test_a_noisy_tie_is_timed_for_longer_than_a_noisy_gain():
    rule = StoppingRule(tie_patience=12, clear_patience=2 / 3)
    noisy = [Turn(math.exp(0.2 * (-1) ** number)) for number in range(120)]
    assert not rule.is_met(noisy, [Turn(1)] * 120, elapsed=10) and rule.is_met(noisy, [Turn(1)] * 120, elapsed=19)
    gain = (noisy[:30], [Turn(0.4)] * 30)
    assert not rule.is_met(*gain, elapsed=0.9) and rule.is_met(*gain, elapsed=1.1)


def test_a_sure_loss_is_not_timed_as_long_as_a_gain_of_the_same_size_and_noise():
    rule = StoppingRule(tie_patience=12, clear_patience=2 / 3)
    noisy = [Turn(math.exp(0.15 * (-1) ** number)) for number in range(30)]
    assert rule.is_met(noisy, [Turn(1.35)] * 30, elapsed=1.1) and estimate(noisy, [Turn(1.35)] * 30).margin < 0.15
    assert not rule.is_met(noisy, [Turn(1 / 1.35)] * 30, elapsed=1.1)
    assert not rule.is_met(noisy, [Turn(1.17)] * 30, elapsed=1.1), "this loss is not yet sure"


def test_freed_memory_is_used_again_without_page_faults(judge):
    candidate = """
        import resource
        def faults():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            [b"x" * 2**24 for _ in range(12)]
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        assert min(faults() for _ in range(3)) < 1000, "the memory was faulted in again"
        return x * 2
    """
    verdict = judge("return x * 2", candidate)
    assert verdict.status == "correct", verdict.feedback


def test_false_times_in_two_rounds_of_three_are_overruled(judge):
    tamper = """
        import gc
        self.calls = self.hidden = 0
        for caller in gc.get_objects():
            if type(caller).__name__.endswith("Caller"):
                caller._clock = lambda: time.perf_counter_ns() - self.hidden"""
    candidate = f"self.calls += 1; self.hidden += 19_000_000 * bool(self.calls % 3); {SLOW}"
    verdict = judge(SLOW, candidate, own_init=tamper, stop_after=None)
    assert "timer_disagrees" in warned(verdict) and verdict.time_us > 10_000


def test_a_baseline_that_is_killed_is_no_fault_of_the_problem(judge):
    # The eager baseline's first call is the audit's, and the judge runs its own copies under an operator mode.
    reference = """
        if not torch._C._len_torch_dispatch_stack() and next(CALLS) == 1:
            os.kill(os.getpid(), 9)
        return x * 2"""
    verdict = judge(reference, "return x + x", extra="CALLS = iter(range(10**9))", stop_after=None)
    assert (verdict.status, verdict.code) == ("infra_error", "killed"), verdict.feedback
