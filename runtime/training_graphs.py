"""Replays one compiled piece of a training step from two CUDA graphs: its forward pass, and its backward pass.

torch's own graphs hand out outputs and gradients that the next replay overwrites. These hand out copies.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .generators import states_of, torch_generators
from .gradients import require_unchanged
from .guards.backends import backend_settings
from .guards.snapshot import version_of
from .idle_inputs import IdleInputs
from .replay import capturing
from .turns import LOCK, in_turn

MOST_SHAPES = 2
"""Each keeps a set of gradients. Calls of further shapes run the compiled code without graphs."""
_CALLS_BEFORE_CAPTURE, _MOST_COUNTED = 2, 256
_SMALL_BYTES, _MOST_JOINED_BYTES = 2**20, 2**25
_KIND = attrgetter("shape", "dtype", "requires_grad")


def can_replay(graph: torch.fx.GraphModule) -> bool:
    """A replay would skip work on the host, and waiting for other processes."""
    nodes = [node for each in graph.modules() if isinstance(each, torch.fx.GraphModule) for node in each.graph.nodes]
    values = tree_leaves([node.meta.get("example_value") for node in nodes])
    devices = {each.device for each in values if isinstance(each, torch.Tensor)}
    is_collective = any("c10d" in str(node.target) for node in nodes)
    return len(devices) == 1 and devices.pop().type == "cuda" and not is_collective


class _Gradients:
    """Those of a captured pass. Each copy costs the host several microseconds, so small ones are copied as one."""

    def __init__(self, found: Sequence[torch.Tensor | None]) -> None:
        self._count, self._apart = len(found), {at: x for at, x in enumerate(found) if x is not None}
        small, room = dict[torch.dtype, list[int]](), _MOST_JOINED_BYTES
        for at, x in sorted(self._apart.items(), key=lambda pair: pair[1].nbytes):
            # Each must begin at a multiple of 16 bytes, or an optimizer's kernels are slower.
            if x.is_contiguous() and x.nbytes and not x.nbytes % 16 and x.nbytes <= min(room, _SMALL_BYTES):
                small.setdefault(x.dtype, []).append(at)
                room -= x.nbytes
        self._joined = []
        for places in small.values():
            parts = [*map(self._apart.pop, places)]
            likes = [torch.empty_like(each, device="meta") for each in parts]
            self._joined.append((places, torch.cat([each.view(-1) for each in parts]), likes))

    def copies(self) -> list[Any]:
        copied = torch._foreach_mul([*self._apart.values()], 1) if self._apart else ()
        found = dict(zip(self._apart, copied, strict=True))
        for places, joined, likes in self._joined:
            found |= zip(places, torch.ops.aten.unflatten_dense_tensors(joined.clone(), likes), strict=True)
        return [*map(found.get, range(self._count))]


class _Passes:
    """Both passes for one shape of call. Weights and buffers are read where they lie, and other tensors from copies."""

    def __init__(self, compiled: Callable[..., Any], args: Sequence[Any], copied: list[int], memory: Any) -> None:
        """Captures, which runs nothing. Raises `RuntimeError` if a pass waits for the GPU."""
        own = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
        self.inputs = {
            at: x.new_empty_strided(x.shape, x.stride()).copy_(x) for at, x in enumerate(own) if at in copied
        }
        own = [self.inputs.get(at, x) for at, x in enumerate(own)]
        self.sources = [at for at, x in enumerate(args) if isinstance(x, torch.Tensor) and x.requires_grad]
        versions = {at: x._version for at, x in enumerate(own) if isinstance(x, torch.Tensor)}
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        sources = [own[at].requires_grad_() for at in self.sources]
        with capturing(self.forward, memory):
            outputs = [*compiled(*own)]
        self.written = [at for at, version in versions.items() if own[at]._version != version]
        given = {own[at].untyped_storage().data_ptr() for at in versions} - {0}
        returned = [x.untyped_storage().data_ptr() for x in outputs if isinstance(x, torch.Tensor) and x.numel()]
        if {*self.written} & {*copied} or given & {*returned} or len({*returned}) < len(returned):
            raise RuntimeError("Copies would not share memory as its own tensors do.")
        self.upstream = {at: torch.zeros_like(x) for at, x in enumerate(outputs) if getattr(x, "requires_grad", False)}
        self.zeros = {*self.upstream}
        with capturing(self.backward, memory):
            found = torch.autograd.grad(
                [outputs[at] for at in self.upstream], sources, [*self.upstream.values()], allow_unused=True
            )
            self.gradients = _Gradients(found)
        self.outputs = [x.detach() if isinstance(x, torch.Tensor) else x for x in outputs]

    def run_forward(self, args: Sequence[Any]) -> list[Any]:
        for at, held in self.inputs.items():
            held.data.copy_(args[at])
        self.forward.replay()
        torch.autograd.graph.increment_version([args[at] for at in self.written])
        return [x.clone() if isinstance(x, torch.Tensor) else x for x in self.outputs]

    def run_backward(self, upstream: Sequence[Any]) -> list[Any]:
        for at, held in self.upstream.items():
            if upstream[at] is not None:
                held.copy_(upstream[at])
            elif at not in self.zeros:
                held.zero_()
        self.zeros = {at for at in self.upstream if upstream[at] is None}
        self.backward.replay()
        return self.gradients.copies()


class _Turn:
    """One replay's hold on the activations. It ends with the backward pass, or when autograd drops the step."""

    def __init__(self, passes: _Passes, device: int | None, weights: list[torch.Tensor], idle: IdleInputs) -> None:
        self.passes, self.device, self.idle, self.is_over = passes, device, idle, False
        self.weights, self.versions = weights, [*map(version_of, weights)]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, turn: _Turn, outputs: list[Any], *sources: torch.Tensor) -> Any:
        """The forward pass is already underway, so the GPU does not wait for autograd."""
        ctx.turn = turn
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(x for at, x in enumerate(outputs) if isinstance(x, torch.Tensor) and at not in turn.passes.upstream)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        turn = ctx.turn
        if all(each is None for each in upstream):
            return (None,) * len(ctx.needs_input_grad)
        require_unchanged(turn.weights, turn.versions)
        if turn.is_over or torch.is_grad_enabled():
            raise RuntimeError("A replayed step goes backward only once. Use accelerate(model, cuda_graphs=False).")
        gradients = in_turn(turn.device, turn.passes.run_backward, upstream)
        turn.is_over = True
        if turn.idle.users:
            places = {source: at for at, source in enumerate(turn.passes.sources)}
            gradients = turn.idle.masked(gradients, places, {at for at, x in enumerate(upstream) if x is not None})
        return None, None, *gradients


