"""Guesses at how a candidate laid out the reference's noise.

Each guess is a few lines of code that draw as the reference does and rearrange the result into what the candidate
drew. Replay runs that very code, so the suggestion in the feedback has been seen to work.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, islice, permutations, product
from math import prod

from ..findings import Draw
from .patterns import Loop, fold

_MOST_PLANS = 24
_MOST_TENSORS = 12


@dataclass(frozen=True)
class NoisePlan:
    code: str
    noise: list[tuple[str, int | None]]
    """For each draw of the candidate: a variable of `code`, and which row of it if the draw is in a loop."""
    lines: list[int]
    """Where the candidate's draws are."""
    new_names: list[str]
    """Variables of `code` that the candidate must use in place of a call. The others replace whole assignments."""


@dataclass(frozen=True)
class _Noise:
    """One draw, or all turns of one draw in a loop, stacked."""

    name: str
    shape: tuple[int, ...]
    draw: Draw

    @property
    def size(self) -> int:
        return prod(self.shape)


def plans(reference: list[Draw], candidate: list[Draw], candidate_source: str) -> list[NoisePlan]:
    """The likeliest first. Empty where the draws cannot be replayed."""
    ours, theirs = fold(reference), fold(candidate)
    sources = _stacked(ours, _unused("drawn", candidate_source))
    targets = _stacked(theirs, _unused("noise", candidate_source))
    if not targets or max(len(sources), len(targets)) > _MOST_TENSORS or not all(_call(s.draw) for s in sources):
        return []
    unnamed, targets = targets, _named_as_in_source(targets, theirs, candidate_source)
    kinds = sorted({noise.draw.distribution for noise in sources + targets})
    groups = [(_of_kind(sources, kind), _of_kind(targets, kind)) for kind in kinds]
    choices = [list(islice(_arrangements(*group), _MOST_PLANS)) for group in groups]
    drawing = _drawing_code(ours, sources)
    order = _noise_order(theirs, targets)
    lines = sorted({target.draw.line for target in targets if target.draw.line})
    codes = ("\n".join(drawing + [line for part in parts for line in part]) for parts in product(*choices))
    new_names = [target.name for target in targets if target in unnamed]
    return [NoisePlan(code, order, lines, new_names) for code in dict.fromkeys(islice(codes, _MOST_PLANS))]


def _unused(stem: str, source: str) -> str:
    """Pasted code must not overwrite a variable of the candidate's."""
    while re.search(rf"\b{stem}(_\d+)?\b", source):
        stem = f"new_{stem}"
    return stem


def _of_kind(noise: list[_Noise], distribution: str) -> list[_Noise]:
    return [item for item in noise if item.draw.distribution == distribution]


def _stacked(loops: list[Loop], stem: str) -> list[_Noise]:
    found = [(draw, [loop.repeats] if loop.repeats > 1 else []) for loop in loops for draw in loop.body]
    names = [stem] if len(found) == 1 else [f"{stem}_{number + 1}" for number in range(len(found))]
    return [_Noise(name, (*rows, *draw.shape), draw) for name, (draw, rows) in zip(names, found, strict=True)]


