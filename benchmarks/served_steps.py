"""How many decoding steps the package of models/gemma.py serves, at sizes that its `run` never had. It needs a GPU.

python benchmarks/served_steps.py PACKAGE

Each batch of 1 to 8 gets left-padded prompts of 1 to 4,096 tokens. A step counts if a graph replays it, or if the
kernels compute every layer. The first few steps of each batch size and bucket of lengths go to checks and the capture.
"""

import importlib
import random
import runpy
import sys
from pathlib import Path

import torch

WORKLOAD = runpy.run_path(str(Path(__file__).with_name("models") / "gemma.py"))


def main(folder, new_tokens=400):
    sys.path.append(str(Path(folder).resolve().parent))
    package, chance, new_tokens = importlib.import_module(Path(folder).name), random.Random(0), int(new_tokens)
    torch.manual_seed(0)
    model, counts = package.accelerate(WORKLOAD["get_model"]().cuda()), []
    package.build()

    def note(*_):
        kernel_calls = sum(each.kernel_calls for each in package.usage_by_target(model).values())
        counts.append((package.graph_replays(model), kernel_calls))

    model.register_forward_hook(note)
    lengths = [1, 4096 - new_tokens, *(round(2 ** chance.uniform(1, 11.8)) for _ in range(6))]
    steps = replayed = computed = 0
    for batch, length in zip(chance.sample(range(1, 9), 8), lengths, strict=True):
        padding = torch.tensor([0, *(chance.randrange(length) for _ in range(batch - 1))], device="cuda")
        mask = (torch.arange(length, device="cuda") >= padding[:, None]).long()
        counts.clear()
        WORKLOAD["answer"](model, torch.randint_like(mask, 9, model.config.vocab_size), mask, new_tokens)
        for before, after in zip(counts, counts[1:], strict=False):  # noqa: RUF007
            steps, replayed = steps + 1, replayed + (after[0] > before[0])
            computed += after[0] == before[0] and after[1] - before[1] >= model.config.num_hidden_layers
    print(f"Of {steps} steps, {replayed / steps:.1%} were replayed, and kernels computed {computed / steps:.1%} more.")
    print(package.usage(model).reference_calls)


if __name__ == "__main__":
    main(*sys.argv[1:])
