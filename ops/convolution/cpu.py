"""A convolution on a CPU is torch's own."""

from .reference import convolution

__all__ = ["convolution"]
