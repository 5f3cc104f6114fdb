"""The least time in which a GPU could read what the reference reads, and do its matrix products."""

from dataclasses import dataclass
from typing import Any

import torch

from ....problems.tensors.contents import byte_count, input_tensors, model_state
from ....problems.tensors.dispatch import OperatorMode, name_of, named_arguments
from ....problems.tensors.flops import flops_of
from ....runtime.tensors.kinds import dense_parts
from ....runtime.tensors.memory import span, storages_of
from ....runtime.tensors.tree import tensors
from ..pair import ModelPair

_FP32_PER_CYCLE = {(7, 0): 128, (7, 5): 128, (8, 0): 128}
_HALF_PER_CYCLE = {(8, 0): 2048, (9, 0): 4096, (10, 0): 8192, (10, 3): 8192}
"""Dense operations of one multiprocessor in one cycle. Other GPUs have 256 and 1024."""
_MATMULS_FOR_FP32 = 3
"""Split into two halves each, fp32 operands take three half-precision products."""
_GATHERS = {"embedding", "index", "index_select", "gather", "take"}
_READ_NOTHING_OF_FIRST = {
    "copy_",
    "index_put_",
    "index_copy_",
    "scatter_",
    "scatter_add_",
    "index_add_",
    "fill_",
    "zero_",
}


@dataclass(frozen=True)
class Floors:
    input_bytes: int = 0
    weight_bytes: int = 0
    output_bytes: int = 0
    compute_seconds: float | None = None
    needs_tensor_cores: bool = False
    cache_bytes: int = 0
    operators: int = 0
    """Of the reference, that do any work. Each is about one launch."""

    def bytes_moved(self, burst_size: int) -> float:
        """Weights may stay in the L2 cache from call to call, and the last results of a burst need not leave it."""
        weights, outputs = self.weight_bytes - self.cache_bytes, self.output_bytes - self.cache_bytes / burst_size
        return self.input_bytes + max(weights, 0) + max(outputs, 0)


class Demand(OperatorMode):
    """Counts the bytes that a call reads from each storage, and the cycles of its products."""

    def __init__(self, capability: tuple[int, int], *, half_suffices: bool) -> None:
        super().__init__()
        self.cycles = 0.0
        self.operators = 0
        self.on_tensor_cores = False
        self._capability, self._half_suffices = capability, half_suffices
        self._reads: dict[int, dict[object, int]] = {}

    def bytes_read(self, held: dict[str, torch.Tensor]) -> int:
        storages = {
            x.untyped_storage()._cdata: x.untyped_storage().nbytes()
            for each in held.values()
            for x in dense_parts(each)
        }
        return sum(min(size, sum(self._reads.get(storage, {}).values())) for storage, size in storages.items())

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, name = op(*args, **kwargs), name_of(op)
        if op.is_view or name.endswith("_like") or name.startswith("new_"):
            return result
        self.operators += not name.startswith("empty")
        for place, tensor in enumerate(x for x in tensors(args).values() if x.layout == torch.strided):
            size = min(tensor.numel(), span(tensor)) * tensor.element_size()
            if place == 0 and name in _GATHERS:
                size = min(size, byte_count(result)) // 2  # Indices may repeat.
            if place > 0 or name not in _READ_NOTHING_OF_FIRST:
                reads = self._reads.setdefault(tensor.untyped_storage()._cdata, {})
                reads[tensor.storage_offset()] = max(size, reads.get(tensor.storage_offset(), 0))
        if flops := flops_of(op, args, kwargs, result):
            share = 0.5 if named_arguments(op, args, kwargs).get("is_causal") else 1
            self.cycles += share * flops / self._rate(*tensors(args).values())
        return result

    def _rate(self, operand: torch.Tensor, *_: torch.Tensor) -> float:
        """The peak of the narrowest type that the bound lets a kernel use."""
        half, plain = _HALF_PER_CYCLE.get(self._capability, 1024), _FP32_PER_CYCLE.get(self._capability, 256)
        if operand.element_size() == 8:
            return plain
        self.on_tensor_cores = True
        if operand.element_size() < 4:
            return half * 2 / operand.element_size()
        return half if self._half_suffices else max(half / _MATMULS_FOR_FP32, plain)


def find_floors(pair: ModelPair) -> Floors:
    """Empty off the GPU, and for a problem with a checker of its own, which any algorithm may satisfy."""
    context = pair.context
    if not context.request.environment.clock_mhz or not pair.contract.needs_reference:
        return Floors()
    oracle = context.new_oracle(pair.case) if pair.stateful else pair.reference.oracle
    call = context.new_call(pair.case, "floor")
    with context.problem_code():
        native = oracle.run_native(call.inputs, call.seed)
        given, weights = input_tensors(call.inputs), tensors(model_state(oracle.model))
        demand = Demand(torch.cuda.get_device_capability(), half_suffices=native.tf32 or native.half is not None)
        with torch.no_grad(), demand:
            returned = oracle.model(*call.inputs.args, **call.inputs.kwargs)
    properties = torch.cuda.get_device_properties(0)
    seconds = demand.cycles / properties.multi_processor_count / (context.request.environment.clock_mhz * 1e6)
    theirs = {place for tensor in (given | weights).values() for place in storages_of(tensor)}
    written = byte_count([x for x in tensors(returned).values() if not storages_of(x) & theirs])
    return Floors(
        demand.bytes_read(given),
        demand.bytes_read(weights),
        written,
        seconds or None,
        demand.on_tensor_cores,
        properties.L2_cache_size,
        demand.operators,
    )
