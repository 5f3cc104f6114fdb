"""An accelerated module agrees with the plain one in every use, and the kernel serves only the verified ones."""

import collections.abc
import copy
import io
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from kernelloop.runtime.guards.calls import volume_step
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:Using the reference")

MLP = """
import torch

class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        y = h.tanh()
        ctx.save_for_backward(1 - y * y)
        return y

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0]

class ModelNew(Model):
    def __init__(self, module):
        super().__init__(module)
        self.transposed = module.up.weight.detach().T

    def forward(self, x):
        up, down = self.module.up, self.module.down
        hidden = torch.addmm(up.bias, x, up.weight.T if torch.is_grad_enabled() else self.transposed)
        return torch.addmm(down.bias, Tanh.apply(hidden), down.weight.T)
"""


@pytest.fixture(scope="module")
def fast(exported, modules):
    return exported(modules.Mlp(), MLP, torch.randn(24, 16), backward=True)


@pytest.fixture
def twins(fast, modules):
    """A plain module and an accelerated one whose first call is behind it."""
    plain = modules.Mlp()
    quick = fast.accelerate(copy.deepcopy(plain))
    assert served(fast, plain, quick) == 2
    return plain, quick


@torch.no_grad()
def served(fast, plain, quick):
    """How many of three calls the kernel served. All must agree."""
    before = fast.usage(quick).kernel_calls
    for x in torch.randn(3, 24, 16):
        torch.testing.assert_close(quick(x), plain(x))
    return fast.usage(quick).kernel_calls - before


class Dormant:
    """Changes nothing in its first call, as an adapter that starts at zero, so no first-call check can see it."""

    def __init__(self):
        self.calls = 0

    def __call__(self, y):
        self.calls += 1
        return y if self.calls == 1 else y + 1


def wrap_forward(module):
    inner, change = module.forward, Dormant()
    module.forward = lambda x: change(inner(x))


def subclass(module):
    change = Dormant()
    module.__class__ = type(
        "Adapted", (type(module),), {"forward": lambda self, x: change(super(type(self), self).forward(x))}
    )


def hook(module):
    change = Dormant()
    module.register_forward_hook(lambda module, args, output: change(output))


