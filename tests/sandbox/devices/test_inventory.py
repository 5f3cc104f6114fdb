"""NVML's answers on machines that we do not have, as its reference describes them."""

from types import SimpleNamespace

import pynvml
import pytest
from kernelloop.cli.actions import doctor
from kernelloop.sandbox.devices import inventory

from kernelloop import capacity


def card(uuid, name="H100", memory=2**36, parts=None):
    return SimpleNamespace(uuid=uuid, name=name, memory=memory, parts=parts)


def answer(value):
    if isinstance(value, Exception):
        raise value
    return value


@pytest.fixture
def plug_in(monkeypatch):
    def plug_in(*cards, visible=None):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        unsupported, empty = (pynvml.NVMLError(code) for code in (3, 6))
        working = [each for each in cards if not isinstance(each, Exception)]
        everything = [*working, *(part for each in working for part in each.parts or ())]
        answers = {
            "nvmlInit": lambda: None,
            "nvmlSystemGetDriverVersion": lambda: "580",
            "nvmlDeviceGetCount": lambda: len(cards),
            "nvmlDeviceGetHandleByIndex": lambda index: answer(cards[index]),
            "nvmlDeviceGetHandleByUUID": lambda uuid: next(each for each in everything if each.uuid == uuid),
            "nvmlDeviceGetUUID": lambda handle: handle.uuid,
            "nvmlDeviceGetName": lambda handle: handle.name,
            "nvmlDeviceGetCudaComputeCapability": lambda _: (9, 0),
            "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(total=answer(handle.memory)),
            "nvmlDeviceGetMaxClockInfo": lambda *_: 1000,
            "nvmlDeviceGetMemoryBusWidth": lambda _: 4096,
            "nvmlDeviceGetTotalEccErrors": lambda *_: answer(unsupported),
            "nvmlDeviceGetMigMode": lambda handle: answer([1, 1] if handle.parts else unsupported),
            "nvmlDeviceGetMaxMigDeviceCount": lambda _: 7,
            "nvmlDeviceGetMigDeviceHandleByIndex": lambda handle, index: answer([*handle.parts, *[empty] * 7][index]),
        }
        for name, function in answers.items():
            monkeypatch.setattr(pynvml, name, function)
        return inventory.survey_gpus()

    return plug_in


def test_a_gpu_without_memory_of_its_own_is_healthy_and_has_the_hosts(plug_in):
    (gpu,) = plug_in(card("GPU-a", "GB10", pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED))).usable
    assert gpu.memory_bytes == capacity.usable_memory() and inventory.device_fault(gpu) is None


@pytest.mark.parametrize(("visible", "reported"), [(None, 1), ("1", 0), ("GPU-b", 0)])
def test_a_lost_gpu_takes_no_other_with_it(plug_in, visible, reported):
    survey = plug_in(pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST), card("GPU-b"), visible=visible)
    assert [(gpu.name, gpu.uuid) for gpu in survey.usable] == [("cuda:0", "GPU-b")] and len(survey.faults) == reported


@pytest.mark.parametrize(("visible", "uuids"), [(None, ["MIG-x", "MIG-y"]), ("MIG-y", ["MIG-y"]), ("", [])])
def test_mig_instances_are_devices_with_their_own_memory(plug_in, visible, uuids):
    parts = [card(uuid, "H100 MIG 1g.10gb", 2**33) for uuid in ("MIG-x", "MIG-y")]
    gpus = plug_in(card("GPU-a", parts=parts), visible=visible).usable
    assert [(gpu.uuid, gpu.memory_bytes, gpu.bandwidth_gbps) for gpu in gpus] == [(each, 2**33, None) for each in uuids]


def test_doctor_warns_that_mixed_gpus_may_be_numbered_otherwise(plug_in, monkeypatch):
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    plug_in(card("GPU-a", "T4"), card("GPU-b"))
    assert "PCI_BUS_ID" in next(doctor._gpus()).fix


@pytest.mark.parametrize(
    ("membership", "mount", "files"),
    [
        ("0::/a/b", "cgroup2 cgroup2 rw", {"a/memory.max": 2**30, "a/b/memory.max": "max", "a/b/cpu.max": "150 100"}),
        (
            "4:cpu,memory:/docker/id",
            "cgroup cgroup rw,cpu,memory",
            {"memory.limit_in_bytes": 2**30, "cpu.cfs_quota_us": 150, "cpu.cfs_period_us": 100},
        ),
    ],
    ids=["version 2", "version 1"],
)  # fmt: skip
def test_a_containers_limits_count(tmp_path, write, monkeypatch, membership, mount, files):
    write("self/cgroup", membership)
    write("self/mountinfo", f"30 25 0:26 / {tmp_path}/groups rw shared:4 - {mount}")
    for name, value in files.items():
        write(f"groups/{name}", f"{value}\n")
    monkeypatch.setattr(capacity, "_SELF", tmp_path / "self")
    assert (capacity.usable_memory(), capacity.cpu_quota(), capacity.usable_cores()) == (2**30, 1.5, 1)
