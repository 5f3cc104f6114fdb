"""Cross-entropy of each row, with soft-capped logits and label smoothing."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, cap, smoothing):
        super().__init__()
        self.cap = cap
        self.smoothing = smoothing

    def forward(self, logits, labels):
        log_probabilities = torch.log_softmax(self.cap * torch.tanh(logits / self.cap), dim=-1)
        of_label = log_probabilities.gather(-1, labels[:, None]).squeeze(-1)
        return -(1.0 - self.smoothing) * of_label - self.smoothing * log_probabilities.mean(dim=-1)


rows = 1024
classes = 8192


def get_inputs():
    return [4.0 * torch.randn(rows, classes), torch.randint(classes, (rows,))]


def get_init_inputs():
    return [10.0, 0.1]