CHANGES = {
    "inner forward": lambda model: wrap_forward(model.up),
    "inner subclass": lambda model: subclass(model.up),
    "inner hook": lambda model: hook(model.up),
    "inner pre-hook": lambda model: model.down.register_forward_pre_hook(lambda module, args: None),
    "inner backward hook": lambda model: model.up.register_full_backward_hook(lambda *_: None),
    "added parameter": lambda model: model.register_parameter("more", nn.Parameter(torch.zeros(1))),
    "parametrization": lambda model: nn.utils.parametrize.register_parametrization(model.up, "weight", nn.Identity()),
    "private setting": lambda model: setattr(model, "_limit", 0.99),
    "setting in a list": lambda model: model.shifts.__setitem__(0, 1e-6),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_module_that_is_no_longer_the_verified_one_goes_to_the_reference(fast, twins, change):
    for model in twins:
        change(model)
    assert served(fast, *twins) == 0


@pytest.mark.parametrize(
    "patch",
    [
        lambda modules: (modules, "activation", lambda x: x.tanh().clamp(max=0.999)),
        lambda modules: (modules, "GAIN", 1.00001),
        lambda modules: (modules.Mlp, "clipped", lambda self, x: x.clamp(max=0.999)),
        lambda modules: (nn.Linear, "forward", lambda self, x: x @ self.weight.T + self.bias + 1e-6),
    ],
    ids=["helper", "constant", "method", "torch's class"],
)
def test_so_does_one_whose_code_was_patched_until_that_is_undone(fast, twins, modules, monkeypatch, patch):
    monkeypatch.setattr(*patch(modules))
    assert served(fast, *twins) == 0
    monkeypatch.undo()
    assert served(fast, *twins) == 2


class OnDisk(collections.abc.Mapping):
    """As accelerate's map of offloaded weights, which its hook on each module holds."""

    def __init__(self):
        self.folder = "offload"

    def __getitem__(self, key):
        raise KeyError(key)

    def __iter__(self):
        return iter(["weight"])

    def __len__(self):
        return 1


def test_a_lazy_mapping_on_a_module_is_never_read(fast, twins):
    twins[1].up._hook, twins[1].up.weights = types.SimpleNamespace(weights=OnDisk()), OnDisk()
    assert served(fast, *twins) == 2


def test_a_global_hook_sees_every_inner_call(fast, twins):
    seen = []
    with register_module_forward_hook(lambda module, *_: seen.append(module)):
        assert served(fast, *twins) == 0
    assert seen.count(twins[1].up) == 3 and served(fast, *twins) == 2


def test_hooks_and_wrappers_around_the_module_run_once_and_keep_the_kernel(fast, twins):
    for model in twins:
        hook(model)
        wrap_forward(model)
    assert served(fast, *twins) == 2


def test_a_foreign_forward_is_the_reference_and_restore_puts_back_exactly_what_was_there(fast, modules):
    plain, quick = modules.Mlp(), modules.Mlp()
    quick.load_state_dict(plain.state_dict())
    for model in (plain, quick):
        wrap_forward(model)
    before = dict(vars(quick))
    assert served(fast, plain, fast.accelerate(fast.accelerate(quick))) == 0
    assert "would skip" in str(fast.usage(quick).reference_calls) and vars(fast.restore(quick)) == before


def test_restore_leaves_a_later_wrapper_in_place(fast, twins):
    for model in twins:
        wrap_forward(model)
    wrapper, drop_in = twins[1].forward, twins[1].forward.__closure__[1].cell_contents
    before = drop_in.kernel_calls
    assert fast.restore(twins[1]).forward is wrapper
    assert served(fast, *twins) == 0 and drop_in.kernel_calls == before


def test_a_view_that_the_constructor_took_follows_the_weights(fast, twins):
    for model in twins:
        model.up.weight.data.mul_(3)
    assert served(fast, *twins) == 3


def test_copies_and_replicas_use_their_own_weights(fast, twins):
    plain, quick = twins
    torch.save(quick, saved := io.BytesIO())
    for twin in (copy.deepcopy(quick), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)):
        other = copy.deepcopy(plain)
        for model in (twin, other):
            model.down.bias.data.add_(1)
        assert served(fast, other, twin) == 2
    replica, x = quick._replicate_for_data_parallel(), torch.randn(24, 16)
    replica.down = other.down
    with torch.no_grad():
        torch.testing.assert_close(replica(x), other(x))
    assert served(fast, plain, quick) == 3


def gradients_of(model, use, frozen=()):
    torch.manual_seed(0)
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    for _ in range(3):
        use(model, x := torch.randn(24, 16, requires_grad=True)).backward()
    return x.grad, [each.grad for each in model.parameters()]


def penalty(model, x):
    (slope,) = torch.autograd.grad(model(model(x)).square().sum(), x, create_graph=True)
    return slope.square().sum()


