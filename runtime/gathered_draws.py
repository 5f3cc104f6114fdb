"""Makes a compiled graph's small draws together, so that a CUDA graph launches them side by side.

Each is still torch's own kernel, at its own place in the generator's stream. One after the other, a sampler's draws
take longer than the rest of its work.
"""

import functools
import hashlib
import importlib
import itertools
import operator
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

_aten = torch.ops.aten
_IS_NORMAL: dict[Any, bool] = {
    _aten.randn.default: True,
    _aten.randn_like.default: True,
    _aten.rand.default: False,
    _aten.rand_like.default: False,
}
_FEWEST, _MOST, _MOST_ELEMENTS = 8, 256, 2**15
"""All that are gathered are in memory at once. A larger draw fills the GPU by itself."""
_DEVICE_KIND, _BRANCHES = "cuda", 16
_RARE_PRIORITY = -2
"""torch has a pool of streams for each priority. Another thread's work on one of these would join the capture."""
# Cached code calls the operator by its name, from wherever the package lies. Several packages may share it.
_NAMESPACE = f"kernelloop_{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]}"


class _Kind(NamedTuple):
    is_normal: bool
    shape: str
    dtype: torch.dtype
    device: torch.device


def is_draw(node: torch.fx.Node) -> bool:
    """Whether its operator says that it draws."""
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def gather_draws(graph: torch.fx.Graph) -> None:
    """Replaces each run of like draws in an ATen graph with one call, where the first of them stood."""
    for kind, run in [*_runs_in(graph)]:
        if kind.device.type == _DEVICE_KIND and len(run) >= _FEWEST and _is_small(run[0].meta["val"]):
            with graph.inserting_before(run[0]):
                arguments = (len(run), _size_of(run[0]), kind.is_normal, kind.dtype, kind.device)
                together = graph.call_function(getattr(torch.ops, _NAMESPACE).draws.default, arguments)
                parts = [graph.call_function(operator.getitem, (together, at)) for at in range(len(run))]
            together.meta["val"] = [node.meta["val"] for node in run]
            for node, part in zip(run, parts, strict=True):
                node.replace_all_uses_with(part, propagate_meta=True)
                graph.erase_node(node)


def _runs_in(graph: torch.fx.Graph) -> Iterator[tuple[_Kind, list[torch.fx.Node]]]:
    """Draws of one kind with no other draw between them."""
    draws = [*filter(_may_draw, graph.nodes)]  # torch's own iterator starts over when it is asked past its end.
    for kind, alike in itertools.groupby(draws, _kind_of):
        while kind and (run := [*itertools.islice(alike, _MOST)]):
            yield kind, run


def _may_draw(node: torch.fx.Node) -> bool:
    """Only torch's own operators say whether they do."""
    if node.op != "call_function" or getattr(node.target, "__module__", None) == "_operator":
        return False
    is_torchs = isinstance(node.target, torch._ops.OpOverload) and node.target.namespace in ("aten", "prims")
    return not is_torchs or is_draw(node)


def _kind_of(node: torch.fx.Node) -> _Kind | None:
    if node.target not in _IS_NORMAL or not (drawn := node.meta["val"]).dtype.is_floating_point:
        return None
    if not importlib.import_module("torch._prims_common").is_contiguous_or_false(drawn):
        return None
    return _Kind(_IS_NORMAL[node.target], str(drawn.shape), drawn.dtype, drawn.device)


def _is_small(drawn: torch.Tensor) -> bool:
    """For a symbolic size this adds a guard, so a call with larger ones is compiled anew."""
    shapes = importlib.import_module("torch.fx.experimental.symbolic_shapes")
    return shapes.guard_or_false(drawn.numel() <= _MOST_ELEMENTS)


def _size_of(draw: torch.fx.Node) -> list[Any]:
    if not isinstance(given := draw.args[0], torch.fx.Node):
        return [*given]  # pyright: ignore
    sizes = [*draw.meta["val"].shape]
    for dim, size in enumerate(sizes):
        if not isinstance(size, int):
            sizes[dim] = draw.graph.call_function(_aten.sym_size.int, (given, dim))
            sizes[dim].meta["val"] = size
    return sizes


def _empty(
    count: int, size: Sequence[int], is_normal: bool, dtype: torch.dtype, device: torch.device
) -> list[torch.Tensor]:
    return [torch.empty(size, dtype=dtype, device=device) for _ in range(count)]


def _draws(
    count: int, size: Sequence[int], is_normal: bool, dtype: torch.dtype, device: torch.device
) -> list[torch.Tensor]:
    drawn = _empty(count, size, is_normal, dtype, device)
    fill = torch.Tensor.normal_ if is_normal else torch.Tensor.uniform_
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        return [*map(fill, drawn)]
    main, branches = torch.cuda.current_stream(device), _branches(device)[:count]
    for branch in branches:
        branch.wait_stream(main)
    for at, tensor in enumerate(drawn):
        with torch.cuda.stream(branches[at % len(branches)]):
            fill(tensor)
    for branch in branches:
        main.wait_stream(branch)
    return drawn


@functools.cache
def _branches(device: torch.device) -> list[Any]:
    return [torch.cuda.Stream(device, priority=_RARE_PRIORITY) for _ in range(_BRANCHES)]


if not hasattr(getattr(torch.ops, _NAMESPACE), "draws"):
    _SCHEMA = "(int count, SymInt[] size, bool is_normal, ScalarType dtype, Device device) -> Tensor[]"
    torch.library.define(f"{_NAMESPACE}::draws", _SCHEMA, tags=[torch.Tag.nondeterministic_seeded])
    torch.library.impl(f"{_NAMESPACE}::draws", "CompositeExplicitAutograd", _draws)
    torch.library.register_fake(f"{_NAMESPACE}::draws", _empty)
