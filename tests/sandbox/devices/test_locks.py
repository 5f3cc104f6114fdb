import threading

import pytest
from kernelloop.sandbox.devices.inventory import Device
from kernelloop.sandbox.devices.locks import DeviceLock


def test_a_build_that_hits_its_limit_takes_the_device_back(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELLOOP_LOCKS", str(tmp_path))
    gpus = [Device(f"cuda:{number}", "cuda", "Some GPU") for number in range(2)]
    lock, rival = (DeviceLock(gpus, threading.Event()) for _ in range(2))
    taken = lock.acquire()
    with pytest.raises(TimeoutError), lock.compiling():
        raise TimeoutError
    assert rival.acquire() != taken
