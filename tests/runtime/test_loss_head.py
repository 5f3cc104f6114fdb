"""A loss from a few rows of logits at a time must equal the plain one, and logits that are read must still be right."""

import copy
import io
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from kernelloop.optimizer.workload.training import find_loss_head, peak_bytes
from kernelloop.runtime import chunked_loss
from kernelloop.runtime.chunked_loss import loss_and_gradient
from kernelloop.runtime.loss_head import LossHead
from torch import nn
from torch.utils.checkpoint import checkpoint

WORDS = 37


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(chunked_loss.CHUNK_ELEMENTS, "cpu", 1)


class Language(nn.Module):
    def __init__(self, cap=None, bias=False, words=WORDS, **loss):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(words, 8), nn.Linear(8, 8), nn.Tanh())
        self.head, self.cap, self.loss = nn.Linear(8, words, bias), cap, loss
        self.head.weight = self.body[0].weight

    def forward(self, tokens, labels):
        logits = self.head(self.body(tokens))
        if self.cap:
            logits = torch.tanh(logits / self.cap) * self.cap
        shifted = logits[..., :-1, :].contiguous().view(-1, logits.size(-1))
        return F.cross_entropy(shifted, labels[:, 1:].flatten(), **self.loss), logits


def both(plain, use, *, fused=1):
    """What `use` returns and the gradients that it leaves, with the head and without."""
    fast = copy.deepcopy(plain)
    head, results = LossHead(fast.head, None).install(), []

    def fusing(*args):
        with head.fusing(loss_and_gradient) as call:
            output = fast(*args)
        assert len(call.fused_logits) == fused
        return output

    for model, forward in ((plain, plain), (fast, fusing)):
        torch.manual_seed(0)
        tokens = torch.randint(WORDS, (3, 21), device=plain.head.weight.device)
        labels = tokens.where(torch.rand(3, 21, device=tokens.device) > 0.3, plain.loss.get("ignore_index", -100))
        results.append(
            [use(model, lambda f=forward, x=tokens, y=labels: f(x, y)), [x.grad for x in model.parameters()]]
        )
    return results


def step(model, forward):
    (3 * (loss := forward()[0])).backward()
    return loss


@settings(max_examples=25)
@given(
    cap=st.sampled_from([None, 1.5]),
    bias=st.booleans(),
    ignore_index=st.sampled_from([-100, 0]),
    reduction=st.sampled_from(["mean", "sum"]),
    label_smoothing=st.sampled_from([0.0, 0.2]),
    is_frozen=st.booleans(),
)
def test_the_loss_and_every_gradient_are_the_plain_ones(is_frozen, **how):
    model = Language(**how).double()
    model.head.weight.requires_grad_(not is_frozen)
    torch.testing.assert_close(*both(model, step))


@pytest.mark.gpu
@pytest.mark.parametrize("how", [{}, {"cap": 1.5, "bias": True, "label_smoothing": 0.2, "ignore_index": 0}])
def test_a_gpus_kernel_gives_them_too(how):
    torch.testing.assert_close(*both(Language(words=40_001, **how).cuda(), step), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_that_kernel_in_tritons_interpreter(samples):
    argv, env = [sys.executable, samples / "loss_kernel_cases.py"], os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(argv, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_a_label_that_is_no_class_raises():
    with LossHead((model := Language()).head, None).install().fusing(loss_and_gradient), pytest.raises(IndexError):
        model(torch.ones(2, 5, dtype=torch.long), torch.full((2, 5), WORDS))


def after_a_step(model, forward):
    loss, logits = forward()
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=5).step()
    return logits.float().argmax(-1), logits[0, 1].tolist(), torch.from_numpy(logits.detach().numpy())


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, upstream):
        return 2 * upstream


def twice(model, forward):
    loss = forward()[0]
    loss.backward(retain_graph=True)
    loss.backward()


def second_derivative(model, forward):
    loss, logits = forward()
    gradients = torch.autograd.grad(loss + logits.square().mean(), [*model.parameters()], create_graph=True)
    sum(each.square().sum() for each in gradients).backward()


def in_place(model, forward):
    logits = forward()[1]
    logits[:, 0].mul_(3)
    logits.sum().backward()
    return logits + 0


