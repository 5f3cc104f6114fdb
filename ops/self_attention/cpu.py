"""Self-attention on a CPU is torch's own."""

from .reference import self_attention

__all__ = ["self_attention"]
