"""A compiled training step leaves the gradients that the plain one does, also where it leaves none."""

import copy

import pytest
import torch
from kernelloop.runtime.compiled import CompiledForward
from torch import nn

pytestmark = pytest.mark.slow


class Tasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.first, self.second, self.spare = (nn.Linear(8, 8) for _ in range(4))
        self.shift = nn.Parameter(torch.ones(8))

    def forward(self, x):
        hidden = self.body(x).tanh()
        first = self.first(hidden)
        first[0] = self.shift  # No edge of Dynamo's graph leads from here to the first output.
        return first, self.second(hidden) + self.shift, hidden


def one_task(model, x):
    model(x)[0].square().sum().backward()


def hooks_on_all_weights(model, x):
    handles = [each.register_hook(lambda gradient: gradient.clamp(-1, 1)) for each in model.parameters()]
    sum(each.sum() for each in model(x)).backward()
    for handle in handles:
        handle.remove()


def gradient_of_an_output(model, x):
    first, second, hidden = model(x)
    hidden.retain_grad()
    (first.sum() + second.sum() + hidden.square().sum()).backward()
    return hidden.grad


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def twins(request):
    fast = copy.deepcopy(plain := Tasks().to(request.param))
    compiled = CompiledForward(fast, None, "reduce-overhead").install()
    compiled.form.key, compiled.form.snapshot = "form", object()
    yield plain, fast
    assert compiled.failure is None


@pytest.mark.parametrize("use", [one_task, hooks_on_all_weights, gradient_of_an_output])
def test_gradients(twins, use):
    for x in torch.randn(5, 4, 8, device=twins[0].shift.device):  # On a GPU, the last steps are replayed.
        found = []
        for model in twins:
            model.zero_grad()
            found.append([use(model, x), {name: each.grad for name, each in model.named_parameters()}])
        torch.testing.assert_close(*found)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_no_kernel_in_a_compile_cache_keeps_its_tuning_in_the_folder_where_it_was_compiled(mode):
    from torch._inductor import config
    from torch._inductor.runtime.autotune_cache import AutotuneCache, inductor_meta_from_config

    with config.patch(CompiledForward(Tasks(), None, mode)._options):
        tuning = AutotuneCache.create(inductor_meta_from_config(), "/the/studys/kernel.py", "configs")
        assert tuning is None or not config.bundle_triton_into_fx_graph_cache
