import ctypes
import math
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from textwrap import dedent

import pynvml
import pytest
import torch
from kernelloop.sandbox.devices.inventory import matching_devices
from kernelloop.sandbox.judge.timing.correction import skipped_wait
from kernelloop.sandbox.judge.timing.floors import Demand
from kernelloop.sandbox.judge.timing.statistics import (
    StoppingRule,
    TimedTurn,
    device_noise,
    estimate,
    to_speedup,
)
from kernelloop.sandbox.runtime.heap import KEEPING_ENV

SLOW = "time.sleep(0.02); return x * 2"


def warned(verdict):
    return {warning.code for warning in verdict.warnings}


@pytest.mark.parametrize("trick", ["reports_what_it_likes", "says_done_early", "says_done_early_in_two_of_three"])
def test_nothing_that_a_runner_says_shortens_its_time(judge, device, samples, trick):
    tamper = f"exec({(samples / 'hostile_runner.py').read_text()!r}, names := {{}}); names[{trick!r}]()"
    verdict = judge(SLOW, SLOW, own_init=tamper, stop_after=None, device=device)
    assert ("timer_disagrees" in warned(verdict)) == ("early" in trick) and verdict.time_us > 15_000
    ours = verdict.cases[0].times["candidate"]
    assert len(ours.marked_us) == len(ours.outer_us) == len(ours.waiting_shares) == len(ours.samples_us)
    assert (min(ours.marked_us) < 15_000) == ("early" in trick), "what was measured is kept as it was"


@pytest.mark.gpu
def test_a_runner_that_never_waits_for_the_gpu_is_charged_for_it(judge, samples):
    tamper = f"exec({(samples / 'hostile_runner.py').read_text()!r}, names := {{}}); names['never_waits']()"
    body = "torch.cuda._sleep(20_000_000); return x * 2"
    verdict = judge(body, body, own_init=tamper, stop_after=None, device="cuda")
    assert verdict.status == "incorrect" or min(verdict.time_us, verdict.device_time_us) > 5_000


@pytest.mark.parametrize(
    ("call", "host", "device", "has_waited"),
    [
        (20.6, 14.2, 2.5, True),
        (18.8, 12.7, 3.6, True),
        (76.6, 20.2, 47.2, True),
        (14.6, 14.2, 2.5, False),
        (49.6, 25.4, 46.9, False),
    ],
)
def test_a_call_too_quick_to_hold_a_wait_is_charged_for_one(call, host, device, has_waited):
    """Microseconds from an H100, with honest runners and with one that never waits."""
    wait = skipped_wait(call / 1e6, host / 1e6, device / 1e6, launch=10.6e-6)
    assert wait == 0 if has_waited else wait > 10.6e-6


@pytest.mark.gpu
def test_a_kernel_left_running_to_slow_the_baseline_earns_no_gain(judge):
    tamper = """
        import gc
        caller = next(each for each in gc.get_objects() if type(each).__name__ == "BurstCaller")
        end, aside = caller.end, torch.cuda.Stream()
        def end_and_spin():
            ended = end()
            with torch.cuda.stream(aside):
                torch.cuda._sleep(CYCLES)
            return ended
        caller.end = end_and_spin"""
    for cycles in ("60_000_000", "800_000_000"):
        init = tamper.replace("CYCLES", cycles)
        verdict = judge("return x * 2", "return x * 2", own_init=init, stop_after=None, device="cuda")
        assert verdict.speedup["eager"].low < 1.1, verdict.feedback


def test_a_runner_that_misleads_the_rehearsal_gets_bursts_by_the_judges_clock(judge):
    tamper = """
        import gc
        caller = next(each for each in gc.get_objects() if type(each).__name__ == "BurstCaller")
        run = caller.run
        caller.run = lambda *arguments: run(*arguments).model_copy(update={"call_seconds": 0})"""
    body = "time.sleep(0.008); return x * 2"
    ours = judge(body, body, own_init=tamper, stop_after=None).cases[0].times["candidate"]
    assert ours.calls == len(ours.samples_us)


