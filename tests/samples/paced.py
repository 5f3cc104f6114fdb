"""A workload whose runs all take as long, however quick its module is."""

import time

import torch


class Slow(torch.nn.Module):
    def forward(self, x):
        time.sleep(0.002)
        return x * 2


def get_model():
    return torch.nn.Sequential(Slow(), torch.nn.Tanh())


def run(model):
    end = time.perf_counter() + 0.05
    outputs = [model(torch.randn(rows, 8)) for rows in (3, 9)]
    time.sleep(max(end - time.perf_counter(), 0))
    return outputs
