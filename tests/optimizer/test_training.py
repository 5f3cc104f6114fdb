"""The check of a workload that trains: other rounding passes, and planted faults do not."""

import sys

import pytest
import torch
import torch.nn.functional as F
from kernelloop.optimizer.workload.loaded import LoadedWorkload
from kernelloop.optimizer.workload.messages import Cover
from kernelloop.optimizer.workload.state import SavedState
from kernelloop.optimizer.workload.survey import take_survey
from kernelloop.optimizer.workload.training import find_loss_head
from kernelloop.runtime.chunked_loss import loss_and_gradient
from kernelloop.runtime.loss_head import LossHead

TRAINS = Cover(trains=True)
VARIANTS = {
    "fp32": ("", ""),
    "bf16": ("DTYPE = torch.float32", "DTYPE = torch.bfloat16"),
    "autocast": ("def loss_of", "@torch.autocast('cpu')\ndef loss_of"),
    "checkpointing": ("    return model\n", "    model.gradient_checkpointing_enable()\n    return model\n"),
    "frozen": ("    return model\n", "    model.model.layers[0].mlp.requires_grad_(False)\n    return model\n"),
    "own loss": (", labels=tokens.where(mask, -100)).loss", ").logits.square().mean()"),
}


@pytest.fixture
def load(samples, write):
    def load(variant):
        path = write("small_training.py", (samples / "tiny_training.py").read_text().replace(*VARIANTS[variant]))
        sys.modules.pop(path.stem, None)
        workload = LoadedWorkload(path, path.parent, torch.device("cpu"), lambda: None, backward=True)
        workload.listen_at([""])
        return workload

    yield load
    sys.modules.pop("small_training", None)


def agreement(plain, other, seed):
    for each in (plain, other):
        each.state = each.state or SavedState(each.holders(), values=True)
    got = other.transcribe(seed, cover=TRAINS)
    return plain.new_check(TRAINS).compare(got, plain.transcribe(seed, cover=TRAINS), seed, thorough=True)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_the_loss_head_passes(load, variant):
    plain, other = load(variant), load(variant)
    with LossHead(other.model.lm_head, None).install().fusing(loss_and_gradient) as call:
        found = [agreement(plain, other, seed) for seed in range(2)]
    assert all(each.passes for each in found), found
    assert bool(call.fused_logits) == (variant != "own loss")
    assert 0 < found[0].bound < (0.1 if variant in ("bf16", "autocast") else 1e-4)


def small_gradient(model):
    model.model.layers[0].mlp.up_proj.weight.register_hook(lambda gradient: 0.95 * gradient)


def untied(model):
    model.lm_head.forward = lambda x: F.linear(x, model.lm_head.weight.detach())


def no_gradient(model):
    model.model.norm.forward = lambda x: F.rms_norm(x, x.shape[-1:], model.model.norm.weight.detach(), 1e-6)


def ignored_labels_count(model):
    plain = model.loss_function
    model.loss_function = lambda labels, **given: plain(labels=labels, **given, num_items_in_batch=labels.numel())


def stale_weight(model):
    linear = model.model.layers[0].mlp.down_proj
    kept = linear.weight.detach().clone()
    linear.forward = lambda x: F.linear(x, kept + (linear.weight - linear.weight.detach()))


def weight_that_the_optimizer_misses(model):
    model.model.norm.weight = torch.nn.Parameter(model.model.norm.weight.detach().clone())


FAULTS = [small_gradient, untied, no_gradient, ignored_labels_count, stale_weight, weight_that_the_optimizer_misses]


@pytest.mark.parametrize("variant", ["fp32", "bf16"])
@pytest.mark.parametrize("plant", FAULTS)
@pytest.mark.slow
def test_a_planted_fault_is_refused(load, plant, variant):
    plain, faulty = load(variant), load(variant)
    plant(faulty.model)
    assert agreement(plain, faulty, 1).fault


def test_each_run_starts_from_the_same_weights_and_optimizer_state(load):
    survey = take_survey(workload := load("fp32"))
    assert survey.trains and survey.obstacle is None and survey.cover.as_trainer == ""
    assert survey.entries[0].loss_head == {"head": "lm_head", "body": "model"}
    assert ["num_items_in_batch" in form for form in survey.entries[0].forms] == [False, True]
    assert workload.run_with(5).equal(workload.run_with(5))


@pytest.mark.parametrize(("classes", "is_found"), [(3, False), (300, True)])
def test_a_loss_head_is_a_plan_only_where_there_are_many_logits(classes, is_found):
    class Classifier(torch.nn.Sequential):
        def forward(self, x):
            return torch.nn.functional.cross_entropy(super().forward(x), torch.zeros(len(x), dtype=torch.long))

    model = Classifier(torch.nn.Linear(64, 64), torch.nn.Linear(64, classes))
    assert bool(find_loss_head(model, lambda: model(torch.ones(2, 64)))) == is_found
