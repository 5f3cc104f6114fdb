"""Trains with a package and without: `trainer`, `uses` of autograd, or `ddp` in two processes.

python use_fast_training.py WORKLOAD.py PACKAGE USE [STEPS [TEXT TOKENIZER]]
"""

import importlib
import runpy
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as distributed
from transformers import AutoTokenizer, Trainer, TrainingArguments

WORKLOAD, PACKAGE, USE, *REST = sys.argv[1:]
STEPS = int(REST[0]) if REST else 3
sys.path.append(str(Path(PACKAGE).parent))
fast, names = importlib.import_module(Path(PACKAGE).name), runpy.run_path(WORKLOAD)


def models():
    for prepare in (lambda model: model, fast.accelerate):
        torch.manual_seed(0)
        model = names["get_model"]()
        vars(model).pop("optimizer", None)
        yield prepare(model)


def examples(count, length=24):
    if REST[1:]:
        tokens = AutoTokenizer.from_pretrained(REST[2])(Path(REST[1]).read_text(), return_tensors="pt").input_ids[0]
    else:
        tokens = torch.randint(512, (count * length,), generator=torch.Generator().manual_seed(0))
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    return [{"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x} for x in rows[:count]]


def assert_served(model):
    assert fast.usage(model).kernel_calls and not fast.usage(model).reference_calls, fast.usage(model)


def report(name, plain, ours):
    plain, ours = torch.tensor(plain), torch.tensor(ours)
    worst = ((ours - plain).abs() / plain).max().item()
    print(f"{name}: the loss goes from {plain[0]:.4f} to {plain[-1]:.4f}, and differs by at most {worst:.2g} of itself")
    assert worst < 1e-4


def under_trainer():
    losses = []
    for model in models():
        with tempfile.TemporaryDirectory() as folder:
            how = {"max_steps": STEPS, "per_device_train_batch_size": 2, "logging_steps": 1, "report_to": []}
            settings = TrainingArguments(folder, **how, use_cpu=True, save_strategy="no", disable_tqdm=True)
            (trainer := Trainer(model, settings, train_dataset=examples(2 * STEPS))).train()
            losses.append([each["loss"] for each in trainer.state.log_history if "loss" in each])
    assert_served(model)
    report("Trainer", *losses)
    next(models()).load_state_dict(model.state_dict())


def in_other_uses():
    results = []
    for model in models():
        torch.manual_seed(1)
        weights, batch = (
            [x for x in model.parameters() if x.requires_grad],
            torch.utils.data.default_collate(examples(2)),
        )
        first, second = model(**batch), model(**batch)
        first.loss.backward(retain_graph=True)
        (first.loss + second.logits.square().mean()).backward()
        gradients = torch.autograd.grad(model(**batch).loss, weights, create_graph=True)
        sum(each.square().sum() for each in gradients).backward()
        results.append([first.logits.clone(), [each.grad for each in weights], torch.rand(1)])
    assert_served(model)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


def one_rank(rank, store):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    losses = []
    for model in models():
        shared, optimizer = (
            torch.nn.parallel.DistributedDataParallel(model),
            torch.optim.AdamW(model.parameters(), 5e-5),
        )
        torch.manual_seed(rank)
        losses.append([])
        for batch in torch.utils.data.DataLoader(examples(4 * STEPS)[rank::2], 2):
            (loss := shared(**batch).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses[-1].append(loss.item())
    assert_served(model)
    report(f"Rank {rank}", *losses)
    distributed.all_gather_object(sums := [None, None], [each.sum().item() for each in model.parameters()])
    assert sums[0] == sums[1]
    # Gloo's threads abort the process if they outlive the interpreter.
    del shared
    distributed.barrier()
    distributed.destroy_process_group()


def under_ddp():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(one_rank, (f"{folder}/store",), nprocs=2)


if __name__ == "__main__":
    for use in USE.split(","):
        {"trainer": under_trainer, "uses": in_other_uses, "ddp": under_ddp}[use]()
