"""The devices of this machine, read through NVML, which needs no CUDA context."""

import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import pynvml

from kernelloop.capacity import usable_cores, usable_memory
from kernelloop.errors import ProblemError

nvml: Any = pynvml


@dataclass(frozen=True)
class Device:
    name: str
    kind: Literal["cpu", "cuda"]
    hardware: str
    arch: str | None = None
    memory_bytes: int | None = None
    uuid: str | None = None
    bandwidth_gbps: float | None = None
    driver: str | None = None
    clock_mhz: int | None = None


@dataclass(frozen=True)
class GpuSurvey:
    usable: list[Device]
    """Numbered as `nvidia-smi` orders them, or as `CUDA_VISIBLE_DEVICES` does."""
    faults: list[str]
    """Why each of the others was left out."""


@cache
def list_devices() -> list[Device]:
    """The GPUs that `CUDA_VISIBLE_DEVICES` allows, then the CPU."""
    return [*survey_gpus().usable, Device("cpu", "cpu", _cpu_model())]


def matching_devices(spec: str) -> list[Device]:
    devices = list_devices()
    wanted = devices[0].kind if spec == "auto" else spec
    if found := [device for device in devices if wanted in (device.name, device.kind)]:
        return found
    names = ", ".join(device.name for device in devices)
    raise ProblemError(f"There is no device {spec} on this machine. It has: {names}.", "no_such_device")


def device_fault(device: Device) -> str | None:
    """Why a GPU should be taken out of service, if it should."""
    if device.uuid is None:
        return None
    try:
        handle = nvml.nvmlDeviceGetHandleByUUID(device.uuid)
        _memory_of(handle)
    except nvml.NVMLError as error:
        return f"the driver cannot reach it: {error}"
    with suppress(nvml.NVMLError):
        kind = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        if errors := nvml.nvmlDeviceGetTotalEccErrors(handle, kind, nvml.NVML_VOLATILE_ECC):
            return f"it has had {errors} uncorrected memory errors"
    return None


def other_users(device: Device) -> list[int]:
    """The ids of the processes on a GPU that are not kernelloop's. Those that this one cannot see are left out."""
    found = []
    with suppress(nvml.NVMLError):
        for process in nvml.nvmlDeviceGetComputeRunningProcesses(nvml.nvmlDeviceGetHandleByUUID(device.uuid)):
            with suppress(OSError):
                command = Path(f"/proc/{process.pid}/cmdline").read_text(errors="replace")
                if command and "kernelloop.sandbox." not in command:
                    found.append(process.pid)
    return found


def is_crowded(device: Device) -> bool:
    """Whether over an eighth of a GPU's memory is taken. Ask while nothing of this evaluator is on it."""
    with suppress(nvml.NVMLError):
        if device.kind == "cuda":
            memory = nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByUUID(device.uuid))
            return memory.used > memory.total / 8
    return False


def timing_core(device: Device) -> int | None:
    """The core from which a GPU's calls are timed, on a machine with cores to spare."""
    gpus = [other for other in list_devices() if other.kind == "cuda"]
    cores = sorted(os.sched_getaffinity(0))
    return cores[-1 - 2 * gpus.index(device)] if device in gpus and usable_cores() >= 8 * len(gpus) else None


def spare_cores() -> list[int]:
    """All but the timing cores and their hyper-threads."""
    cores = os.sched_getaffinity(0)
    for core in {timing_core(device) for device in list_devices()} - {None}:
        cores.discard(core)
        with suppress(OSError):
            siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
            cores -= set(map(int, siblings.replace("-", ",").split(",")))
    return sorted(cores)


def survey_gpus() -> GpuSurvey:
    try:
        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError:
        return GpuSurvey([], [])
    found: dict[str, list[Device]] = {}
    faults: dict[str, str] = {}
    for index in range(count):
        try:
            card = nvml.nvmlDeviceGetHandleByIndex(index)
            found[str(index)] = found[nvml.nvmlDeviceGetUUID(card)] = _devices_on(card)
        except nvml.NVMLError as error:
            faults[str(index)] = f"The driver cannot reach GPU {index}: {error}"
    chosen = [str(index) for index in range(count)]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        chosen = [entry.strip() for entry in visible.split(",")]
    by_name = {device.uuid or "": [device] for devices in found.values() for device in devices} | found
    usable = dict.fromkeys(
        device
        for entry in chosen
        for name, devices in by_name.items()
        if name == entry or (entry.startswith(("GPU-", "MIG-")) and name.startswith(entry))
        for device in devices
    )
    numbered = [replace(device, name=f"cuda:{index}") for index, device in enumerate(usable)]
    return GpuSurvey(numbered, [fault for index, fault in faults.items() if index in chosen])


def _devices_on(card: Any) -> list[Device]:
    """The card, or the instances that MIG has divided it into. Their share of its rates is not known."""
    whole = Device(
        name="cuda",
        kind="cuda",
        hardware=nvml.nvmlDeviceGetName(card),
        arch="{}.{}".format(*nvml.nvmlDeviceGetCudaComputeCapability(card)),
        uuid=nvml.nvmlDeviceGetUUID(card),
        driver=nvml.nvmlSystemGetDriverVersion(),
    )
    with suppress(nvml.NVMLError):
        whole = replace(whole, clock_mhz=nvml.nvmlDeviceGetMaxClockInfo(card, nvml.NVML_CLOCK_SM))
    if _is_divided(card):
        return [
            replace(
                whole,
                hardware=nvml.nvmlDeviceGetName(part),
                uuid=nvml.nvmlDeviceGetUUID(part),
                memory_bytes=_memory_of(part),
            )
            for part in _instances_of(card)
        ]
    with suppress(nvml.NVMLError):
        megahertz = nvml.nvmlDeviceGetMaxClockInfo(card, nvml.NVML_CLOCK_MEM)
        whole = replace(whole, bandwidth_gbps=2 * megahertz * nvml.nvmlDeviceGetMemoryBusWidth(card) / 8 / 1000)
    return [replace(whole, memory_bytes=_memory_of(card))]


def _is_divided(card: Any) -> bool:
    try:
        return nvml.nvmlDeviceGetMigMode(card)[0] == nvml.NVML_DEVICE_MIG_ENABLE
    except nvml.NVMLError:
        return False


def _instances_of(card: Any) -> Iterator[Any]:
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with suppress(nvml.NVMLError):  # Not every place is in use.
            yield nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)


def _memory_of(handle: Any) -> int | None:
    """A GPU's memory in bytes.

    One that has none of its own, such as the GB10, uses the host's. A container may not be allowed to ask.
    """
    try:
        return int(nvml.nvmlDeviceGetMemoryInfo(handle).total)
    except nvml.NVMLError as error:
        if error.value == nvml.NVML_ERROR_NOT_SUPPORTED:
            return usable_memory()
        if error.value == nvml.NVML_ERROR_NO_PERMISSION:
            return None
        raise


def _cpu_model() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
