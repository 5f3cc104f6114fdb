"""Registers, spills and shared memory of each kernel, from the assembler's report."""

import re

from ..verdict import KernelResources

_ENTRY = re.compile(r"^ptxas info\s*: Compiling entry function '(.*)' for '\w+'$", re.MULTILINE)
_NOTE = re.compile(r"^ptxas (?:warning|advisory|info(?=.*Potential Performance Loss))\s*: (.*)", re.MULTILINE | re.I)
_REPORT_LINE = re.compile(r"^(ptxas info\s*:|\s+\d+ bytes stack frame).*\n?", re.MULTILINE)


def kernel_resources(log: str) -> list[KernelResources]:
    """A kernel built for several GPUs is listed once, for the last."""
    parts = _ENTRY.split(log)
    kernels = {
        name: KernelResources(
            name=name[:500],
            registers=_number(r"Used (\d+) registers", report),
            spill_bytes=_number(r"(\d+) bytes spill stores", report),
            shared_bytes=_number(r"(\d+) bytes smem", report),
        )
        for name, report in zip(parts[1::2], parts[2::2], strict=True)
    }
    return list(kernels.values())[:200]


def assembler_notes(log: str) -> list[str]:
    return list(dict.fromkeys(note[:400] for note in _NOTE.findall(log)))[:20]


def without_resources(log: str) -> str:
    return _REPORT_LINE.sub("", log)


def _number(pattern: str, report: str) -> int:
    found = re.search(pattern, report)
    return int(found[1][:12]) if found else 0