USES = {
    "plain": lambda model, x: model(x).square().sum(),
    "in place afterwards": lambda model, x: model(x).relu_().sum(),
    "checkpoint": lambda model, x: checkpoint(lambda x: model(model(x)), x, use_reentrant=False).square().sum(),
    "reentrant checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=True).square().sum(),
    "second derivative": penalty,
    "second derivative in a checkpoint": lambda model, x: penalty(
        lambda x: checkpoint(model, x, use_reentrant=False), x
    ),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_gradients_agree_and_come_from_the_kernel(fast, modules, use):
    plain = modules.Mlp()
    quick = fast.accelerate(copy.deepcopy(plain))
    torch.testing.assert_close(gradients_of(quick, use), gradients_of(plain, use), rtol=1e-4, atol=1e-4)
    assert fast.usage(quick).kernel_calls >= 3


def test_another_pattern_of_gradients_goes_to_the_reference(fast, twins):
    before = fast.usage(twins[1]).kernel_calls
    torch.testing.assert_close(*(gradients_of(model, USES["plain"], ["up.weight"]) for model in twins))
    for model in twins:
        model.requires_grad_()(torch.randn(24, 16)).sum().backward()
    assert fast.usage(twins[1]).kernel_calls == before


def test_a_hook_on_a_weight_sees_only_the_callers_gradients(fast, modules):
    seen = [[], []]
    for model, gradients in zip((plain := modules.Mlp(), fast.accelerate(copy.deepcopy(plain))), seen, strict=True):
        model.up.weight.register_hook(gradients.append)
        gradients_of(model, USES["plain"])
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)
    assert fast.usage(model).kernel_calls == 3


def test_what_the_reference_leaves_on_its_module_is_never_stale(exported, modules):
    kernel = "class ModelNew(Model):\n    def forward(self, x):\n        return x + x\n"
    model = exported(modules.Remembering(), kernel, torch.randn(24, 16)).accelerate(modules.Remembering())
    with torch.no_grad():
        for x in [torch.randn(24, 16)] * 4 + [*torch.randn(3, 24, 16)]:
            model(x)
            torch.testing.assert_close(model.last, x.relu())


def test_forward_mode_derivatives_go_to_the_reference(twins):
    x, tangent = torch.randn(2, 24, 16)
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, tangent)
        torch.testing.assert_close(*(torch.autograd.forward_ad.unpack_dual(model(dual)).tangent for model in twins))


def test_the_other_mode_is_served_only_if_the_reference_never_asks(fast, twins, exported, modules):
    assert served(fast, *(model.eval() for model in twins)) == 2
    kernel = "class ModelNew(Model):\n    def forward(self, x):\n        return self.module.linear(x)\n"
    other, plain = exported(modules.Dropping().eval(), kernel, torch.randn(24, 16)), modules.Dropping().eval()
    quick = other.accelerate(copy.deepcopy(plain))
    assert served(other, plain, quick) == 2
    with torch.no_grad():
        quick.dropout.train()(torch.ones(1))
        assert all((quick(torch.randn(24, 16)) == 0).any() for _ in range(3))
    assert "another mode" in str(other.usage(quick).reference_calls)


def test_a_warning_names_the_argument_and_the_range(exported, modules):
    fast = exported(modules.Mlp(), MLP, torch.randn(24, 16))
    with torch.no_grad(), pytest.warns(UserWarning, match="dimension 0 of x is 52, and it was verified for 24"):
        fast.accelerate(modules.Mlp())(torch.randn(52, 16))


def test_the_first_call_compares_what_is_written_to_a_cache(exported, modules):
    kernel = """
    class ModelNew(Model):
        def forward(self, x, cache):
            cache.total += (x * self.module.weight.clamp(max=50)).sum(0)
            return x + x
    """
    fast, plain = exported(modules.Summing(), kernel, (torch.randn(24, 16), modules.Cache())), modules.Summing()
    plain.weight.data[0] = 99
    quick, caches = fast.accelerate(copy.deepcopy(plain)), [cache := modules.Cache(), copy.deepcopy(cache)]
    with torch.no_grad():
        for x in torch.randn(3, 24, 16):
            torch.testing.assert_close(quick(x, caches[0]), plain(x, caches[1]))
    torch.testing.assert_close(caches[0].total, caches[1].total)


@pytest.mark.parametrize(
    ("sizes", "are_apart"),
    [
        ([(1, 8192), (8, 1024), (128, 1), (3, 5)], False),
        ([(8, 4000), (8, 4096), (16, 2048)], False),
        ([(8, 1024), (8, 1025), (8, 8192), (9, 8192)], True),
    ],
)
def test_sizes_that_are_larger_together_than_any_verified_call_make_new_first_calls(sizes, are_apart):
    ranges = {name: {"low": 1, "high": high, "sum_of": []} for name, high in {"batch": 128, "length": 8192}.items()}
    steps = {volume_step(dict(zip(ranges, each, strict=True)), ranges) for each in sizes}
    assert len(steps) == (len(sizes) if are_apart else 1)


