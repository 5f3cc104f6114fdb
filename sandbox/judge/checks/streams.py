"""Tries a correct candidate on another stream than the default one."""

from ....problems.task import Case
from ...verdict import CoverageStatus
from ..pair import ModelPair
from .probing import complaint


def probe_stream(pair: ModelPair, case: Case) -> CoverageStatus:
    pair.start(case)
    faults = (
        complaint(pair, pair.context.new_call(pair.case, "stream"), mode) for mode in ("late_inputs", "busy_default")
    )
    if any(faults):
        pair.context.warn(
            "default_stream",
            "It is wrong when called on another stream, as it would be in a CUDA graph. Launch on torch's current "
            "stream: kernel<<<grid, block, 0, c10::cuda::getCurrentCUDAStream()>>>, from <c10/cuda/CUDAStream.h>.",
        )
        if pair.runner.alive:
            pair.start(case, afresh=pair.stateful)
        return "failed"
    return "held"
