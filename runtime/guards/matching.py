"""Holds a module and a call against a kernel's guards, and says in words what does not match."""

import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ..manifest import CallGuard, EntryManifest, KernelManifest
from .calls import signature_of, size_out_of_range, volume_step
from .modules import describe_module, settings_in

OTHER_MODULE = "this module has other sizes or settings than the one that was verified"
OTHER_INPUTS = "the kernel was not verified on such inputs"
FOREIGN_CODE = "the module runs code that a kernel would skip"
_warned: set[str] = set()


class Refusal(NamedTuple):
    cause: str
    """One of a few fixed texts, by which calls are counted."""
    detail: str = ""


STALE_WEIGHTS = Refusal("the kernel would miss a change of weights", "if they never change, pass frozen_weights=True")
SIDE_STREAM = Refusal("the kernel launches on the default stream", "it would be wrong on another, or in a CUDA graph")
TF32_OFF = Refusal("TF32 is turned off", "the kernel was verified only to its accuracy, so judge it with --no-tf32")
SEVERAL_DEVICES = Refusal("the call uses several GPUs")


class CallMatch(NamedTuple):
    guard: int
    device: int | None
    """The index of the arguments' GPU."""
    is_in_range: bool
    volume_step: int = 0


class ModuleMatch(NamedTuple):
    guards: tuple[int, ...]
    """The places of those that are for this module, in its mode."""
    number: int
    """Its place among the verified modules."""
    layer: int | None
    """Its place in a stack of layers."""


class Circumstances(NamedTuple):
    """Beside the module, the arguments and the stream, all that decides whether a call may use the kernel."""

    gradients: tuple[bool, str] | None
    """Whether every floating-point argument requires one, and which parameters do. None if the call records none."""
    has_verified_autocast: bool


def warn_once(refusal: Refusal) -> None:
    if refusal.cause not in _warned:
        _warned.add(refusal.cause)
        warnings.warn(f"Using the reference: {': '.join(filter(None, refusal))}.", stacklevel=5)


def is_traced() -> bool:
    """A tracer or a transform sees none of a kernel's work, and would record its empty result."""
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return is_transformed or is_in_torch_dispatch_mode() or torch._C._is_tracing()


def match_module(kernel: KernelManifest, model: Any) -> ModuleMatch | Refusal:
    own, verified = describe_module(model, kernel["index_names"]), kernel["modules"]
    alike = [number for number, other in enumerate(verified) if other["facts"] == own["facts"]]
    if not alike:
        nearest = min((_differences(own["facts"], other["facts"]) for other in verified), key=len)
        return Refusal(OTHER_MODULE, "; ".join(nearest[:3]))
    settings = settings_in(model) if kernel["index_names"] else {}
    indices = [settings.get(name) for name in kernel["index_names"]]
    if any(type(x) is not int or x not in (kernel["indices"] or [x]) for x in indices):
        return Refusal(OTHER_MODULE, f"{kernel['index_names'][0]} is {indices[0]}, which no recorded instance had")
    guards = {
        place: number
        for place, guard in enumerate(kernel["guards"])
        for number in guard["modules"]
        if number in alike and (verified[number]["training"] == own["training"] or "mode" in guard["held"])
    }
    if not guards:
        return _other_mode(verified[alike[0]]["training"])
    return ModuleMatch(tuple(guards), next(iter(guards.values())), indices[0] if indices else None)


def match_entry(entry: EntryManifest, model: Any) -> Refusal | None:
    own = describe_module(model, entry["written"])
    if not (alike := [other for other in entry["modules"] if other["facts"] == own["facts"]]):
        nearest = min((_differences(own["facts"], other["facts"]) for other in entry["modules"]), key=len, default=[])
        return Refusal(OTHER_MODULE, "; ".join(nearest[:3]))
    return None if any(other["training"] == own["training"] for other in alike) else _other_mode(alike[0]["training"])


