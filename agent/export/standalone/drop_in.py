"""Runs the kernel where it was verified, and the reference everywhere else."""

import copy
import re
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from . import loading, weights
from .agreement import disagreement, leaves

Leaves = list[tuple[str, Any]]
Tensors = list[torch.Tensor]

_PACKED = "['packed object']"
_SIZES = re.compile(r"(?<=\w)\[([\d, ]*)\]$")
_MOST_REMEMBERED = 1024


def accelerate(model: Any = None, *, any_shape: bool = False) -> Any:
    """Make `model` run the kernel, and return it. Its class, weights and `state_dict` stay as they are.

    With no `model`, a new reference is made. A function is returned wrapped, since it cannot be changed.
    `any_shape` also lets the kernel run on sizes that were not checked, if ranks and dtypes are the same.
    """
    if model is None:
        model = loading.placed(loading.new_reference(loading.cases()[0][0]), loading.SETUP["device"])
    if not isinstance(model, torch.nn.Module):
        return DropIn(model, any_shape)
    model.forward = DropIn(model, any_shape)
    return model


class DropIn:
    """Stands in for a module's `forward`. `kernel_calls` counts the calls that the kernel served."""

    def __init__(self, model: Any, any_shape: bool) -> None:
        self.kernel_calls = 0
        self._model, self._any_shape = model, any_shape
        self._state: Any = None
        self._kernel: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return DropIn, (self._model, self._any_shape)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._state is None or self._state != self._current_state():
            self._forget()
        given = [*leaves(args, "input"), *leaves(kwargs, "input")]
        tensors = [leaf for _, leaf in given if isinstance(leaf, torch.Tensor)]
        key = (self._needs_gradients(tensors), _autocasts(), *((path, _key(leaf)) for path, leaf in given))
        if self._trusted.get(key):
            output = self._kernel(*args, **kwargs)
            self.kernel_calls += 1
            _rebind(self._ties)
        elif key in self._trusted:
            output = self._reference(*args, **kwargs)
            _rebind((theirs, ours) for ours, theirs in self._ties)
        else:
            output = self._first_call(key, given, tensors, args, kwargs)
        self._state = self._current_state()
        return output

    def _reference(self, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self._model, torch.nn.Module):
            return type(self._model).forward(self._model, *args, **kwargs)
        return self._model(*args, **kwargs)

    def _forget(self) -> None:
        """The weights or the mode have changed, and the kernel may have kept something that it derived from them."""
        self._slots = list(weights.slots_of(self._model).values())
        self._modules = list(weights.modules_of(self._model).values())
        self._kernel, self._ties, self._trusted = None, [], {}

    def _current_state(self) -> Any:
        tensors = [holder.get(key) for holder, key in self._slots]
        marks = [x is not None and (id(x), x.data_ptr(), _writes_to(x)) for x in tensors]
        return marks, [module.training for module in self._modules]

    def _needs_gradients(self, tensors: Tensors) -> bool:
        held = map(weights.tensor_in, self._slots)
        return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in [*tensors, *held])

    def _first_call(self, key: Any, given: Leaves, tensors: Tensors, args: Any, kwargs: Any) -> Any:
        """The reference answers. The kernel is tried beside it, since these weights are not those that were judged."""
        reason = _unverified(given, tensors, self._any_shape, needs_gradients=key[0])
        untouched: Any = None
        trial = None
        try:
            if not (reason := reason or self._make_kernel(tensors)):
                untouched, trial = _copied(args), self._trial(args, kwargs, tensors)
        except Exception as error:
            reason = f"the kernel failed with {type(error).__name__}: {str(error)[-2000:]}"
        output = self._reference(*args, **kwargs)
        _rebind((theirs, ours) for ours, theirs in self._ties)
        if reason is None and (wrong := disagreement(untouched, trial, output)):
            reason = f"the kernel disagrees with it here: {wrong}"
        if reason is not None:
            warnings.warn(f"Using the reference: {reason}.", stacklevel=3)
        if len(self._trusted) >= _MOST_REMEMBERED:
            self._trusted.clear()
        self._trusted[key] = reason is None
        return output

    def _make_kernel(self, tensors: Tensors) -> str | None:
        """Returns why there can be none."""
        if self._kernel is not None:
            return None
        device = next((x.device for x in tensors if x.device.type == loading.SETUP["device"]), loading.SETUP["device"])
        with _own_random_stream(tensors), torch.inference_mode(False):
            loading.kernel()
            for init, _ in loading.cases():
                torch.default_generator.manual_seed(0)
                twin = loading.new_reference(init)
                if weights.same_configuration(self._model, twin):
                    break
            else:
                return "this module has other sizes or settings than the one that was verified"
            torch.default_generator.manual_seed(0)
            if loading.SETUP["format"] == "captured":
                twin, kernel = self._model, loading.new_kernel(init, _without_drop_in(self._model))
            else:
                twin, kernel = loading.placed(twin, device), loading.new_kernel(init)
                for path, module in weights.modules_of(kernel).items():
                    module.training = getattr(weights.modules_of(self._model).get(path, self._model), "training", True)
            self._kernel = loading.placed(kernel, device)
            self._ties = weights.tie(self._kernel, twin, self._model)
        return None

    def _trial(self, args: Any, kwargs: Any, tensors: Tensors) -> Any:
        """A call of the kernel that leaves inputs, shared state and the random stream as they were."""
        state = [x for _, slot in self._ties if not isinstance(x := weights.tensor_in(slot), torch.nn.Parameter)]
        saved = [x.detach().clone() for x in state]
        args, kwargs = _copied((args, kwargs))
        try:
            with _own_random_stream(tensors):
                return _copied(self._kernel(*args, **kwargs))
        finally:
            for tensor, before in zip(state, saved, strict=True):
                tensor.data.copy_(before)


