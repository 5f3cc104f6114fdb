"""The order in which torch's CUDA kernels use their Philox streams, written as they run: thread by thread.

The code under test goes the other way, from an element to its bits. Each function here returns the uniform
values of one call and the generator's new offset.
"""

import numpy as np

WORD = np.uint64(0xFFFFFFFF)


def philox(seed, threads, counter):
    """One block for each thread, as [threads, 4]."""
    threads = np.asarray(threads, np.uint64)
    a, b = (np.full_like(threads, word) for word in (counter & 0xFFFFFFFF, counter >> 32))
    c, d = threads & WORD, threads >> 32
    for step in range(10):
        low, high = (np.uint64(key % 2**32) for key in (seed + step * 0x9E3779B9, (seed >> 32) + step * 0xBB67AE85))
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (second >> 32) ^ b ^ low, second & WORD, (first >> 32) ^ d ^ high, first & WORD
    return np.stack([a, b, c, d], axis=1).astype(np.uint32)


def _grid(numel, resident):
    threads = min(-(-numel // 256) * 256, resident)
    return threads, ((numel - 1) // (4 * threads) + 1) * 4


def _uniform_blocks(seed, offset, threads):
    for counter in range(offset // 4, 2**64):
        yield philox(seed, range(threads), counter).astype(np.float32) * np.float32(2**-32) + np.float32(2**-33)


def distribution(seed, offset, numel, resident, limit):
    threads, length = _grid(numel, resident)
    if numel <= limit:
        blocks = _uniform_blocks(seed, offset, threads)
        return np.concatenate([next(blocks).T.ravel() for _ in range(length // 4)])[:numel], offset + length
    offset += length
    waiting, parts = [numel], []
    while waiting:
        size = waiting.pop()
        if size > limit:
            waiting += [size - size // 2, size // 2]
        else:
            part, offset = distribution(seed, offset, size, resident, limit)
            parts.append(part)
    return np.concatenate(parts), offset


def dropout(seed, offset, numel, resident, width):
    if width == 1:
        return distribution(seed, offset, numel, resident, numel)
    threads, length = _grid(numel, resident)
    blocks = _uniform_blocks(seed, offset, threads)
    turns = [
        np.hstack([next(blocks) for _ in range(-(-width // 4))])[:, :width].ravel()
        for _ in range(0, numel, threads * width)
    ]
    return np.concatenate(turns)[:numel], offset + length
