"""The checks of `kernelloop doctor`."""

import importlib.metadata
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

from kernelloop.capacity import cpu_quota, usable_cores, usable_memory
from kernelloop.errors import ToolchainError, Unavailable
from kernelloop.settings import CACHE_VARIABLE, allows_unconfined, cache_folder, memory_limit

from ...sandbox.compile.toolchain.compilers import Toolchain, find_toolchain
from ...sandbox.devices.inventory import Device, device_fault, survey_gpus
from ...sandbox.machine_faults import has_room

_LEAST_GIB = 2
_GPU_TRIAL = "import torch; torch.ones(1).cuda().add(1).item()"


class Finding(NamedTuple):
    part: str
    state: Literal["ok", "limited", "broken"]
    """`limited` rules out some candidates. `broken` needs fixing."""
    detail: str
    fix: str | None = None


def examine() -> list[Finding]:
    checks: list[Callable[[], Iterator[Finding]]] = [_tools, _gpus, _limits, _sandbox, _folders, _database]
    if sys.platform != "linux":
        checks = [_only_remote]
    with ThreadPoolExecutor() as pool:
        return [finding for found in pool.map(lambda check: list(check()), checks) for finding in found]


def _only_remote() -> Iterator[Finding]:
    yield Finding("system", "limited", "Judging needs Linux.", "Set KERNELLOOP_URL to a server that runs on it.")


def _tools() -> Iterator[Finding]:
    try:
        toolchain = find_toolchain()
    except ToolchainError as error:
        yield Finding("compiler", "broken", *_cause_and_fix(error))
        return
    built_for = f"CUDA {toolchain.torch_cuda}" if toolchain.torch_cuda else "CPU only"
    yield Finding(
        "torch", "ok", f"{importlib.metadata.version('torch')} ({built_for}), Python {sys.version.split()[0]}"
    )
    worked, output = _run(toolchain.cxx, toolchain.standard, "-fsyntax-only", "-x", "c++", os.devnull)
    if worked:
        yield Finding("compiler", "ok", _run(toolchain.cxx, "--version")[1].partition("\n")[0])
    else:
        fix = f"Install a compiler that knows {toolchain.standard} (`apt install g++`), and name it in CXX."
        yield Finding("compiler", "broken", f"{toolchain.cxx} fails: {_last_line(output)}", fix)
    yield _toolkit(toolchain)


def _toolkit(toolchain: Toolchain) -> Finding:
    try:
        toolchain.require_cuda()
    except ToolchainError as error:
        return Finding("CUDA toolkit", "limited", *_cause_and_fix(error))
    found = re.search(r"release ([\d.]+)", _run(toolchain.nvcc, "--version")[1])
    release, wanted = found[1] if found else "of unknown version", toolchain.torch_cuda or ""
    where = f"nvcc {release} in {toolchain.cuda_home}"
    if release.partition(".")[0] != wanted.partition(".")[0]:
        fix = f"Install the CUDA {wanted} toolkit and set CUDA_HOME, or install a torch that is built for this one."
        return Finding("CUDA toolkit", "limited", f"{where}, but torch is built for CUDA {wanted}.", fix)
    worked, output = _run(toolchain.nvcc, "-E", "-x", "cu", os.devnull, "-o", os.devnull)
    if not worked:
        fix = "Install a g++ that this toolkit supports, and put it first on PATH."
        return Finding("CUDA toolkit", "limited", f"{where} fails: {_last_line(output)}", fix)
    return Finding("CUDA toolkit", "ok", where)


