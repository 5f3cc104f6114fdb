"""The toolkit's programs that a runner can be started under, and what they print."""

import csv
import os
import re
import shutil
from contextlib import suppress

from kernelloop.errors import ProblemError

_COUNTERS = {
    "sm__throughput.avg.pct_of_peak_sustained_elapsed": "compute_throughput_percent",
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed": "dram_throughput_percent",
    "sm__warps_active.avg.pct_of_peak_sustained_active": "occupancy_percent",
    "l1tex__t_sector_hit_rate.pct": "l1_hit_percent",
    "lts__t_sector_hit_rate.pct": "l2_hit_percent",
    "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum": "shared_bank_conflicts",
}
_COMMANDS = {
    "sanitized": "compute-sanitizer --tool memcheck --print-limit 3 --show-backtrace no",
    # Left to itself, ncu would change the GPU's clocks.
    "counted": "ncu --clock-control none --profile-from-start off --launch-count 12 --csv --page raw "
    f"--metrics {','.join(_COUNTERS)}",
}
_SANITIZER_LINE = re.compile(r"^========= +((?:Invalid|at|by thread|Address|Access|and is) .*)$", re.MULTILINE)


def wrapper_for(role: str) -> list[str]:
    """Empty for a role that runs under no tool."""
    if role not in _COMMANDS:
        return []
    program, *arguments = _COMMANDS[role].split()
    path = os.pathsep.join([os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"])
    if found := shutil.which(program, path=path):
        return [found, *arguments]
    raise ProblemError(f"{program} is not installed. It comes with the CUDA toolkit.", "missing_tool")


def is_installed(role: str) -> bool:
    with suppress(ProblemError):
        return bool(wrapper_for(role))
    return False


def sanitizer_report(output: str) -> str | None:
    lines = _SANITIZER_LINE.findall(output)
    return "\n".join(line[:300] for line in lines[:5]) if any(line.startswith("Invalid") for line in lines) else None


def counters_by_kernel(output: str) -> dict[str, dict[str, float]]:
    """The counters of each kernel's first launch, by `bare_name`."""
    found: dict[str, dict[str, float]] = {}
    for row in csv.DictReader(line for line in output.splitlines() if line.startswith('"')):
        with suppress(KeyError, ValueError, AttributeError):
            counters = {name: float(row[metric].replace(",", "")) for metric, name in _COUNTERS.items()}
            found.setdefault(bare_name(row["Kernel Name"]), counters)
    return found


def bare_name(kernel: str) -> str:
    """A kernel's name without return type, namespaces and arguments, which each tool spells in its own way."""
    plain = re.sub(r"\(anonymous namespace\)|<?unnamed>", "", kernel)
    return re.split(r"::| ", re.split(r"[<(]", plain)[0])[-1]
