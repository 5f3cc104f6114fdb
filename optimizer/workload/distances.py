"""Holds one transcript against the truth, by a small multiple of eager's own distance from it."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...runtime.tensors.compare import form_fault, relative_floor, sample, typical_size
from ...runtime.tensors.kinds import is_wide_float
from .backward import BACKWARD
from .messages import Agreement
from .transcript import RESULT, Outputs, Returned, Transcript

Key = tuple[str, str]
"""A caller and a path. Its outputs of all calls are judged together."""

_PIECE = 2**25
"""Of elements. A training step's logits in fp64, and their differences, would not fit on the device."""
_TINY = 1e-30
_MARGIN = 2.0
"""For the root mean square over all calls. docs/figures.md has what right kernels and Inductor reach."""
_MARGIN_FOR_A_CALL, _MARGIN_FOR_AN_ELEMENT = 3.0, 4.0
"""Over eager's worst call, and its worst element."""
_MARGIN_FOR_THE_MEDIAN = 3.0
"""A few rows that eager gets far wrong widen the other bounds for all rows, but not this one. Padding does that where
a mask adds -1e9 to all of a row's scores: fp32 loses the scores in that sum, and the truth does not."""
_FEW_ELEMENTS, _MARGIN_FOR_FEW = 256, 3.0
"""A few numbers can be right by luck, so they get this many times the margins."""
_A_HANDFUL = 8
_LOST_IN_ROUNDING, _MARGIN_FOR_NOISE = 0.25, 30.0
"""A gradient that eager misses by this much is mostly rounding, as that of a key's bias, which is truly zero. Such
noise differs widely between two right runs."""


class Distance(NamedTuple):
    """Errors over the typical size of the truth. For integers, the first two are the share that differs."""

    typical: float
    """The root mean square."""
    worst: float
    median: float = 0.0

    @classmethod
    def of(cls, got: torch.Tensor, truth: torch.Tensor) -> "Distance":
        if not truth.numel():
            return cls(0.0, 0.0)
        if not truth.is_floating_point():
            return cls(*[(got.to(truth.device) != truth).double().mean().item()] * 2)
        pieces = (each.reshape(-1).split(_PIECE) for each in (got, truth))
        squares, worst, counts = torch.stack([*map(_errors, *pieces)], dim=1).tolist()
        some, true = sample(got.to(truth.device)), sample(truth)
        scale = typical_size(true.abs().nan_to_num(0, 0)) or 1.0
        median = _absolute_errors(some.to(got.dtype), true).masked_fill(true == 0, math.nan).nanmedian().item()
        errors = (math.sqrt(sum(squares) / max(sum(counts), 1)), max(worst), 0.0 if math.isnan(median) else median)
        return cls(*(each / scale for each in errors))