def match_form(entry: EntryManifest, form: dict[str, str]) -> Refusal | None:
    if form in entry["forms"]:
        return None
    nearest = min((_differences(form, other) for other in entry["forms"]), key=len, default=[])
    advice = "Call the model so in the workload's cover(model)"
    return Refusal("the model was not verified for such a call", f"{'; '.join(nearest[:3])}. {advice}")


def match_call(
    kernel: KernelManifest, places: Sequence[int], parts: list[Any], names: Sequence[str], *, any_shape: bool
) -> CallMatch | Refusal:
    """`places` are those of the guards to try, and `names` those of the positional arguments."""
    devices = {x.device.index for x in parts if isinstance(x, torch.Tensor) and x.is_cuda}
    if len(devices) > 1:
        return SEVERAL_DEVICES
    call, device = signature_of(parts), next(iter(devices), None)
    guards = {place: kernel["guards"][place] for place in places}
    of_form = {place: guard for place, guard in guards.items() if guard["form"] == call.form}
    if not of_form:
        nearest = min((_differences(call.form, guard["form"]) for guard in guards.values()), key=len)
        return Refusal(OTHER_INPUTS, _with_names("; ".join(nearest[:3]), names))
    outside = {place: size_out_of_range(call.sizes, guard["sizes"]) for place, guard in of_form.items()}
    if (found := next((place for place, size in outside.items() if size is None), None)) is not None:
        return CallMatch(found, device, is_in_range=True, volume_step=volume_step(call.sizes, guards[found]["sizes"]))
    if any_shape:
        return CallMatch(next(iter(of_form)), device, is_in_range=False)
    size = next(iter(outside.values())) or ""
    ranges = dict.fromkeys(_range_text(guard, size) for guard in of_form.values())
    detail = f"{_size_text(size)} is {call.sizes[size]}, and it was verified for {' or '.join(ranges)}"
    cause = "a size is outside the verified ranges" if kernel["target_class"] else OTHER_INPUTS
    return Refusal(cause, _with_names(detail, names))


def refusal_of_circumstances(
    guard: CallGuard, trainable: str, now: Circumstances, *, frozen_weights: bool
) -> Refusal | None:
    """`trainable` is the verified module's."""
    held = guard["held"]
    if "live_weights" not in held and not frozen_weights:
        return STALE_WEIGHTS
    if now.gradients is None and "inference" not in held:
        return Refusal("a call without gradients was not verified")
    if now.gradients is not None and "gradients" not in held:
        return Refusal("gradients were not verified", "call it under torch.no_grad() to get the kernel")
    if now.gradients is not None and now.gradients != (True, trainable):
        detail = "it was verified with gradients for every floating-point argument and every trainable weight"
        return Refusal("other tensors require gradients than in the verified call", detail)
    if not now.has_verified_autocast:
        return Refusal("autocast is not as it was when the kernel was verified")
    return None


def _other_mode(training: str) -> Refusal:
    mode = "train" if "1" in training else "eval"
    return Refusal("the module is in another mode than the one that was verified", f"that was {mode} mode")


def _differences(own: dict[str, str], verified: dict[str, str]) -> list[str]:
    return [
        f"{name} is {own.get(name, 'absent')}, and was {verified.get(name, 'absent')} when verified"
        for name in verified | own
        if own.get(name) != verified.get(name)
    ]


def _size_text(size: str) -> str:
    return re.sub(r"^(.*)#(\d+)$", r"dimension \2 of \1", size)


def _range_text(guard: CallGuard, size: str) -> str:
    rule = guard["sizes"][size]
    if rule["sum_of"]:
        return " plus ".join(map(_size_text, rule["sum_of"]))
    return str(rule["low"]) if rule["low"] == rule["high"] else f"{rule['low']} to {rule['high']}"


def _with_names(text: str, names: Sequence[str]) -> str:
    """Turns `input[0]` and `input['mask']` into the names that the caller knows."""
    text = re.sub(r"input\['(\w+)'\]", r"\1", text)
    return re.sub(r"input\[(\d+)\]", lambda at: names[int(at[1])] if int(at[1]) < len(names) else at[0], text)
