"""The least time in which a GPU could do the reference's matrix products and convolutions."""

from dataclasses import dataclass
from typing import Any

import torch

from ....problems.tensors.dispatch import OperatorMode, name_of
from ....problems.tensors.tree import tensors
from ..pair import ModelPair

_FP32_PER_CYCLE = {(7, 0): 128, (7, 5): 128, (8, 0): 128}
_HALF_PER_CYCLE = {(8, 0): 2048, (9, 0): 4096, (10, 0): 8192, (10, 3): 8192}
"""Dense operations of one multiprocessor in one cycle. Other GPUs have 256 and 1024. TF32 is half the latter."""


@dataclass(frozen=True)
class ComputeFloor:
    seconds: float | None = None
    needs_tensor_cores: bool = False


class _CycleCount(OperatorMode):
    def __init__(self) -> None:
        from torch.utils.flop_counter import flop_registry

        super().__init__()
        self.cycles = 0.0
        self.on_tensor_cores = False
        self._formulas = flop_registry

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if formula := self._formulas.get(op.overloadpacket):
            rate = _tensor_core_rate(name_of(op), *tensors(args).values())
            self.on_tensor_cores |= rate is not None
            plain_rate = _FP32_PER_CYCLE.get(torch.cuda.get_device_capability(), 256)
            self.cycles += formula(*args, **kwargs, out_val=result) / (rate or plain_rate)
        return result


def _tensor_core_rate(operator: str, operand: torch.Tensor, *_: torch.Tensor) -> float | None:
    half = _HALF_PER_CYCLE.get(torch.cuda.get_device_capability(), 1024)
    if operand.element_size() < 4:
        return half * 2 / operand.element_size()
    tf32 = torch.backends.cudnn.allow_tf32 if "conv" in operator else torch.backends.cuda.matmul.allow_tf32
    return half / 2 if tf32 else None


def compute_floor(pair: ModelPair) -> ComputeFloor:
    """Empty off the GPU, and where the reference has no such operator or cannot be called an extra time."""
    context = pair.context
    if not context.request.environment.clock_mhz or pair.stateful or not pair.contract.needs_reference:
        return ComputeFloor()
    own = context.new_call(pair.case, "floor").inputs
    with context.problem_code(), torch.no_grad(), _CycleCount() as count:
        pair.reference.oracle.model(*own.args, **own.kwargs)
    multiprocessors = torch.cuda.get_device_properties(0).multi_processor_count
    seconds = count.cycles / multiprocessors / (context.request.environment.clock_mhz * 1e6)
    return ComputeFloor(seconds or None, count.on_tensor_cores)
