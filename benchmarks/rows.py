"""One line of the benchmark's table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    measure: str
    figure: str
    target: str = ""
    detail: str = ""


def ratio_row(measure: str, ours: float, baseline: float, target: int, detail: str) -> Row:
    return Row(measure, f"{baseline / ours:.1f}x", f"{target}x", f"{ours:.2f} s against {baseline:.1f} s; {detail}")
