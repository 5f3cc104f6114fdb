import fcntl
import threading

import pytest
from kernelloop.sandbox.devices.inventory import Device
from kernelloop.sandbox.devices.locks import MEMORY_SLICES, DeviceLock
from service_harness import eventually


def test_a_build_that_hits_its_limit_takes_the_device_back(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELLOOP_LOCKS", str(tmp_path))
    gpus = [Device(f"cuda:{number}", "cuda", "Some GPU") for number in range(2)]
    lock, rival = (DeviceLock(gpus, threading.Event()) for _ in range(2))
    taken = lock.acquire()
    with pytest.raises(TimeoutError), lock.compiling():
        raise TimeoutError
    assert rival.acquire() != taken


def test_checks_share_a_gpu_and_give_way_to_timing(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELLOOP_LOCKS", str(tmp_path))
    checking, timing = (DeviceLock([Device("cuda:0", "cuda", "Some GPU")], threading.Event()) for _ in range(2))
    for lock in (checking, timing):
        lock.acquire(alone=False)
        lock.compute(fcntl.LOCK_SH)
    assert not checking.is_wanted()
    (waiter := threading.Thread(target=timing.compute, args=[fcntl.LOCK_EX])).start()
    eventually(checking.is_wanted)
    assert waiter.is_alive()
    checking.compute(None)
    waiter.join()


def test_attempts_spread_over_the_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELLOOP_LOCKS", str(tmp_path))
    gpus = [Device(f"cuda:{number}", "cuda", "Some GPU") for number in range(2)]
    assert [DeviceLock(gpus, threading.Event()).acquire(alone=False) for _ in range(4)] == gpus * 2


def test_one_large_problem_at_a_time_has_a_slice_and_small_ones_sit_beside_it(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELLOOP_LOCKS", str(tmp_path))
    first, second, small = (DeviceLock([Device("cuda:0", "cuda", "Some GPU")], threading.Event()) for _ in range(3))
    for lock in (first, second):
        lock.acquire(alone=False)
    first.reserve()
    (waiter := threading.Thread(target=second.reserve)).start()
    small.acquire(alone=False)
    small.release()
    first.acquire()
    assert waiter.is_alive()
    first.release()
    waiter.join()


def test_an_attempt_that_needs_more_memory_waits_for_that_many_slices_and_no_more(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELLOOP_LOCKS", str(tmp_path))
    wide, *others = (
        DeviceLock([Device("cuda:0", "cuda", "Some GPU")], threading.Event()) for _ in range(MEMORY_SLICES)
    )
    for lock in (wide, *others):
        lock.acquire(alone=False)
    (waiter := threading.Thread(target=lambda: wide.acquire(alone=False, slices=3), daemon=True)).start()
    for lock in others[:2]:
        waiter.join(0.1)
        assert waiter.is_alive()
        lock.release()
    eventually(lambda: not waiter.is_alive())


def test_a_vacant_gpu_waits_for_those_that_are_halfway_and_lets_nobody_start(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELLOOP_LOCKS", str(tmp_path))
    halfway, large, newcomer = (DeviceLock([Device("cuda:0", "cuda", "Some GPU")], threading.Event()) for _ in range(3))
    halfway.acquire(alone=False)
    with halfway.compiling():
        large.acquire()
        assert large.was_shared
        large.release()
        (waiter := threading.Thread(target=large.acquire_vacant, daemon=True)).start()
        waiter.join(0.3)
        (starter := threading.Thread(target=lambda: newcomer.acquire(alone=False), daemon=True)).start()
        starter.join(0.1)
    assert waiter.is_alive() and starter.is_alive()
    halfway.release()
    eventually(lambda: not waiter.is_alive())
    assert starter.is_alive() and not large.was_shared
    large.release()
    eventually(lambda: not starter.is_alive())


def test_a_build_within_a_first_pass_does_not_wait_behind_an_attempt_on_the_cores(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELLOOP_LOCKS", str(tmp_path))
    patience = threading.Event()
    building = DeviceLock([Device("cuda:0", "cuda", "Some GPU")], patience)
    timed = DeviceLock([Device("cpu", "cpu", "Some CPU")], threading.Event())
    threading.Timer(2, patience.set).start()
    with building.compiling():
        (waiter := threading.Thread(target=timed.acquire, daemon=True)).start()
        with building.compiling():
            waiter.join(0.1)
        waiter.join(0.1)
        with building.compiling():
            assert waiter.is_alive()
    eventually(lambda: not waiter.is_alive())