def saved(model, forward):
    torch.save(forward()[1], file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def in_a_checkpoint(model, forward):
    loss, logits = forward()
    (loss + checkpoint(lambda x: x.softmax(-1).square().sum(), logits, use_reentrant=False)).backward()


def after_a_write_to_the_heads_input(model, forward):
    model.body.register_forward_hook(lambda *call: seen.append(call[-1].detach()))
    seen = []
    logits = forward()[1]
    seen[0].zero_()
    return logits + 0


USES = {
    "in a checkpoint": in_a_checkpoint,
    "after a write to the head's input": after_a_write_to_the_heads_input,
    "read after a step": after_a_step,
    "in another loss": lambda _, forward: sum(each.square().mean() for each in forward()).backward(),
    "in a function of the user's": lambda _, forward: Doubled.apply(forward()[1]).sin().sum().backward(),
    "two forwards": lambda _, forward: (forward()[0] + forward()[0].square()).backward(),
    "two backwards": twice,
    "second derivative": second_derivative,
    "in place": in_place,
    "saved": saved,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_any_use_of_the_outputs_gives_what_the_plain_model_does(use):
    torch.testing.assert_close(*both(Language(cap=2.0, bias=True).double(), use))


def test_a_function_of_the_users_cannot_miss_a_write_to_the_logits():
    def use(model, forward):
        (logits := forward()[1]).div_(0.25)
        Doubled.apply(logits).sum().backward()

    with pytest.raises(RuntimeError, match="Clone them first"):
        both(Language(), use)


WRITES = {
    "through a view": lambda logits: (logits.view(-1, WORDS)[:, 3].fill_(-9), logits)[1],
    "through a slice": lambda logits: (logits[:, :4].mul_(2), logits)[1],
    "behind a view": lambda logits: (logits.view(-1, WORDS), logits[..., 3].fill_(-9))[0],
    "behind a copy": lambda logits: (logits[:, 1:].contiguous(), logits[..., 3].fill_(-9))[0],
    "to a copy": lambda logits: (logits[:, 1:].reshape(-1, WORDS).mul_(2), logits)[1],
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_the_logits_shows_in_their_views_and_in_no_copy(write):
    class Writing(Language):
        def forward(self, tokens, labels):
            logits = self.head(self.body(tokens))
            rows = WRITES[write](logits).view(-1, WORDS)
            return F.cross_entropy(rows, labels.flatten()[: len(rows)]), logits

    torch.testing.assert_close(*both(Writing().double(), step, fused="copy" in write))


def test_under_autocast_it_is_as_near_the_truth_as_eager_is():
    model = Language()
    truth = both(copy.deepcopy(model).double(), step)[0]
    eager, fast = both(model, lambda model, forward: step(model, torch.autocast("cpu")(forward)))
    assert eager[0].dtype == fast[0].dtype and fast[0].item() == pytest.approx(truth[0].item(), 5e-3)
    for true, own, ours in zip(truth[1], eager[1], fast[1], strict=True):
        assert ours.dtype == own.dtype and (ours - true).norm() <= 1.5 * (own - true).norm()


@pytest.mark.parametrize("how", [{"weight": torch.rand(WORDS)}, {"reduction": "none"}])
def test_a_loss_that_is_not_fused_is_still_right(how):
    torch.testing.assert_close(*both(Language(**how), lambda _, forward: forward()[0].sum().backward(), fused=0))


def test_a_batch_with_no_label_has_no_gradient():
    def unlabelled(model, _):
        return step(model, lambda: model(torch.ones(2, 5, dtype=torch.long), torch.full((2, 5), -100)))

    with LossHead((model := Language()).head, None).install().fusing(loss_and_gradient) as call:
        assert unlabelled(model, None).isnan() and call.fused_logits
    assert not any(each.grad.any() for each in model.parameters())


@pytest.mark.slow
def test_the_head_is_found_and_never_holds_all_logits():
    model, tokens = Language(cap=2.0, words=2000), torch.randint(2000, (4, 256))

    def run():
        model(tokens, tokens)[0].backward()

    assert find_loss_head(model, run) == {"head": "head", "body": "body"}
    assert find_loss_head(model.body, lambda: F.cross_entropy(model.body(tokens)[0], tokens[0] % 8).backward()) is None
    all_logits, plain = 4 * 256 * 2000 * 4, peak_bytes(model, run, torch.device("cpu"), 0)
    with LossHead(model.head, None).install().fusing(loss_and_gradient):
        assert peak_bytes(model, run, torch.device("cpu"), 0) < all_logits / 2 < plain / 4