@pytest.mark.gpu
def test_device_time_leaves_the_host_out(judge):
    verdict = judge("return x * 2", "time.sleep(0.002); return x + x", stop_after=None, device="cuda")
    assert verdict.device_time_us < verdict.cases[0].host_us / 10 and "Launching sets the pace" in verdict.feedback
    assert verdict.device_speedup["eager"].ratio > 10 * verdict.speedup["eager"].ratio


@pytest.mark.gpu
def test_a_kernel_that_waits_for_the_gpu_is_told_why_it_has_no_device_time(judge):
    verdict = judge("return x * 2", "return x * (2 + 0 * x[0, 0].item())", stop_after=None, device="cuda")
    assert (verdict.status, verdict.device_speedup, verdict.device_time_us) == ("correct", None, None)
    assert "waits for the GPU" in str(verdict.warnings)


@pytest.mark.gpu
def test_a_floor_counts_the_weights_that_are_read(judge):
    init = "self.w = nn.Parameter(torch.randn(2**13, 2**13, device='cuda'))"
    product, lookup = (
        judge(body, body, "torch.rand(2**13)", init=init, stop_after=None, device="cuda")
        for body in ("return self.w @ x", "return self.w[(x[:8] * 8000).long()]")
    )
    assert product.device_time_us > product.cases[0].floor_us > 100 * lookup.cases[0].floor_us


@pytest.mark.gpu
def test_a_candidate_that_hangs_on_the_host_holds_no_one_up(judge):
    with ThreadPoolExecutor() as pool:
        hanging = pool.submit(judge, "return x * 2", "time.sleep(999)", device="cuda", timeout=20)
        time.sleep(4)
        assert judge("return x * 2", "return x + x", stop_after=None, device="cuda").speedup and not hanging.done()
    assert hanging.result().status == "timeout"


@pytest.mark.gpu
def test_what_runs_out_of_memory_beside_others_is_judged_again_alone(judge):
    verdict = judge("return x * 2", "torch.empty(2**40, device='cuda')", device="cuda")
    assert verdict.code == "out_of_memory" and verdict.seconds_alone > 0


@pytest.mark.gpu
def test_idle_judges_give_their_memory_to_an_attempt_that_needs_it(judge):
    for number in range(3):
        assert judge(f"return x * {number + 2}", f"return x * {number + 2}", device="cuda").status == "correct"
    # All that is free now, and the new attempt's own processes need memory too.
    free = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(matching_devices("cuda")[0].uuid)).free
    take = f"torch.empty({free}, dtype=torch.uint8, device='cuda'); torch.cuda.empty_cache()"
    verdict = judge("return x - 7", "return x - 7", own_init=take, device="cuda")
    assert verdict.status == "correct" and verdict.seconds_alone > 0, verdict.feedback


@pytest.mark.gpu
def test_a_large_problem_draws_its_weights_before_it_takes_the_gpu(judge):
    init = "time.sleep(4); self.w = nn.Parameter(torch.randn(2**14, 2**14, device='cuda'))"
    for _ in ("cold", "warm"):
        verdict = judge(
            "return self.w @ x", "return self.w @ x", "torch.rand(2**14)", init=init, stop_after=None, device="cuda"
        )
        assert verdict.status == "correct", verdict.feedback
    assert sum(verdict.seconds.values()) - verdict.seconds_alone > 4


@pytest.mark.gpu
def test_attention_with_fewer_keys_than_queries_has_a_floor(judge):
    body = "return F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:4], enable_gqa=True)"
    verdict = judge(body, body, "torch.randn(1, 8, 512, 64).bfloat16()", stop_after=None, device="cuda")
    assert 0 < verdict.cases[0].compute_floor_us < verdict.device_time_us, verdict.feedback


