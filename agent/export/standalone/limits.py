"""What the verdict covers. A call outside it goes to the reference."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.guards import TensorGuards
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .loading import EVIDENCE, RECORDING, SETUP
from .signatures import are_in_range, configuration_of, form_of, settings_in, sizes_of

Leaves = list[tuple[str, Any]]
Tensors = list[torch.Tensor]

OTHER_MODULE = "this module has other sizes or settings than the one that was verified"
_OTHER_INPUTS = "the kernel was not verified on such inputs"
_PACKED = "['packed object']"
_SIZES = re.compile(r"(?<=\w)\[([\d, ]*)\]$")
_OWN_KEYS = {type(None), tuple, bool, torch.dtype, torch.device}
"""No value of another type is equal to one of these, once numbers are written out."""
_WARNINGS = {warning["code"] for warning in EVIDENCE["verdict"]["warnings"]}
NEEDS_DEFAULT_STREAM = "default_stream" in _WARNINGS


class Refusal(NamedTuple):
    cause: str
    """One of a few fixed texts, by which calls are counted."""
    detail: str = ""


class Circumstances(NamedTuple):
    """All but its arguments that decides whether a call may use the kernel."""

    needs_gradients: bool
    autocasts: bool
    on_wrong_stream: bool


def is_on_wrong_stream(parts: list[Any]) -> bool:
    """A CUDA graph is always captured on another stream than the default one."""
    devices = {x.device for x in parts if isinstance(x, torch.Tensor) and x.is_cuda}
    return any(torch.cuda.current_stream(each) != torch.cuda.default_stream(each) for each in devices)


def is_traced() -> bool:
    """A tracer sees none of the kernel's work, and would record its empty result."""
    return is_in_torch_dispatch_mode() or torch._C._is_tracing() or torch._C._are_functorch_transforms_active()


def refusal_of_weights(*, frozen_weights: bool) -> Refusal | None:
    if "folds_weights" in _WARNINGS and not frozen_weights:
        return Refusal("the kernel would miss a change of weights", "if they never change, pass frozen_weights=True")
    return None


def refusal_of_circumstances(tensors: Tensors, circumstances: Circumstances) -> Refusal | None:
    if circumstances.needs_gradients and not SETUP["backward"]:
        return Refusal("gradients were not verified", "call it under torch.no_grad() to get the kernel")
    if circumstances.autocasts:
        return Refusal("autocast was not verified")
    if circumstances.on_wrong_stream:
        return Refusal("the kernel launches on the default stream", "it would be wrong on another, or in a CUDA graph")
    if tensors and all(x.device.type != SETUP["device"] for x in tensors):
        return Refusal(f"the kernel was verified on {SETUP['device']} only")
    return None


def configuration_number(model: Any) -> int | Refusal:
    """Which of the recorded configurations it has."""
    own = configuration_of(model, RECORDING["index_names"])
    for number, verified in enumerate(RECORDING["configurations"]):
        if own == verified and any(kind["configuration"] == number for kind in RECORDING["kinds"]):
            return number
    first = RECORDING["configurations"][0]
    differing = [name for name in first | own if first.get(name) != own.get(name)]
    return Refusal(OTHER_MODULE, ", ".join(differing[:5]))


def index_of(model: Any) -> int | None:
    """Its place in a stack of layers."""
    index = settings_in(model).get(RECORDING["index_names"][0]) if RECORDING and RECORDING["index_names"] else None
    return index if type(index) is int else None


def recorded_kind(parts: list[Any], configuration: int, *, any_shape: bool) -> int | Refusal:
    form, sizes = form_of(parts), sizes_of(parts)
    for number, kind in enumerate(RECORDING["kinds"]):
        if kind["configuration"] == configuration and kind["form"] == form:
            in_range = any_shape or are_in_range(sizes, kind["sizes"])
            return number if in_range else Refusal("a size is outside the verified ranges", str(sizes))
    return Refusal(_OTHER_INPUTS, form[:1000])


def refusal_of_inputs(given: Leaves, *, any_shape: bool) -> Refusal | None:
    """For a problem that lists its inputs."""
    tensors = [leaf for _, leaf in given if isinstance(leaf, torch.Tensor)]

    def general(lines: Iterable[str]) -> list[str]:
        return [_SIZES.sub(lambda sizes: f" of rank {len(sizes[1].split())}", x) if any_shape else x for x in lines]

    lines = [f"{path}: {_describe(leaf)}" for path, leaf in given if torch.is_tensor(leaf) or "]." not in path]
    for verified in SETUP["inputs"]:
        if any(_PACKED in line for line in verified):  # As the first checker listed an object.
            wanted = [kind for line in verified if re.match(r"\w+\[", kind := line.partition(": ")[2])]
            if general(wanted) == general(map(_describe, tensors)):
                return None
        elif sorted(general(verified)) == sorted(general(lines)):
            return None
    return Refusal(_OTHER_INPUTS, "; ".join(lines))


def key_of(part: Any) -> Any:
    """Equal for parts of a call that get the same answer."""
    if type(part) in _OWN_KEYS:
        return part
    if not isinstance(part, torch.Tensor):
        return repr(part)
    if part.layout is not torch.strided:
        return part.shape, part.dtype, part.device, part.layout
    return part.shape, part.dtype, part.device, part.stride(), part.data_ptr() % 16, part.is_conj()


def likeness_to(args: tuple[Any, ...]) -> Callable[[tuple[Any, ...]], bool] | None:
    """A quick test of all that `key_of`, `is_traced` and `Circumstances` cover. None unless they are plain tensors."""
    are_plain = all(type(x) is torch.Tensor and x.layout is torch.strided and not x.data_ptr() % 16 for x in args)
    if NEEDS_DEFAULT_STREAM or not (args and are_plain):
        return None
    # This is how torch.compile guards its own graphs. It sees autocast and tracers in the dispatch keys.
    check, count = TensorGuards(*args, dynamic_dims_sizes=None, dynamic_dims_strides=None).check, len(args)
    is_grad_enabled = torch.is_grad_enabled

    def is_like(others: tuple[Any, ...]) -> bool:
        if len(others) != count or is_grad_enabled() or is_in_torch_dispatch_mode() or not check(*others):
            return False
        for tensor in others:  # noqa: SIM110 (a generator would cost as much as all the rest)
            if tensor.data_ptr() % 16:
                return False
        return True

    return is_like


def _describe(leaf: Any) -> str:
    if not isinstance(leaf, torch.Tensor):
        return repr(leaf)[:80]
    kind = f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
    if leaf.layout != torch.strided:
        return f"{str(leaf.layout).removeprefix('torch.')} {kind}"
    notes = {
        f" strides {list(leaf.stride())}": not leaf.is_contiguous(),
        f" at {leaf.data_ptr() % 16} bytes past a multiple of 16": leaf.data_ptr() % 16,
        " conjugated": leaf.is_conj(),
    }
    return kind + "".join(note for note, holds in notes.items() if holds)
