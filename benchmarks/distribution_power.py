"""Simulates the distribution test: how often it refuses a right sampler, and how often it catches a wrong one.

python benchmarks/distribution_power.py [--trials N] [--power-trials N] [--device cuda]
"""

import argparse
from collections.abc import Callable

import torch
from kernelloop.problems.rng import distribution

Sampler = Callable[[tuple[int, ...]], torch.Tensor]
RIGHT: dict[str, Sampler] = {
    "normal": torch.randn,
    "log-normal": lambda size: torch.randn(size).exp(),
    "dropout": lambda size: (torch.rand(size) > 0.1) * torch.linspace(-2, 2, size[-1]),
    "random walk": lambda size: torch.randn(size).cumsum(-1),
}
WRONG: dict[str, Sampler] = {
    "deviation 5% too large": lambda size: 1.05 * torch.randn(size),
    "deviation 1% too large": lambda size: 1.01 * torch.randn(size),
    "mean off by 0.02": lambda size: torch.randn(size) + 0.02,
    "uniform": lambda size: (torch.rand(size) - 0.5) * 12**0.5,
    "shared between rows": lambda size: torch.randn(size[0], 1, size[2]).expand(size),
    "same on every call": lambda size: torch.randn(size[1:]).expand(size),
}
_TIMED_SAMPLES = 10


def is_refused(reference: Sampler, candidate: Sampler, shape: tuple[int, int]) -> bool:
    size = (distribution.CALLS, *shape)
    if distribution.differences(reference(size), candidate(size), distribution.FALSE_REJECTION_RATE / 2):
        return True
    outputs = candidate((_TIMED_SAMPLES, *shape))
    return not all(distribution.is_plausible(output, reference((16, *shape))) for output in outputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2500)
    parser.add_argument("--power-trials", type=int, default=50)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_default_device(arguments.device)
    for name, sampler in RIGHT.items():
        refused = sum(is_refused(sampler, sampler, (20, 16)) for _ in range(arguments.trials))
        print(f"right, {name}, 20 x 16: refused {refused} of {arguments.trials}", flush=True)
    for shape in [(20, 16), (1000, 64)]:
        for name, sampler in WRONG.items():
            refused = sum(is_refused(torch.randn, sampler, shape) for _ in range(arguments.power_trials))
            print(f"wrong, {name}, {shape[0]} x {shape[1]}: refused {refused} of {arguments.power_trials}", flush=True)


if __name__ == "__main__":
    main()
