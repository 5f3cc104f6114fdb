import torch

SCALE = 2.0


class ModelNew(torch.nn.Module):
    def forward(self, x):
        scaled_VARIANT = x * SCALE
        return scaled_VARIANT * torch.sigmoid(scaled_VARIANT)
