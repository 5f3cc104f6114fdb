from types import SimpleNamespace

import torch
from kernelloop.sandbox.ipc.messages import Hold
from kernelloop.sandbox.judge import access


def test_a_judge_that_has_given_way_gets_a_whole_turn_before_it_does_so_again(monkeypatch):
    clock, turns = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(access, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)

    def worker_with_a_queue_for_timing(message):
        if isinstance(message, Hold):
            turns.append(clock.now)
        return {"wanted": True}

    judge = access.DeviceAccess(worker_with_a_queue_for_timing, list)
    judge.begin(SimpleNamespace(alone=False, environment=SimpleNamespace(memory_bytes=2**36)))
    judge.hold("shared")
    for step in range(1, 12):
        clock.now = step / 32
        judge.give_way()
    assert turns == [0, 0.125, 0.25]
