"""Records one call of a module as a graph of ATen operators, with the calls of the modules inside it."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ...runtime.guards.modules import settings_in
from ...runtime.tensors.tree import flatten, with_paths

_MOST_OPS, _MOST_BYTES = 3000, 2**31
_KEPT_WHOLE = {F.linear: "linear", F.scaled_dot_product_attention: "sdpa"}
_KEPT_WHOLE |= {getattr(torch, name): name for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
"""What these become in ATen depends on the device, the dtype and the sizes."""
_HOST_READS = ("tolist", "numpy", "__array__")
"""These hand a tensor's values to Python without any ATen operator."""


class TraceTooLarge(Exception):
    pass


@dataclass(eq=False)
class TracedValue:
    """A tensor at one moment. With neither `op` nor `path`, where it came from is unknown."""

    tensor: torch.Tensor
    op: "TracedOp | None" = None
    path: str | None = None
    """An expression such as `args[0]` or `module.mlp.weight`, for what was there before the call."""
    users: "list[TracedOp]" = field(default_factory=list)
    is_fixed: bool = False
    """Whether it depends on nothing but the module's own tensors and constants."""
    is_positional: bool = False
    """Whether it depends on nothing but integer arguments, buffers and constants, as a mask or a rotary table may."""

    @property
    def number(self) -> int:
        return self.op.number if self.op else -1


@dataclass(eq=False)
class TracedOp:
    function: Any
    name: str
    """Such as `add_` or `linear`."""
    args: tuple[Any, ...]
    """With a `TracedValue` for each tensor, as in `kwargs`."""
    kwargs: dict[str, Any]
    number: int
    module: str
    """The class of the innermost module that was running."""
    written: list[TracedValue]
    outputs: list[TracedValue] = field(default_factory=list)

    @functools.cached_property
    def inputs(self) -> list[TracedValue]:
        return values_in((self.args, self.kwargs))

    @property
    def is_unrepeatable(self) -> bool:
        """Whether it draws random numbers, or gives Python something of a tensor's values to branch on."""
        tags = (torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape)
        is_masked = any(each.tensor.dtype == torch.bool for each in self.inputs[1:])
        is_tagged = any(tag in getattr(self.function, "tags", ()) for tag in tags)
        return not self.outputs or (is_masked if self.name == "index" else is_tagged)


@dataclass(eq=False)
class TracedCall:
    """Of the module, or of one inside it."""

    path: str
    module: torch.nn.Module
    args: Any
    kwargs: Any
    ops: range
    result: Any = None
    """With a `TracedValue` for each tensor in tuples, lists and dicts, as in the arguments."""


@dataclass
class ModuleTrace:
    ops: list[TracedOp]
    calls: list[TracedCall]
    """As they ended, so the module's own is the last."""
    before: dict[str, Any]
    """The arguments' and the module's leaves by path, with a `TracedValue` for each tensor."""
    after: dict[str, Any]
    objects: dict[int, str]
    """The path of each argument by its id."""
    tuples: dict[str, list[str]]
    """Among the arguments after the call: the paths of each one's items, by its own."""


def values_in(nested: Any) -> list[TracedValue]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, TracedValue)]


def trace_call(module: torch.nn.Module, args: Any, kwargs: dict[str, Any], index: int | None) -> ModuleTrace:
    """The call changes the module and its arguments as any other would. `index` is the module's place in a stack."""
    recorder = _OpRecorder()
    before = {path: recorder.source(leaf, path) for path, leaf in _leaves_of(module, args, kwargs, index)}
    hooks = [hook for name, inner in module.named_modules() for hook in recorder.watch(inner, path_in_module(name))]
    try:
        with torch.no_grad(), _WholeFunctions(recorder), recorder:
            module(*args, **kwargs)
    finally:
        for hook in hooks:
            hook.remove()
    after = {path: recorder.traced(leaf) for path, leaf in _leaves_of(module, args, kwargs, index)}
    objects = {id(x): f"args[{at}]" for at, x in enumerate(args)} | {id(x): f"kwargs[{y!r}]" for y, x in kwargs.items()}
    held = (
        (x, part[1]) for x, part in argument_parts(args, kwargs, index) if type(part) is tuple and part[0] == "tuple"
    )
    tuples = {path: [f"{path}[{at}]" for at in places] for path, places in held}
    return ModuleTrace(recorder.ops, recorder.calls, before, after, objects, tuples)


def path_in_module(dotted: str) -> str:
    """`mlp.0.weight` is read as `module.mlp[0].weight`."""
    return re.sub(r"\.(\d+)\b", r"[\1]", f"module.{dotted}".rstrip("."))


def argument_parts(args: Any, kwargs: dict[str, Any], index: int | None) -> Iterator[tuple[str, Any]]:
    """Each leaf by its path. A container is a tuple, as `flatten` gives it."""
    yield from with_paths(flatten(tuple(args), index), "args")
    yield from with_paths(flatten(kwargs, index), "kwargs")


def _leaves_of(module: torch.nn.Module, args: Any, kwargs: Any, index: int | None) -> list[tuple[str, Any]]:
    given = [(path, part) for path, part in argument_parts(args, kwargs, index) if type(part) is not tuple]
    held = dict(module.named_parameters()) | dict(module.named_buffers()) | settings_in(module)
    return given + [(path_in_module(name), leaf) for name, leaf in held.items()]


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    def extent(x: torch.Tensor) -> range:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return range(x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size() * bool(x.numel()))

    a, b = extent(one), extent(other)
    return max(a.start, b.start) < min(a.stop, b.stop)