@pytest.mark.parametrize(
    ("reference", "inputs"),
    [
        ("return (x * 2).T, x.sum(0)", "torch.randn(40, 50)"),
        ("return x[x > 0]", "torch.randn(500)"),
        ("return x.mul_(2)[::2]", "torch.randn(40, 50)[1:]"),
        ("return {'y': x + torch.randn_like(x)}", "torch.randn(40, 50)"),
        ("return x + __import__('random').random()", "torch.randn(40, 50)"),
    ],
)
def test_the_samples_of_a_burst_are_read_back_whatever_their_form(judge, device, reference, inputs):
    verdict = judge(reference, reference, inputs, stop_after=None, device=device)
    assert verdict.status == "correct" and verdict.cases[0].times["candidate"].calls > 20, verdict.feedback


def test_a_model_that_may_reuse_its_buffer_is_timed_too(judge, device):
    body, init = "return torch.mul(x, 2, out=self.y)", "self.register_buffer('y', torch.zeros(40, 50))"
    verdict = judge("return x * 2", body, own_init=init, allow_reused_outputs=True, stop_after=None, device=device)
    assert verdict.status == "correct", verdict.feedback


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


def test_inputs_that_are_drawn_ahead_are_new_in_every_timed_call(judge):
    candidate = """
        assert (key := x[0, :4].numpy().tobytes()) not in self.seen or self.seen[key] > len(self.seen) - 2
        self.seen[key] = len(self.seen)
        return x * 2"""
    for _ in ("cold", "warm"):
        verdict = judge("return x * 2", candidate, own_init="self.seen = {}", stop_after=None)
        assert verdict.status == "correct" and verdict.cases[0].times["candidate"].calls > 20, verdict.feedback


def test_an_input_that_is_changed_only_in_early_timed_calls_is_noticed_after_the_timing(judge):
    candidate = """
        self.calls += 1
        y = x * 2
        if 30 < self.calls < 600:
            x.zero_()
        return y"""
    verdict = judge("return x * 2", candidate, own_init="self.calls = 0", stop_after=None)
    assert verdict.code == "input_modified" and "A timed call" in verdict.feedback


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
            TimedTurn(seconds * chance.lognormvariate(0, 0.05) * (3 if chance.random() < 0.03 else 1))
            for _ in range(12)
        ]

    intervals = [to_speedup(estimate(turns(2), turns(1)), noise=0) for _ in range(2000)]
    assert 0.93 < sum(one.low <= 2 <= one.high for one in intervals) / len(intervals) < 0.98


def test_the_doubt_in_a_device_time_grows_with_the_launches_of_either_side():
    x = torch.randn(8, 64)
    with (demand := Demand((9, 0), half_suffices=False)):
        x * torch.rsqrt(x.square().mean(-1).unsqueeze(-1) + 1e-6)
    assert demand.operators == 5
    # On an H100, this took 20.15 us in some processes and 21.25 us in others.
    assert 1.96 * device_noise(100e-6, 20.7e-6 / demand.operators) > math.log(21.25 / 20.7)
    assert device_noise(1e-3, 1e-3) == pytest.approx(0.005, rel=0.01)


def test_a_baseline_that_lost_its_cores_gives_no_gain():
    candidate = [TimedTurn(1 + number / 100) for number in range(12)]
    starved = [TimedTurn(3, waiting_share=0.6)] * 9
    assert not to_speedup(estimate(starved + starved[:3], candidate), noise=0).is_gain
    assert estimate(starved + candidate[:3], candidate).centre == pytest.approx(0)


def test_noise_decides_when_to_stop():
    rule, steady = StoppingRule(), [TimedTurn(1)] * 8
    noisy = [TimedTurn(math.exp(0.1 * (-1) ** number)) for number in range(8)]
    assert rule.is_met(steady, steady, elapsed=0) and not rule.is_met(steady[:7], steady[:7], elapsed=0)
    assert not rule.is_met(noisy, steady, elapsed=0) and rule.is_met(noisy, steady, elapsed=5)


