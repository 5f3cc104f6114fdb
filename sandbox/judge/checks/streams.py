"""Tries a correct candidate on another stream than the default one."""

from ..pair import ModelPair
from .probing import can_probe, complaint


def probe_stream(pair: ModelPair) -> None:
    if pair.context.device.type != "cuda" or not can_probe(pair):
        return
    faults = (
        complaint(pair, pair.context.new_call(pair.case, "stream"), mode) for mode in ("late_inputs", "busy_default")
    )
    if any(fault and fault.verdict.status == "incorrect" for fault in faults):
        pair.context.warn(
            "default_stream",
            "It is wrong when called on another stream, as it would be in a CUDA graph. Launch on torch's current "
            "stream: kernel<<<grid, block, 0, c10::cuda::getCurrentCUDAStream()>>>, from <c10/cuda/CUDAStream.h>.",
        )
        pair.start(pair.case, afresh=pair.stateful)
