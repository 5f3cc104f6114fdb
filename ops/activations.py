"""The activations that a kernel can apply after a matrix product."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda x: x,
    "silu": F.silu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
    "relu_squared": lambda x: F.relu(x).square(),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
ACTIVATION_NUMBERS = {name: number for number, name in enumerate(ACTIVATIONS)}
"""What `activate` takes, in C++ and in Triton."""
