"""The kernels for a GPU, in Triton, for fp32, fp16 and bf16. All arithmetic is done in fp32."""

from torch.nn.functional import linear

from .attention import attend
from .gemv import projector
from .norm import rms_norm

__all__ = ["attend", "linear", "projector", "rms_norm"]
