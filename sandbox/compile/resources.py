"""Registers, spills and shared memory of each kernel, from the assembler's report."""

import re

from ..verdict import KernelResources

_ENTRY = re.compile(r"^ptxas info\s*: Compiling entry function '(.*)' for '[a-z]+_(\d+)\w*'$", re.MULTILINE)
_NOTE = re.compile(r"^ptxas (?:warning|advisory|info(?=.*Potential Performance Loss))\s*: (.*)", re.MULTILINE | re.I)
_REPORT_LINE = re.compile(r"^(ptxas info\s*:|\s+\d+ bytes stack frame).*\n?", re.MULTILINE)


def kernel_resources(log: str, arch: str) -> list[KernelResources]:
    """A kernel built for several GPUs is listed once: for `arch`, or else the newest before it."""
    parts, own = _ENTRY.split(log), int(re.sub(r"\D", "", arch))
    entries = zip(parts[1::3], (int(number[:12]) for number in parts[2::3]), parts[3::3], strict=True)
    # The reports come in the order in which nvcc's threads end.
    best_last = sorted(entries, key=lambda entry: (entry[1] <= own, -abs(entry[1] - own)))
    kernels = {
        name: KernelResources(
            name=name[:500],
            registers=_number(r"Used (\d+) registers", report),
            spill_bytes=_number(r"(\d+) bytes spill stores", report),
            shared_bytes=_number(r"(\d+) bytes smem", report),
        )
        for name, _, report in best_last
    }
    return list(kernels.values())[:200]


def assembler_notes(log: str) -> list[str]:
    return list(dict.fromkeys(note[:400] for note in _NOTE.findall(log)))[:20]


def without_resources(log: str) -> str:
    return _REPORT_LINE.sub("", log)


def _number(pattern: str, report: str) -> int:
    found = re.search(pattern, report)
    return int(found[1][:12]) if found else 0