def _errors(got: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """The sum of their squares, the largest, and how many count. As in the typical size, the truth's zeros do not."""
    error = _absolute_errors(got, truth)
    return torch.stack([error.square().sum(), error.max(), truth.count_nonzero().double()])


def _absolute_errors(got: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    narrow = truth.to(got.dtype).double()
    got, truth = got.to(truth.device).double(), truth.double()
    # A mask's fill value, or an overflow, is as near as the narrow type can come.
    is_same = (got == truth) | (got.isnan() & truth.isnan()) | ((got == narrow) & (narrow.abs() > 1e4))
    return (got - truth).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0)


class Spread(NamedTuple):
    """The distances of one output, in all calls."""

    overall: float
    call: float
    element: float
    median: float
    """That of the middle call."""

    @classmethod
    def of(cls, distances: list[Distance]) -> "Spread":
        overall = math.sqrt(sum(min(each.typical, 1e100) ** 2 for each in distances) / len(distances))
        typical, worst, medians = zip(*distances, strict=True)
        return cls(overall, max(typical), max(worst), statistics.median_low(medians))


def form_difference(got: Returned, own: Returned, number: int) -> str | None:
    """In all but the values of tensors."""
    if got.caller != own.caller:
        return f"step {number + 1} is {_name(got.caller)}, and was {_name(own.caller)}"
    on_meta = ({x: y.to("meta") if torch.is_tensor(y) else y for x, y in z.outputs.items()} for z in (got, own))
    if not (fault := form_fault(*on_meta)):
        return None
    return f"in {_place(own.caller, number)}: {'a plain value differs' if fault.code == 'mismatch' else fault.message}"


def distances_between(got: Transcript, truth: Transcript) -> dict[Key, list[Distance]]:
    found: dict[Key, list[Distance]] = {}
    for step, true in zip(got, truth, strict=True):
        for path, tensor in _tensors(step.outputs):
            found.setdefault((step.caller, path), []).append(Distance.of(tensor, true.outputs[path]))
    return found


def floors_of(eager: Transcript) -> dict[Key, Spread]:
    """What a right kernel may lose in an output's type, however exact eager happens to be."""
    floors = {}
    for step in eager:
        for path, tensor in _tensors(step.outputs):
            is_float = tensor.is_floating_point() and is_wide_float(tensor.dtype)
            # That is the bound of an element in a verdict, and a root mean square is several times smaller.
            floor = relative_floor(tensor.dtype, 1, tf32=False) if is_float else 0.0
            overall = floor / (4 if tensor.element_size() < 4 else 1)
            floors[step.caller, path] = Spread(overall, floor, 8 * floor, overall)
    return floors


def few_numbered(eager: Transcript, most: int = _A_HANDFUL) -> set[Key]:
    """The outputs that have fewer numbers than that, in all calls together."""
    counts = Counter[Key]()
    for step in eager:
        counts.update({(step.caller, path): tensor.numel() for path, tensor in _tensors(step.outputs)})
    return {key for key, count in counts.items() if count < most}


def bounds_of(eager: Transcript, truth: Transcript) -> dict[Key, Spread]:
    own, floors, few = distances_between(eager, truth), floors_of(eager), few_numbered(eager, _FEW_ELEMENTS)
    bounds = {}
    for key, distances in own.items():
        more = _MARGIN_FOR_FEW if key in few else 1
        spread = Spread.of(distances)._replace(median=max(each.median for each in distances))
        if key[0] == BACKWARD and spread.call > _LOST_IN_ROUNDING:
            more = _MARGIN_FOR_NOISE
        margins = (_MARGIN, _MARGIN_FOR_A_CALL, _MARGIN_FOR_AN_ELEMENT, _MARGIN_FOR_THE_MEDIAN)
        parts = zip(margins, spread, floors[key], strict=True)
        bound = Spread(*(more * max(margin * usual, floor) for margin, usual, floor in parts))
        # The median of a few numbers is a matter of luck, and so is that of a gradient which is mostly rounding.
        bounds[key] = bound if more == 1 else bound._replace(median=math.inf)
    return bounds


def agreement(got: Transcript, truth: Transcript, bounds: dict[Key, Spread]) -> Agreement:
    found = {key: (Spread.of(each), each) for key, each in distances_between(got, truth).items()}
    telling = [key for key in found if not _is_noise(key, bounds[key])]
    error = max((min(found[key][0].overall, 1e30) for key in telling), default=0.0)
    result = Agreement(error=error, bound=max((min(bounds[key].overall, 1e30) for key in telling), default=0.0))
    for (caller, path), (spread, distances) in found.items():
        bound = bounds[caller, path]
        beyond = [at for at, x in enumerate(distances) if x.typical > bound.call or x.worst > bound.element]
        if beyond or spread.overall > bound.overall:
            first = f", from its call {beyond[0] + 1} on" if beyond and len(distances) > 1 else ""
            figures = f"by {spread.overall:.3g} of its size, and at worst {spread.element:.3g}{first}"
            allowed = f"{bound.overall:.3g} and {bound.element:.3g}"
        elif spread.median > bound.median:
            figures, allowed = f"by {spread.median:.3g} of its size in most elements", f"{bound.median:.3g}"
        else:
            continue
        fault = f"{path} of {_name(caller)} is off {figures}. Rounding explains {allowed}"
        return result.model_copy(update={"fault": fault})
    return result


def excesses(got: Transcript, truth: Transcript, bounds: dict[Key, Spread]) -> list[float]:
    """For each step, the largest ratio of an output's error to its bound."""
    found = []
    for step, true in zip(got, truth, strict=True):
        pairs = [(Distance.of(x, true.outputs[path]), bounds[step.caller, path]) for path, x in _tensors(step.outputs)]
        ratios = (max(x.typical / (y.overall or _TINY), x.worst / (y.element or _TINY)) for x, y in pairs)
        found.append(max(ratios, default=0.0))
    return found


def why_it_cannot_tell(truth: Transcript, bounds: dict[Key, Spread]) -> str | None:
    """Set if some call could return zeros for some output, or for over a fifth of the gradients, and pass."""
    gradients = [_is_noise(key, bound) for key, bound in bounds.items() if key[0] == BACKWARD]
    if sum(gradients) > max(len(gradients) / 5, 1) or (gradients and all(gradients)):
        return f"rounding alone decides {sum(gradients)} of the {len(gradients)} gradients"
    for step in truth:
        for path, tensor in _tensors(step.outputs):
            if (bound := bounds.get((step.caller, path))) is None or not bound.call or step.caller == BACKWARD:
                continue
            zeros = Distance.of(torch.zeros_like(tensor), tensor).typical
            if 0 < zeros <= bound.call or not math.isfinite(bound.call):
                return (
                    f"rounding alone moves {path} of {_name(step.caller)} so far that its bound is {bound.call:.0%} "
                    "of its size, which zeros would meet"
                )
    return None


def _is_noise(key: Key, bound: Spread) -> bool:
    return key[0] == BACKWARD and bound.call >= 1


def _tensors(outputs: Outputs) -> Iterator[tuple[str, torch.Tensor]]:
    return ((path, leaf) for path, leaf in outputs.items() if isinstance(leaf, torch.Tensor))


def _name(caller: str) -> str:
    return "run(model)" if caller == RESULT else f"{caller[:200]}()"


def _place(caller: str, number: int) -> str:
    return _name(caller) if caller == RESULT else f"call {number + 1}, of {_name(caller)}"
