"""Sequences of draws, folded into loops and put into words."""

from collections import Counter
from dataclasses import dataclass
from math import prod

from ..findings import Draw

_CALL_NAMES = {"normal": "randn", "uniform": "rand", "integer": "randint", "categorical": "multinomial"}
_LONGEST_LOOP_BODY = 6
_FEWEST_REPEATS = 4
"""Fewer equal draws stay apart, so that a swap among them can be found."""
_MOST_DRAWS = 100_000


@dataclass(frozen=True)
class Loop:
    body: list[Draw]
    repeats: int


def unrolled(draws: list[Draw]) -> list[Draw]:
    single: list[Draw] = []
    for draw in draws:
        single += [draw.model_copy(update={"count": 1})] * min(draw.count, _MOST_DRAWS - len(single))
    return single


def identity(draw: Draw) -> tuple[object, ...]:
    """What decides the numbers drawn. `randn` and `normal_` of one shape draw the same."""
    return draw.distribution, tuple(draw.shape), draw.dtype, draw.device, draw.generator, tuple(draw.parameters)


def fold(draws: list[Draw]) -> list[Loop]:
    single = unrolled(draws)
    keys = [identity(draw) for draw in single]
    loops, start = [], 0
    while start < len(keys):
        length, repeats = 1, 1
        for size in range(1, _LONGEST_LOOP_BODY + 1):
            body, count = keys[start : start + size], 1
            while keys[start + count * size : start + (count + 1) * size] == body:
                count += 1
            if count >= _FEWEST_REPEATS and size * count > length * repeats:
                length, repeats = size, count
        loops.append(Loop(single[start : start + length], repeats))
        start += length * repeats
    return loops


def amounts(draws: list[Draw]) -> Counter[str]:
    """How many numbers are drawn from each distribution."""
    total: Counter[str] = Counter()
    for draw in draws:
        total[draw.distribution] += draw.count * prod(draw.shape)
    return total


def call_text(draw: Draw) -> str:
    details = [*map(str, draw.shape)]
    if draw.parameters:
        label = "range" if draw.distribution == "integer" else "p"
        details.append(f"{label}={':'.join(f'{number:g}' for number in draw.parameters)}")
    if "float" in draw.dtype and draw.dtype != "float32":
        details.append(draw.dtype)
    return f"{_CALL_NAMES.get(draw.distribution, draw.distribution)}({', '.join(details)})"


def pattern_text(draws: list[Draw], most: int = 6) -> str:
    parts = []
    for loop in fold(draws):
        body = ", ".join(map(call_text, loop.body))
        parts.append(f"{loop.repeats} x {body if len(loop.body) == 1 else f'[{body}]'}")
    more = f", and {len(parts) - most} more" if len(parts) > most else ""
    return ", then ".join(parts[:most]) + more if parts else "no draws"


def first_difference(reference: list[Draw], candidate: list[Draw]) -> str | None:
    ours, theirs = unrolled(reference), unrolled(candidate)

    def at(draws: list[Draw], index: int) -> str:
        if index >= len(draws):
            return "draws no more"
        return f"draws {call_text(draws[index])}" + (f" at line {draws[index].line}" if draws[index].line else "")

    for index in range(max(len(ours), len(theirs))):
        if index >= min(len(ours), len(theirs)) or identity(ours[index]) != identity(theirs[index]):
            return f"They part at draw {index + 1}: the reference {at(ours, index)}, the candidate {at(theirs, index)}."
    return None
