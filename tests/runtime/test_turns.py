"""The choice of device and stream, which a machine with one GPU or none cannot show, on a stand-in for CUDA."""

import contextlib
import types

import pytest
import torch
from kernelloop.runtime import turns


@pytest.fixture
def cuda(monkeypatch):
    state = types.SimpleNamespace(device=0, stream=0, waits=[])

    @contextlib.contextmanager
    def device(index):
        before, state.device = state.device, index
        yield
        state.device = before

    def current_stream(index):
        own = state.stream
        return types.SimpleNamespace(cuda_stream=own, wait_stream=lambda x: state.waits.append((own, x.cuda_stream)))

    monkeypatch.setattr(turns, "_last_streams", {})
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: state.device, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: state.stream, raising=False)
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return state


def test_a_call_runs_on_the_device_of_its_tensors(cuda):
    assert [turns.in_turn(index, lambda: cuda.device) for index in (1, 0, 1)] == [1, 0, 1] and cuda.device == 0


def test_a_call_on_another_stream_waits_for_the_last_one(cuda):
    for cuda.stream in (0, 0, 7, 7, 0):
        turns.in_turn(0, list)
    assert cuda.waits == [(7, 0), (0, 7)]