def _named_as_in_source(targets: list[_Noise], loops: list[Loop], source: str) -> list[_Noise]:
    """For `z = torch.randn(...)`, the suggestion assigns `z`, so that it can be pasted over that line."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return targets
    assigned = {}
    for node in nodes:
        match node:
            case ast.Assign(
                [ast.Name(name)], ast.Call(ast.Attribute(_, "randn" | "rand" | "randn_like" | "rand_like"))
            ):
                assigned[node.lineno] = name
    names = [assigned.get(target.draw.line, target.name) for target in targets]
    if len(set(names)) < len(names) or any(loop.repeats > 1 for loop in loops):
        return targets
    return [_Noise(name, target.shape, target.draw) for name, target in zip(names, targets, strict=True)]


def _call(draw: Draw) -> str | None:
    dtype = "" if draw.dtype == "float32" else f", dtype=torch.{draw.dtype}"
    layout = f'{tuple(draw.shape)}, device="{draw.device}"{dtype}'
    match draw.distribution, draw.parameters:
        case "normal", _:
            return f"torch.randn({layout})"
        case "uniform", _:
            return f"torch.rand({layout})"
        case "exponential", _:
            return f"torch.empty({layout}).exponential_()"
        case "bernoulli", [p]:
            return f"torch.empty({layout}).bernoulli_({p})"
        case "dropout", [p]:
            return f"(torch.nn.functional.dropout(torch.ones({layout}), {p}) != 0)"
        case "integer", [_] | [_, _]:
            return f"torch.randint({', '.join(str(int(edge)) for edge in draw.parameters)}, {layout})"
    return None


def _drawing_code(loops: list[Loop], sources: list[_Noise]) -> list[str]:
    remaining, lines = iter(sources), []
    for loop in loops:
        names = ", ".join(next(remaining).name for _ in loop.body)
        calls = ", ".join(_call(draw) or "" for draw in loop.body)
        if loop.repeats == 1:
            lines.append(f"{names} = {calls}")
        elif len(loop.body) == 1:
            lines.append(f"{names} = torch.stack([{calls} for _ in range({loop.repeats})])")
        else:
            lines.append(f"{names} = map(torch.stack, zip(*[({calls}) for _ in range({loop.repeats})]))")
    return lines


def _noise_order(loops: list[Loop], targets: list[_Noise]) -> list[tuple[str, int | None]]:
    remaining, order = iter(targets), []
    for loop in loops:
        names = [next(remaining).name for _ in loop.body]
        order += [(name, row if loop.repeats > 1 else None) for row in range(loop.repeats) for name in names]
    return order


def _arrangements(sources: list[_Noise], targets: list[_Noise]) -> Iterator[list[str]]:
    """Ways to make the targets out of the sources, as lines of code."""
    if sum(source.size for source in sources) != sum(target.size for target in targets):
        return
    if len(sources) == len(targets):
        yield from _one_for_one(sources, targets)
    elif len(targets) == 1:
        yield from ([f"{targets[0].name} = {merged}"] for merged in _merged(sources, targets[0].shape))
    elif len(sources) == 1:
        yield from _split(sources[0], targets)
    if len(sources) > 1 or len(targets) > 1:
        ends = accumulate(target.size for target in targets)
        yield [f"flat = torch.cat([{', '.join(f'{source.name}.flatten()' for source in sources)}])"] + [
            f"{target.name} = flat[{end - target.size}:{end}].reshape({target.shape})"
            for target, end in zip(targets, ends, strict=True)
        ]


def _one_for_one(sources: list[_Noise], targets: list[_Noise]) -> Iterator[list[str]]:
    options = [
        [list(_relaid(source, target.shape)) for source, target in zip(order, targets, strict=True)]
        for order in islice(permutations(sources), 720)
        if [source.size for source in order] == [target.size for target in targets]
    ]
    # Every plain swap comes before any swap that also transposes.
    plain = [tuple(ways[0] for ways in option) for option in options]
    others = (chosen for option in options for chosen in islice(product(*option), 1, None))
    for chosen in (*plain, *islice(others, _MOST_PLANS)):
        yield [f"{target.name} = {way}" for target, way in zip(targets, chosen, strict=True)]


def _relaid(source: _Noise, shape: tuple[int, ...]) -> Iterator[str]:
    rank = len(source.shape)
    orders = list(permutations(range(rank))) if rank <= 4 else [tuple(range(rank))]
    fitting = [order for order in orders if tuple(source.shape[axis] for axis in order) == shape]
    for order in fitting:
        yield source.name if order == orders[0] else f"{source.name}.permute{order}.contiguous()"
    for order in orders:
        if order not in fitting:
            yield f"{source.name}{'' if order == orders[0] else f'.permute{order}'}.reshape({shape})"
    if len(shape) == 2 and rank != 2:
        yield f"{source.name}.reshape({shape[::-1]}).t().contiguous()"
    if rank > 1 and source.shape == shape:
        yield f"{source.name}.flip(0)"


def _merged(sources: list[_Noise], shape: tuple[int, ...]) -> Iterator[str]:
    first = sources[0].shape
    for order in islice(permutations(sources), 6):
        names = ", ".join(source.name for source in order)
        for axis in range(len(first) + 1):
            if all(source.shape == first for source in sources):
                yield f"torch.stack([{names}], dim={axis}).reshape({shape})"
            elif len({source.shape[:axis] + source.shape[axis + 1 :] for source in sources}) == 1:
                yield f"torch.cat([{names}], dim={axis}).reshape({shape})"


def _split(source: _Noise, targets: list[_Noise]) -> Iterator[list[str]]:
    for order in islice(permutations(targets), 6):
        for axis, length in enumerate(source.shape):
            slab = max(source.size // max(length, 1), 1)
            if all(target.size % slab == 0 for target in targets):
                yield [f"parts = {source.name}.split({[target.size // slab for target in order]}, dim={axis})"] + [
                    f"{target.name} = parts[{number}].reshape({target.shape}).contiguous()"
                    for number, target in enumerate(order)
                ]
