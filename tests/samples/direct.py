import torch


class ModelNew(torch.nn.Module):
    def __init__(self, width, scale):
        super().__init__()
        self.renamed = torch.nn.Linear(width, width)
        self.factor = scale

    def forward(self, x):
        return self.renamed(x) * self.factor
