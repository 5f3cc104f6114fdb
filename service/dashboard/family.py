"""A run's proposals as a tree: each under the attempt that it repairs, refines or confirms."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..records.runs import Step


class Relative(NamedTuple):
    step: Step
    depth: int
    parent: int | None
    """The number of its parent, if that is in this run."""


def family_tree(steps: Sequence[Step]) -> list[Relative]:
    """Depth first. A line of descent can be thousands long, so this does not recurse."""
    numbers: dict[str | None, int] = {}
    children: defaultdict[int | None, list[Step]] = defaultdict(list)
    for step in steps:
        children[numbers.get(step.proposal.parent)].append(step)
        if step.attempt:
            numbers[step.attempt.id] = step.proposal.number

    tree: list[Relative] = []
    waiting = [Relative(step, 0, None) for step in reversed(children[None])]
    while waiting:
        tree.append(relative := waiting.pop())
        number = relative.step.proposal.number
        waiting += [Relative(step, relative.depth + 1, number) for step in reversed(children[number])]
    return tree
