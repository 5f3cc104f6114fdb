import torch


class Model(torch.nn.Module):
    def forward(self, q, k, v):
        scores = (q.float() @ k.float().transpose(-1, -2)) / 8
        return (scores.softmax(-1) @ v.float()).to(q.dtype)


def get_inputs():
    return [torch.randn(4, 200, 64, dtype=torch.float16) for _ in range(3)]


def get_init_inputs():
    return []