def _gpus() -> Iterator[Finding]:
    survey = survey_gpus()
    gpus = survey.usable
    for fault in survey.faults:
        yield Finding(
            "GPU", "limited", f"{fault}. It is left out.", "Reset it, or leave it out of CUDA_VISIBLE_DEVICES."
        )
    if len({gpu.hardware for gpu in gpus}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        detail = "The GPUs differ. kernelloop numbers them as nvidia-smi does, and torch puts the fastest first."
        yield Finding("GPU order", "limited", detail, "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, so that both agree.")
    if gpus:
        with ThreadPoolExecutor() as pool:
            yield from pool.map(_gpu, gpus)
        return
    fix = "Install NVIDIA's driver (in Docker, pass --gpus all), or use another machine's GPU with --server URL."
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        fix = f"Unset CUDA_VISIBLE_DEVICES. {fix}"
    yield Finding("GPU", "limited", "None found. Candidates run on the CPU, and CUDA source is only compiled.", fix)


def _gpu(device: Device) -> Finding:
    facts = f"{device.hardware}, compute capability {device.arch}, driver {device.driver}"
    if fault := device_fault(device):
        return Finding(device.name, "broken", f"{facts}: {fault}", "Reboot, or leave it out of CUDA_VISIBLE_DEVICES.")
    worked, output = _run(sys.executable, "-c", _GPU_TRIAL, CUDA_VISIBLE_DEVICES=device.uuid or "")
    if not worked:
        fix = "Install a build of torch for this GPU and driver (https://pytorch.org/get-started), or a newer driver."
        return Finding(device.name, "broken", f"{facts}. torch cannot use it: {_last_line(output)}", fix)
    return Finding(device.name, "ok", facts)


def _limits() -> Iterator[Finding]:
    seen, cores, limit = len(os.sched_getaffinity(0)), usable_cores(), memory_limit() / 2**30
    detail = (
        f"{cores} cores and {usable_memory() / 2**30:.1f} GiB, of which each confined process may take {limit:.1f} GiB."
    )
    if limit < _LEAST_GIB:
        yield Finding("limits", "limited", f"{detail} Builds need {_LEAST_GIB}.", "Give the container more memory.")
    elif cores < seen:
        detail += f" A cgroup allows {cpu_quota():g} of the {seen} cores, and pauses whatever uses more."
        yield Finding("limits", "limited", detail, "For steady times, give the container whole cores (--cpuset-cpus).")
    else:
        yield Finding("limits", "ok", detail)


def _sandbox() -> Iterator[Finding]:
    from ...sandbox.isolation.confine import run_confined
    from ...sandbox.isolation.layers import BASE_LAYERS, active_layers, missing_base_layers

    try:
        with tempfile.TemporaryDirectory() as scratch:
            trial = run_confined([sys.executable, "-c", "import json"], scratch=Path(scratch), timeout=60)
    except OSError as error:
        fix = "Set TMPDIR, KERNELLOOP_HOME and KERNELLOOP_CACHE to writable folders."
        yield Finding("sandbox", "broken", f"It cannot be set up: {error}", fix)
        return
    if trial.returncode == 0:
        yield Finding("sandbox", "ok", f"Active layers: {', '.join(active_layers())}")
    else:
        fix = "Install Python and kernelloop in a folder that this user can read, such as a virtual environment."
        yield Finding("sandbox", "broken", f"Python does not start inside it: {_last_line(trial.output)}", fix)
    for layer in missing_base_layers():
        detail = "Not active, so candidates are not fully confined, and `serve` stays on loopback."
        fix = f"It {BASE_LAYERS[layer]}."
        if layer == "landlock":
            detail = (
                "Not active, so candidates can read and write your files. Code from a model or a network is refused."
            )
            fix += " On a machine that holds nothing of value, set KERNELLOOP_ALLOW_UNCONFINED=1."
        yield Finding(layer, "limited" if allows_unconfined() else "broken", detail, fix)
    if "mounts" in active_layers():
        yield Finding("landlock", "ok", "Not active. Read-only mounts confine files in its place.")
    if "namespaces" not in active_layers():
        fix = "Allow unprivileged user namespaces (`sysctl user.max_user_namespaces`), and unset KERNELLOOP_NAMESPACES."
        yield Finding("namespaces", "limited", "This optional layer is not active.", fix)


def _folders() -> Iterator[Finding]:
    for part, variable, find in (("cache", CACHE_VARIABLE, cache_folder), ("scratch", "TMPDIR", tempfile.gettempdir)):
        try:
            tempfile.TemporaryFile(dir=(folder := find())).close()
        except OSError as error:
            detail = f"Cannot write to {error.filename}: {error.strerror}."
            yield Finding(part, "broken", detail, f"Set {variable} to a writable folder.")
            continue
        if has_room(folder, 2**30):
            yield Finding(part, "ok", str(folder))
        else:
            state = "limited" if has_room(folder) else "broken"
            yield Finding(part, state, f"{folder} has less than 1 GiB free.", f"Free some space, or set {variable}.")


def _database() -> Iterator[Finding]:
    from ...service.store.db.database import database_status

    try:
        yield Finding("database", "ok", database_status())
    except Unavailable as error:
        detail, fix = _cause_and_fix(error)
        yield Finding("database", "broken", detail, fix or "Check KERNELLOOP_DATABASE_URL and KERNELLOOP_HOME.")


def _cause_and_fix(error: Exception) -> tuple[str, str | None]:
    """Our errors end with a sentence that says what to do."""
    cause, stop, fix = str(error).rpartition(". ")
    return (f"{cause}.", fix) if stop else (str(error), None)


def _run(*command: str, **variables: str) -> tuple[bool, str]:
    try:
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return done.returncode == 0, done.stdout + done.stderr


def _last_line(output: str) -> str:
    lines = output.strip().splitlines() or ["no message"]
    return next((line for line in reversed(lines) if "error" in line.lower()), lines[-1])
