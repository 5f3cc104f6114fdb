"""Seeding, and the state that a call leaves the generators in."""

import hashlib
import random
from typing import NamedTuple

import numpy as np
import torch


def derive_seed(secret: int, *purpose: object) -> int:
    """A seed that is independent for each purpose, and of no help in finding the secret."""
    return int.from_bytes(hashlib.sha256(repr((secret, *purpose)).encode()).digest()[:8]) >> 1


def seed_torch(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[0].manual_seed(seed)


def seed_all(seed: int, device: torch.device) -> None:
    seed_torch(seed, device)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def has_drawn_outside_torch(seed: int) -> bool:
    """Whether Python's or numpy's generator has been used since `seed_all` with this seed. It advances both."""
    return (random.random(), np.random.random()) != (
        random.Random(seed).random(),
        np.random.RandomState(seed % 2**32).rand(),
    )


class GeneratorState(NamedTuple):
    seed: int
    cpu: str
    """A digest of the CPU generator's state."""
    cuda_offset: int


def generator_state(device: torch.device) -> GeneratorState:
    cpu = hashlib.sha256(torch.default_generator.get_state().numpy().tobytes()).hexdigest()[:16]
    if device.type != "cuda":
        return GeneratorState(torch.default_generator.initial_seed(), cpu, 0)
    generator = torch.cuda.default_generators[0]
    return GeneratorState(generator.initial_seed(), cpu, generator.get_offset())
