from dataclasses import dataclass

import torch


@dataclass
class Config:
    gain: torch.Tensor
    dtype: torch.dtype
