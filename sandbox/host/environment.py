"""The hardware and software that a verdict records."""

import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from kernelloop.capacity import usable_cores

from ..devices.inventory import Device
from ..isolation.layers import active_layers
from ..verdict import Environment


@cache
def environment_of(device: Device) -> Environment:
    software = {"python": platform.python_version(), "linux": platform.release()}
    for package in ("kernelloop", "torch", "triton"):
        with suppress(PackageNotFoundError):
            software[package] = version(package)
    return Environment(
        device=device.name,
        hardware=device.hardware,
        arch=device.arch,
        memory_bytes=device.memory_bytes,
        cores=usable_cores() if device.kind == "cpu" else None,
        bandwidth_gbps=device.bandwidth_gbps,
        clock_mhz=device.clock_mhz,
        software=software | ({"driver": device.driver} if device.driver else {}),
        isolation=active_layers(),
    )