def _writes_to(tensor: torch.Tensor) -> int:
    """A kernel whose gradients were verified reads the parameters themselves, so a training step is no change."""
    trained = loading.SETUP["backward"] and tensor.requires_grad
    return 0 if trained or tensor.is_inference() else tensor._version


def _unverified(given: Leaves, tensors: Tensors, any_shape: bool, *, needs_gradients: bool) -> str | None:
    if needs_gradients and not loading.SETUP["backward"]:
        return "gradients were not verified. Call it under torch.no_grad() to get the kernel"
    if _autocasts():
        return "autocast was not verified"
    if tensors and all(x.device.type != loading.SETUP["device"] for x in tensors):
        return f"the kernel was verified on {loading.SETUP['device']} only"

    def general(lines: Iterable[str]) -> list[str]:
        return [_SIZES.sub(lambda sizes: f" of rank {len(sizes[1].split())}", x) if any_shape else x for x in lines]

    lines = [f"{path}: {_describe(leaf)}" for path, leaf in given if torch.is_tensor(leaf) or "]." not in path]
    for verified in loading.SETUP["inputs"]:
        if any(_PACKED in line for line in verified):  # As the first checker listed an object.
            wanted = [kind for line in verified if re.match(r"\w+\[", kind := line.partition(": ")[2])]
            if general(wanted) == general(map(_describe, tensors)):
                return None
        elif sorted(general(verified)) == sorted(general(lines)):
            return None
    return f"the kernel was not verified on {'; '.join(lines)}"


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


def _key(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return repr(leaf)
    layout = (leaf.stride(), leaf.data_ptr() % 16, leaf.is_conj()) if leaf.layout == torch.strided else leaf.layout
    return leaf.shape, leaf.dtype, leaf.device, layout


def _autocasts() -> bool:
    return torch.is_autocast_enabled(loading.SETUP["device"])


def _rebind(pairs: Iterable[tuple[weights.Slot, weights.Slot]]) -> None:
    """A model may replace a tensor of its state, and not write to it. The other model follows."""
    for source, (holder, key) in pairs:
        holder[key] = weights.tensor_in(source)


def _own_random_stream(tensors: Tensors) -> Any:
    return torch.random.fork_rng(devices=list({x.device for x in tensors if x.is_cuda}))


def _copied(value: Any) -> Any:
    """`deepcopy` alone refuses tensors that are part of an autograd graph."""
    tensors = [leaf for _, leaf in leaves(value, "") if isinstance(leaf, torch.Tensor)]
    return copy.deepcopy(value, {id(x): _copy_of(x) for x in tensors})


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """With its strides, alignment and conjugate bit, which a kernel may depend on."""
    if tensor.layout != torch.strided or not tensor.numel():
        return tensor.detach().clone()
    before = min(int(tensor.storage_offset()), tensor.data_ptr() % 16 // tensor.element_size())
    size = before + 1 + sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    stored = tensor.detach().conj() if tensor.is_conj() else tensor.detach()
    memory = stored.as_strided((size,), (1,), tensor.storage_offset() - before).clone()
    like = memory.as_strided(tensor.shape, tensor.stride(), before)
    return like.conj() if tensor.is_conj() else like


def _without_drop_in(model: Any) -> Any:
    """A copy. Hooks on the module itself run around the drop-in, so they must not run inside it too."""
    if not isinstance(model, torch.nn.Module):
        return model
    bare = copy.copy(model)
    vars(bare).pop("forward", None)
    bare._forward_hooks, bare._forward_pre_hooks = type(model._forward_hooks)(), type(model._forward_pre_hooks)()
    return copy.deepcopy(bare)
