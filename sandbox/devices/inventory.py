"""The devices of this machine, read through NVML, which needs no CUDA context."""

import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import pynvml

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


@cache
def list_devices() -> list[Device]:
    """The GPUs that `CUDA_VISIBLE_DEVICES` allows, then the CPU."""
    return [*_list_gpus(), Device("cpu", "cpu", _cpu_model())]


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
        nvml.nvmlDeviceGetMemoryInfo(handle)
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


def timing_core(device: Device) -> int | None:
    """The core from which a GPU's calls are timed, on a machine with cores to spare."""
    gpus = [other for other in list_devices() if other.kind == "cuda"]
    cores = sorted(os.sched_getaffinity(0))
    return cores[-1 - 2 * gpus.index(device)] if device in gpus and len(cores) >= 8 * len(gpus) else None


def spare_cores() -> list[int]:
    """All but the timing cores and their hyper-threads."""
    cores = os.sched_getaffinity(0)
    for core in {timing_core(device) for device in list_devices()} - {None}:
        cores.discard(core)
        with suppress(OSError):
            siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
            cores -= set(map(int, siblings.replace("-", ",").split(",")))
    return sorted(cores)


def _list_gpus() -> list[Device]:
    try:
        nvml.nvmlInit()
        handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
    except nvml.NVMLError:
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        handles = [
            handle
            for entry in map(str.strip, visible.split(","))
            for index, handle in enumerate(handles)
            if entry == str(index) or (entry.startswith("GPU-") and nvml.nvmlDeviceGetUUID(handle).startswith(entry))
        ]
    return [_describe_gpu(index, handle) for index, handle in enumerate(handles)]


def _describe_gpu(index: int, handle: Any) -> Device:
    memory = bandwidth = clock = None
    with suppress(nvml.NVMLError):
        memory = int(nvml.nvmlDeviceGetMemoryInfo(handle).total)
        clock = nvml.nvmlDeviceGetMaxClockInfo(handle, nvml.NVML_CLOCK_SM)
        megahertz = nvml.nvmlDeviceGetMaxClockInfo(handle, nvml.NVML_CLOCK_MEM)
        bandwidth = 2 * megahertz * nvml.nvmlDeviceGetMemoryBusWidth(handle) / 8 / 1000
    return Device(
        name=f"cuda:{index}",
        kind="cuda",
        hardware=nvml.nvmlDeviceGetName(handle),
        arch="{}.{}".format(*nvml.nvmlDeviceGetCudaComputeCapability(handle)),
        memory_bytes=memory,
        uuid=nvml.nvmlDeviceGetUUID(handle),
        bandwidth_gbps=bandwidth,
        clock_mhz=clock,
        driver=nvml.nvmlSystemGetDriverVersion(),
    )


def _cpu_model() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
