import fcntl
import threading

import pytest
from kernelloop.optimizer.bench.device_hold import DeviceHold
from kernelloop.sandbox.devices.inventory import Device
from kernelloop.sandbox.devices.locks import DeviceLock
from service_harness import eventually

GPU = Device("cuda:0", "cuda", "Some GPU", memory_bytes=80 * 2**30)


@pytest.fixture
def judge(tmp_path, monkeypatch):
    """One that is in the middle of its checks."""
    monkeypatch.setenv("KERNELLOOP_LOCKS", str(tmp_path))
    (lock := DeviceLock([GPU], threading.Event())).acquire(alone=False)
    lock.compute(fcntl.LOCK_SH)
    yield lock
    lock.release()


def start_timing(needed_bytes):
    def time():
        with hold.timing():
            pass

    hold = DeviceHold(GPU, threading.Event())
    hold.needed_bytes = needed_bytes
    (thread := threading.Thread(target=time, daemon=True)).start()
    return thread


def test_a_race_needs_a_judge_to_pause_and_not_to_finish(judge):
    racing = start_timing(2**30)
    eventually(judge.is_wanted)
    assert racing.is_alive()
    judge.compute(None)
    racing.join(10)
    assert not racing.is_alive()


@pytest.mark.parametrize("needed_bytes", [None, 40 * 2**30])
def test_a_race_that_may_need_much_memory_waits_for_the_verdict(judge, needed_bytes):
    judge.compute(None)
    racing = start_timing(needed_bytes)
    racing.join(0.2)
    assert racing.is_alive()
    judge.release()
    racing.join(10)
    assert not racing.is_alive()


def test_others_work_during_a_long_check_and_not_after_it_or_after_a_build(judge):
    hold = DeviceHold(GPU, threading.Event())
    hold.needed_bytes = 0
    judge.compute(None)
    with hold.timing():
        with hold.between_timings():
            judge.compute(fcntl.LOCK_SH)
            judge.compute(None)
        with hold.lock.compiling():
            pass
        (waiting := threading.Thread(target=judge.compute, args=[fcntl.LOCK_SH], daemon=True)).start()
        waiting.join(0.2)
        assert waiting.is_alive()
    waiting.join(10)
    assert not waiting.is_alive()