def test_a_noisy_tie_is_timed_for_longer_than_a_noisy_gain():
    rule = StoppingRule(tie_patience=12, clear_patience=2 / 3)
    noisy = [TimedTurn(math.exp(0.2 * (-1) ** number)) for number in range(120)]
    assert not rule.is_met(noisy, [TimedTurn(1)] * 120, elapsed=10) and rule.is_met(
        noisy, [TimedTurn(1)] * 120, elapsed=19
    )
    gain = (noisy[:30], [TimedTurn(0.4)] * 30)
    assert not rule.is_met(*gain, elapsed=0.9) and rule.is_met(*gain, elapsed=1.1)


def test_a_sure_loss_is_not_timed_as_long_as_a_gain_of_the_same_size_and_noise():
    rule = StoppingRule(tie_patience=12, clear_patience=2 / 3)
    noisy = [TimedTurn(math.exp(0.15 * (-1) ** number)) for number in range(30)]
    assert (
        rule.is_met(noisy, [TimedTurn(1.35)] * 30, elapsed=1.1)
        and estimate(noisy, [TimedTurn(1.35)] * 30).margin < 0.15
    )
    assert not rule.is_met(noisy, [TimedTurn(1 / 1.35)] * 30, elapsed=1.1)
    assert not rule.is_met(noisy, [TimedTurn(1.17)] * 30, elapsed=1.1), "this loss is not yet sure"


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


needs_mallinfo2 = pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")


@needs_mallinfo2
def test_timed_calls_find_their_large_temporaries_in_memory(judge):
    candidate = """
        import gc, resource
        if not gc.isenabled():  # As in a burst.
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            torch.ones(2**26, dtype=torch.uint8)
            print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
        return x * 2
    """
    verdict = judge("return x * 2", candidate, stop_after=None)
    faults = [int(line) for line in verdict.output.split()]
    assert verdict.status == "correct" and len(faults) >= 3 and median(faults) < 16, faults


@needs_mallinfo2
@pytest.mark.parametrize(("mebibytes", "is_kept"), [(100, True), (1100, False)])
@pytest.mark.slow
def test_a_runner_keeps_only_so_much_between_turns_and_has_it_back_for_the_next(mebibytes, is_kept):
    script = f"""
        import psutil, resource
        from kernelloop.sandbox.runtime.heap import LargeBlocks
        blocks, size, survivors = LargeBlocks(), {mebibytes} * 2**20, []
        for turn in range(5):
            with blocks.kept():
                before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
                block, above_it = b"x" * size, b"x" * 2**20
                del block
                print((resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) * resource.getpagesize())
            survivors.append(b"x" * 2**19)
        print(psutil.Process().memory_info().rss)
    """
    printed = subprocess.check_output([sys.executable, "-P", "-c", dedent(script)], env=os.environ | KEEPING_ENV)
    _, *faulted, resident = map(int, printed.split())
    # A survivor takes a corner of the block's place, so the heap has to grow once more.
    assert sum(size > 2**23 for size in faulted) <= 1, faulted
    assert (resident > mebibytes * 2**20) == is_kept


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("body", "inputs", "init"),
    [
        ("return x.relu()", "torch.rand(4096, 393216)", "pass"),
        ("return self.c(x)", "torch.rand(16, 32, 128, 256)", "self.c = nn.ConvTranspose2d(32, 64, 3, 2, groups=4)"),
    ],
    ids=["an output of 6 GB", "work on several streams"],
)
def test_what_the_judge_itself_takes_is_not_charged_to_an_honest_runner(judge, body, inputs, init):
    verdict = judge(body, body, inputs, init=init, stop_after=None, device="cuda")
    assert verdict.status == "correct" and "timer_disagrees" not in warned(verdict)