class CompiledStep:
    """All its graphs share their memory, so it replays only while no earlier replay awaits its backward pass."""

    def __init__(self, compiled: Callable[..., Any], graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> None:
        """`graph` and `inputs` are what Dynamo gave the compiler."""
        tensors = {at: x for at, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
        self._compiled, self._device = compiled, next((x.device.index for x in tensors.values() if x.is_cuda), None)
        self._kept = [at for at, x in tensors.items() if _is_the_models(x)]
        self._weights = [at for at, x in tensors.items() if isinstance(x, torch.nn.Parameter)]
        self._copied = [at for at in tensors if at not in self._kept]
        self._numbers = [at for at in range(len(inputs)) if at not in tensors]
        self._passes: dict[Any, _Passes | None] = {}
        self._calls, self._last_turn, self._memory = Counter[Any](), None, None
        self._has_checkpoints = any("checkpoint" in str(node.target) for node in graph.graph.nodes)
        self._has_gone_backward, self._is_refused = False, not can_replay(graph)
        self._idle = IdleInputs(graph)

    def __call__(self, may_replay: Callable[[], bool], *args: Any) -> Sequence[Any]:
        if not self._is_refused and may_replay() and (outputs := self._replay(args)) is not None:
            return outputs
        generators = torch_generators(self._device) * self._has_checkpoints
        before, outputs = states_of(generators), self._compiled(*args)
        # A checkpoint that draws sets the generator back on the host, which a replay would not.
        self._is_refused |= not all(map(torch.equal, before, states_of(generators)))
        for node in {each.grad_fn for each in tree_leaves(outputs) if isinstance(each, torch.Tensor) and each.grad_fn}:
            node.register_hook(self._after_backward)
        self._idle.watch(args, outputs)
        return outputs

    def _after_backward(self, gradients: tuple[Any, ...], upstream: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Given no gradient, compiled code still returns zeros, and those cannot be differentiated."""
        self._has_gone_backward = True  # That pass is compiled and tuned when it first runs, which no capture could do.
        return (None,) * len(gradients) if all(each is None for each in upstream) else None

    def _replay(self, args: Sequence[Any]) -> Sequence[Any] | None:
        """None if this call is not replayed."""
        with LOCK:
            if (last := self._last_turn and self._last_turn()) and not last.is_over:
                return None
            if (passes := self._passes_for(args)) is None:
                return None
            with torch.no_grad():
                outputs = in_turn(self._device, passes.run_forward, args)
            turn = _Turn(passes, self._device, [args[at] for at in self._weights], self._idle)
            self._last_turn = weakref.ref(turn)
        return _Replay.apply(turn, outputs, *(args[at] for at in passes.sources))

    def _passes_for(self, args: Sequence[Any]) -> _Passes | None:
        places = (*map(torch.Tensor.data_ptr, map(args.__getitem__, self._kept)),)
        kinds = ((*_KIND(args[at]), args[at].stride()) for at in self._copied)
        if (key := (places, backend_settings(), *kinds, *(args[at] for at in self._numbers))) in self._passes:
            return self._passes[key]
        if len(self._calls) >= _MOST_COUNTED:
            self._calls.clear()
        self._calls[key] += 1
        if self._calls[key] <= _CALLS_BEFORE_CAPTURE or not self._has_gone_backward:
            return None
        if len(self._passes) < MOST_SHAPES:
            self._passes[key] = None
            if not any(0 in args[at].stride() for at in self._copied):
                with suppress(RuntimeError):
                    self._passes[key] = in_turn(self._device, self._capture, args)
        return self._passes.get(key)

    def _capture(self, args: Sequence[Any]) -> _Passes:
        self._memory = self._memory or (torch.cuda.graph_pool_handle(), torch.cuda.Stream())
        return _Passes(self._compiled, args, self._copied, self._memory)


def _is_the_models(tensor: torch.Tensor) -> bool:
    """A weight, or what Dynamo has marked as a buffer."""
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")