def test_a_kernel_that_overflows_only_when_two_sizes_are_large_is_not_used_there(exported, modules):
    kernel = (
        "class ModelNew(Model):\n    def forward(self, x):\n        return super().forward(x) * (x.numel() < 2**16)"
    )
    fast, plain = exported(modules.Mlp(), kernel, torch.randn(2, 24, 16)), modules.Mlp()
    quick = fast.accelerate(copy.deepcopy(plain))
    for rule in [*quick.forward.kernel.manifest["guards"][0]["sizes"].values()][:2]:
        rule |= {"low": 1, "high": 128}
    with torch.no_grad():
        for shape in [(128, 1), (1, 128), (8, 128), (8, 128), (64, 64), (64, 64)]:
            torch.testing.assert_close(quick(x := torch.randn(*shape, 16)), plain(x))
    assert fast.usage(quick).kernel_calls == 2


def test_the_first_call_compares_gradients(exported, modules):
    clipping = MLP.replace("return dy * ctx.saved_tensors[0]", "return dy * ctx.saved_tensors[0] * (dy.abs() < 1e4)")
    fast, plain = exported(modules.Mlp(), clipping, torch.randn(24, 16), backward=True), modules.Mlp()
    plain.down.weight.data.mul_(1e6)
    quick = fast.accelerate(copy.deepcopy(plain))
    torch.testing.assert_close(*(gradients_of(model, USES["plain"]) for model in (quick, plain)))


SCRATCH = """
import time, torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        time.sleep(0.01)
        self.weight = torch.nn.Parameter(torch.randn(1024, 1024) / 32)

    def forward(self, x):
        return (x @ self.weight).tanh() @ self.weight

def get_inputs():
    return [torch.randn(64, 1024)]

def get_init_inputs():
    return []
"""
WITH_SCRATCH = """
class ModelNew(Model):
    scratch = None

    def forward(self, x):
        self.scratch = torch.empty_like(x) if self.scratch is None else self.scratch
        torch.mm(x, self.weight, out=self.scratch).tanh_()
        time.sleep(0.0002)
        return self.scratch @ self.weight
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_threads_and_streams_get_their_own_results_from_a_cold_start_and_keep_their_seed(exported, device):
    fast = exported(SCRATCH, WITH_SCRATCH, device=device)
    inputs = torch.randn(4, 6, 64, 1024, device=device)
    for start in range(10):
        models, barrier = [fast.accelerate() for _ in range(1 + start % 2)], threading.Barrier(4)
        torch.manual_seed(1234)

        @torch.no_grad()
        def use(number, models=models, barrier=barrier):
            model, stream = models[number % len(models)], torch.cuda.Stream() if device == "cuda" else None
            with torch.cuda.stream(stream):
                barrier.wait()
                stream and torch.cuda._sleep(10**7 * number)
                results = [model(x) for x in inputs[number]]
                torch.testing.assert_close(results, [type(model).forward(model, x) for x in inputs[number]])

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(use, range(4)))
        assert torch.initial_seed() == 1234 and sum(fast.usage(x).kernel_calls for x in models) == 24 - len(models)


def test_a_kernel_with_the_bound_of_cudnns_tf32_does_not_run_once_that_is_off(fast, modules, monkeypatch):
    monkeypatch.setitem(fast.package.kernels["kernel"].manifest, "needs_tf32", True)  # As a GPU's convolution gives.
    quick = fast.accelerate(copy.deepcopy(plain := modules.Mlp()))
    assert served(fast, plain, quick) == 2
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert served(fast, plain, quick) == 0
    assert served(fast, plain, quick) == 3
