import torch


class ModelNew(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module
        self.compiled = torch.compile(module.forward, options={"fallback_random": True})

    def forward(self, *args, **kwargs):
        return self.compiled(*args, **kwargs)