class _OpRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: list[TracedOp] = []
        self.calls: list[TracedCall] = []
        self._open: list[TracedCall] = []
        self._is_inside_op, self._bytes = False, 0
        # Each tensor is kept alive, so that no other takes its address.
        self._live: dict[int, tuple[torch.Tensor, TracedValue]] = {}
        self._by_place: dict[Any, TracedValue] = {}

    def source(self, leaf: Any, path: str) -> Any:
        if isinstance(leaf, torch.Tensor) and leaf._cdata not in self._live:
            is_fixed = path.startswith("module")
            is_positional = not isinstance(leaf, torch.nn.Parameter) if is_fixed else not leaf.is_floating_point()
            self._bind(leaf, TracedValue(leaf, path=path, is_fixed=is_fixed, is_positional=is_positional))
        return self.traced(leaf)

    def traced(self, nested: Any) -> Any:
        """A packed sequence stays whole, since it cannot be made of anything but tensors."""
        return tree_map_only(torch.Tensor, self._value_of, nested, is_leaf=lambda x: isinstance(x, PackedSequence))

    def watch(self, module: torch.nn.Module, path: str) -> list[Any]:
        def enter(_: Any, args: Any, kwargs: Any) -> None:
            self._open.append(TracedCall(path, module, self.traced(args), self.traced(kwargs), range(len(self.ops), 0)))

        def leave(_: Any, args: Any, result: Any) -> None:
            call = self._open.pop()
            call.ops, call.result = range(call.ops.start, len(self.ops)), self.traced(result)
            self.calls.append(call)

        return [module.register_forward_pre_hook(enter, with_kwargs=True), module.register_forward_hook(leave)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_inside_op:
            return func(*args, **(kwargs or {}))
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | (kwargs or {})
        written = [given.get(x.name) for x in func._schema.arguments if x.alias_info and x.alias_info.is_write]
        return self.record(func, func.overloadpacket.__name__, args, kwargs or {}, written)

    def record(self, function: Callable[..., Any], name: str, args: Any, kwargs: Any, written: list[Any]) -> Any:
        given = (args, kwargs) if name == "lift_fresh" else self.traced((args, kwargs))  # That one makes a constant.
        targets = [each for each in tree_leaves(written) if isinstance(each, torch.Tensor)]
        running = type(self._open[-1].module).__name__ if self._open else ""
        op = TracedOp(function, name, given[0], given[1], len(self.ops), running, self.traced(targets))
        self._is_inside_op = True
        try:
            for target in targets:
                self._forget(target)
            result = function(*args, **kwargs)
        finally:
            self._is_inside_op = False
        is_fixed, is_positional = all(x.is_fixed for x in op.inputs), all(x.is_positional for x in op.inputs)
        for tensor in (each for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
            made = TracedValue(tensor, op, is_fixed=is_fixed, is_positional=is_positional)
            op.outputs.append(self._bind(tensor, made))
            self._bytes += 0 if getattr(function, "is_view", False) else tensor.nbytes
        for value in op.inputs:
            value.users.append(op)
        self.ops.append(op)
        if len(self.ops) > _MOST_OPS or self._bytes > _MOST_BYTES:
            raise TraceTooLarge
        return result

    def _bind(self, tensor: torch.Tensor, value: TracedValue) -> TracedValue:
        self._live[tensor._cdata] = tensor, value
        self._by_place.setdefault(_place(tensor), value)
        return value

    def _value_of(self, tensor: torch.Tensor) -> TracedValue:
        if known := self._live.get(tensor._cdata):
            return known[1]
        return self._bind(tensor, self._by_place.get(_place(tensor)) or TracedValue(tensor))

    def _forget(self, target: torch.Tensor) -> None:
        """Before a write, the values in that memory get copies of their own. Other views of it become unknown."""
        for key, (tensor, value) in [*self._live.items()]:
            if _overlap(tensor, target):
                value.tensor = value.tensor.clone()
                self._by_place.pop(_place(tensor), None)
                del self._live[key]


class _WholeFunctions(TorchFunctionMode):
    def __init__(self, recorder: _OpRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.einsum and (operands := _as_linear(*args)):
            func, args = F.linear, operands
        if name := _KEPT_WHOLE.get(func) or (getattr(func, "__name__", None) in _HOST_READS and "read_by_host"):
            return self._recorder.record(func, name, args, kwargs or {}, [])
        return func(*args, **(kwargs or {}))


def _as_linear(equation: Any, *operands: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The input and the weight, if an `einsum` is a linear layer. ATen would hide that among permutations."""
    found = re.fullmatch(r"([\w.]*)(\w),(?:\2(\w)|(\w)\2)->\1(\w)", str(equation).replace(" ", ""))
    if not found or len(operands) != 2 or found[5] != (found[3] or found[4]) or found[5] in found[1] + found[2]:
        return None
    if found[2] in found[1] or len({*(letters := found[1].replace(".", ""))}) < len(letters):
        return None
    return operands[0], operands[1].T if found[3] else operands[1]
