import os

import torch
from kernelloop.sandbox.ipc.arena import Arena


def test_an_arena_is_shared_on_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    cpu = torch.device("cpu")
    ours = Arena(4096, cpu)
    theirs = Arena(4096, cpu, os.dup(ours.descriptor))
    ours.raw(0, 3).fill_(7)
    assert theirs.raw(0, 4).tolist() == [7, 7, 7, 0]
    assert not os.get_inheritable(ours.descriptor)
    ours.close()
    theirs.close()
