"""Attention for one token over a long context, against each of torch's backends. It needs a GPU.

python benchmarks/long_attention.py [CONTEXT]

Ours also rotates the query and the key, writes the cache and reads a mask. torch's is given the bare attention. Each is
replayed from a CUDA graph over 16 layers' caches, so that none stays in the L2 cache.
"""

import statistics
import sys
from contextlib import suppress

import torch
import torch.nn.functional as F
from kernelloop.ops.attention.cuda import attention
from kernelloop.ops.attention.reference import AttentionSpec, HeadLayout, Rotary
from torch.nn.attention import SDPBackend, sdpa_kernel

LAYERS = 16
SHAPES = {"Llama 3.2 1B": (32, 8, 64), "Llama 3.1 8B": (32, 8, 128), "Llama 2 7B": (32, 32, 128)}


def microseconds(step, caches):
    step(*caches[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for cache in caches:
            step(*cache)
    times = []
    for _ in range(15):
        start = torch.cuda.current_stream().record_event(torch.cuda.Event(True))
        graph.replay()
        (end := torch.cuda.current_stream().record_event(torch.cuda.Event(True))).synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(caches))
    return statistics.median(times)


def compare(context, heads, groups, size):
    """Microseconds by way."""

    def new(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    caches = [(new(1, groups, context, size), new(1, groups, context, size)) for _ in range(LAYERS)]
    qkv, query = new(1, 1, (heads + 2 * groups) * size), new(1, heads, 1, size)
    layout = HeadLayout(heads, 0, heads // groups * size, heads * size, (heads + groups) * size, size)
    spec = AttentionSpec(layout, size**-0.5, Rotary(new(1, 1, size), new(1, 1, size), size))
    position, mask = torch.tensor(context - 1, device="cuda"), torch.ones(1, context, dtype=torch.bool, device="cuda")
    found = {"ours": microseconds(lambda *cache: attention(qkv, *cache, spec, position, mask), caches)}
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        with suppress(RuntimeError), sdpa_kernel(backend):  # It may have no kernel for grouped heads.
            found[backend.name] = microseconds(
                lambda *cache: F.scaled_dot_product_attention(query, *cache, enable_gqa=heads > groups), caches
            )
    return found


def main(context=16384):
    for name, shape in SHAPES.items():
        found = compare(int(context), *shape)
        ours, best = found.pop("ours"), min(found, key=found.get)
        print(f"{name}: {ours:.1f} us, {found[best] / ours:.2f}x against {best} at {found[best]:.1f} us", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
