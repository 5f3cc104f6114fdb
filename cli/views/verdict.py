"""A verdict in the terminal."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kernelloop.printing import visible

from ...agent.prompts.guidance import build_lines
from ...sandbox.verdict import Verdict

_STYLES = {0: "bold green", 1: "bold red", 2: "bold magenta", 3: "bold magenta", 4: "bold yellow"}
_KERNELS_SHOWN = 6


def plain(text: str, style: str = "") -> Text:
    """Text from a candidate, a problem or a model: no markup and no escape sequence in it takes effect."""
    return Text(visible(text), style)


def show_verdict(verdict: Verdict, console: Console) -> None:
    cause = f" ({verdict.code})" if verdict.code and verdict.code != verdict.status else ""
    console.print(plain(verdict.status + cause, _STYLES[verdict.exit_code]))
    console.print(plain(verdict.feedback), soft_wrap=True)
    for warning in verdict.warnings:
        console.print(plain(f"warning ({warning.code}): ", "yellow") + plain(warning.message), soft_wrap=True)
    if len(verdict.cases) == 1 and verdict.cases[0].kernels:
        console.print(_kernel_table(verdict))
    for line in _details(verdict):
        console.print(plain(line, "dim"), soft_wrap=True)


def _kernel_table(verdict: Verdict) -> Table:
    # The profiler can slow a kernel down several times, so these times need not add up to the call's.
    table = Table("profiled us", "launches", "own", "kernel", box=None, header_style="dim", padding=(0, 1))
    table.columns[0].justify = table.columns[1].justify = "right"
    for kernel in verdict.cases[0].kernels[:_KERNELS_SHOWN]:
        table.add_row(f"{kernel.total_us:,.1f}", str(kernel.launches), "yes" * kernel.custom, plain(kernel.label[:50]))
    return table


def _details(verdict: Verdict) -> list[str]:
    lines = []
    if len(verdict.cases) > 1:
        for case in verdict.cases:
            names = ", ".join(kernel.label[:40] for kernel in case.kernels[:3])
            lines.append(f"{case.name}: {case.custom_share or 0:.0%} in its own kernels; {names}")
    if verdict.status == "correct":
        lines += [
            f"worst error of {error.output}: {error.error:.2g} at {error.index}, within {error.bound:.2g}"
            for error in verdict.errors[:3]
            if error.bound
        ]
    for build in verdict.builds:
        how = "from the cache" if build.cached else f"in {build.seconds:.1f} s"
        lines.append(f"{build.name}: {build.path} build {how}" + (f" ({build.reason})" if build.reason else ""))
    if verdict.status == "built":
        lines += build_lines(verdict)
    if verdict.environment:
        lines.append(f"on {verdict.environment.hardware}, seed {verdict.seed}")
    return lines
