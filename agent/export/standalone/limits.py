"""What the verdict covers. A call outside it goes to the reference."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .loading import EVIDENCE, SETUP

Leaves = list[tuple[str, Any]]
Tensors = list[torch.Tensor]

_PACKED = "['packed object']"
_SIZES = re.compile(r"(?<=\w)\[([\d, ]*)\]$")
_WARNINGS = {warning["code"] for warning in EVIDENCE["verdict"]["warnings"]}


class Refusal(NamedTuple):
    cause: str
    """One of a few fixed texts, by which calls are counted."""
    detail: str = ""


class Circumstances(NamedTuple):
    """All but its arguments that decides whether a call may use the kernel."""

    needs_gradients: bool
    autocasts: bool
    on_wrong_stream: bool

    @classmethod
    def of(cls, tensors: Tensors, *, needs_gradients: bool) -> "Circumstances":
        # A CUDA graph is always captured on another stream than the default one.
        devices = {x.device for x in tensors if x.is_cuda} if "default_stream" in _WARNINGS else ()
        elsewhere = any(torch.cuda.current_stream(each) != torch.cuda.default_stream(each) for each in devices)
        return cls(needs_gradients, torch.is_autocast_enabled(SETUP["device"]), elsewhere)


def is_traced() -> bool:
    """A tracer sees none of the kernel's work, and would record its empty result."""
    return is_in_torch_dispatch_mode() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def refusal_of_weights(*, frozen_weights: bool) -> Refusal | None:
    if "folds_weights" in _WARNINGS and not frozen_weights:
        return Refusal("the kernel would miss a change of weights", "if they never change, pass frozen_weights=True")
    return None


def refusal_of_call(given: Leaves, circumstances: Circumstances, *, any_shape: bool) -> Refusal | None:
    tensors = [leaf for _, leaf in given if isinstance(leaf, torch.Tensor)]
    if circumstances.needs_gradients and not SETUP["backward"]:
        return Refusal("gradients were not verified", "call it under torch.no_grad() to get the kernel")
    if circumstances.autocasts:
        return Refusal("autocast was not verified")
    if circumstances.on_wrong_stream:
        return Refusal("the kernel launches on the default stream", "it would be wrong on another, or in a CUDA graph")
    if tensors and all(x.device.type != SETUP["device"] for x in tensors):
        return Refusal(f"the kernel was verified on {SETUP['device']} only")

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
    return Refusal("the kernel was not verified on such inputs", "; ".join(lines))


def key_of(leaf: Any) -> Any:
    """Equal for arguments that get the same answer."""
    if not isinstance(leaf, torch.Tensor):
        return repr(leaf)
    layout = (leaf.stride(), leaf.data_ptr() % 16, leaf.is_conj()) if leaf.layout == torch.strided else leaf.layout
    return leaf.shape, leaf.dtype, leaf.device, layout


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
