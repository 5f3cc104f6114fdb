"""A small model of each family, from its survey to a package that Inductor compiles and the check passes."""

import functools
import importlib
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from kernelloop.optimizer.packaging.package import package_files
from kernelloop.optimizer.plans import Plan
from kernelloop.optimizer.records import Recipe
from kernelloop.optimizer.workload.loaded import LoadedWorkload
from kernelloop.optimizer.workload.messages import Cover
from kernelloop.optimizer.workload.state import SavedState
from kernelloop.optimizer.workload.survey import take_survey
from torch._dynamo.backends.debugging import aot_eager
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelloop.folders import write_folder

pytestmark = pytest.mark.slow
UNUSUAL = sorted(each.stem for each in (Path(__file__).parents[1] / "samples/unusual").glob("*.py"))


@pytest.fixture
def accelerated(samples, tmp_path, monkeypatch):
    """Returns the plain model, one with a package that has passed the check on its run, and that package."""

    def accelerated(name, device="cpu", compile_mode="default", change=id, **parts):
        path = samples / name
        surveyed, plain, fast = (
            LoadedWorkload(path, path.parent, torch.empty(0, device=device).device, list, backward="train" in name)
            for _ in "abc"
        )
        survey, folder = take_survey(surveyed), tmp_path / f"fast_{path.stem}_{device}_{compile_mode}"
        assert survey.obstacle is None
        write_folder(
            package_files([], Recipe(plan=Plan(compile_mode=compile_mode, **parts), entries=survey.entries)), folder
        )
        monkeypatch.syspath_prepend(tmp_path)
        change(package := importlib.import_module(folder.name))
        package.accelerate(fast.model)
        cover = Cover(trains=True) if survey.trains else None
        for workload in (plain, fast):
            workload.listen_at([entry.path for entry in survey.entries])
            workload.state = surveyed.state and SavedState(workload.holders(), values=True)
        for seed in range(2 if device == "cpu" and change is id else 7):
            got = fast.transcribe(seed, cover=cover)
            found = plain.new_check(cover).compare(got, plain.transcribe(seed, cover=cover), seed, thorough=True)
            assert found.passes, found
        for workload in (plain, fast):
            workload.listen_at([])
        served, passed_on = package.usage(fast.model)
        assert served and not passed_on
        return plain.model, fast.model, package

    known = {*sys.modules}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Using the reference")
        yield accelerated
    for name in {
        "decoder",
        "encoder",
        "experts",
        "speech",
        "vision",
        "diffusion",
        "tiny_training",
        "tiny_chat",
        *UNUSUAL,
    } - known:
        sys.modules.pop(name, None)


@pytest.mark.parametrize("family", ["encoder", "vision", "diffusion", "experts", "speech"])
def test_a_compiled_package_serves_every_call(accelerated, family):
    accelerated(f"families/{family}.py", fixed_caches=family == "speech")


@pytest.mark.parametrize("name", UNUSUAL)
def test_so_does_one_for_an_unusual_workload(accelerated, monkeypatch, name):
    """Dynamo and AOTAutograd are real. Inductor's code, which takes long, is left out."""
    monkeypatch.setattr("torch._inductor.compile", lambda graph, inputs, _: aot_eager(graph, inputs))
    accelerated(f"unusual/{name}.py")


@pytest.mark.gpu
@pytest.mark.parametrize("compile_mode", [None, "default"])
@pytest.mark.parametrize("name", ["tiny_chat.py", "families/speech.py"])
def test_steps_with_a_growing_cache_are_replayed(accelerated, name, compile_mode):
    _, model, package = accelerated(name, "cuda", compile_mode, cuda_graphs=True, fixed_caches=True)
    assert package.graph_replays(model) > 12


def test_a_real_decoder_gives_the_same_tokens_for_a_real_text(accelerated):
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    *models, package = accelerated("families/decoder.py", fixed_caches=True)
    prompt, before = tokenizer("The river that runs through Paris", return_tensors="pt"), package.usage(models[1])
    assert "generate" in vars(models[1])
    plain, ours = (model.generate(**prompt, min_new_tokens=30, max_new_tokens=30, pad_token_id=0) for model in models)
    assert ours.equal(plain) and package.usage(models[1]).kernel_calls == before.kernel_calls + 30


def test_a_compiled_training_step_keeps_dropouts_stream_and_has_a_second_derivative(accelerated):
    *models, package = accelerated("tiny_training.py", loss_head=True)
    models[0].load_state_dict(models[1].state_dict())
    tokens, before, results = torch.randint(512, (2, 24)), package.usage(models[1]).kernel_calls, []
    for model in models:
        torch.manual_seed(0)
        model.zero_grad()
        loss = model(input_ids=tokens, attention_mask=(tokens > 99).long(), labels=tokens).loss
        for _ in range(2):
            loss.backward(retain_graph=True)
        gradients = torch.autograd.grad(loss, [*model.parameters()], create_graph=True)
        sum(each.square().sum() for each in gradients).backward()
        results.append([[each.grad for each in model.parameters()], torch.rand(1)])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
    assert package.usage(models[1]).kernel_calls == before + 1


def accumulating(loss_of):
    for _ in range(5):
        loss_of().backward()


def pipelined(loss_of):
    waiting = [loss_of()]
    for _ in range(4):
        waiting.append(loss_of())
        waiting.pop(0).backward()


def retained(loss_of):
    for _ in range(3):
        (first := loss_of()).backward(retain_graph=True)
        loss_of().backward()
        first.backward()


def with_unused_calls(loss_of):
    for _ in range(3):
        loss_of()
        kept, loss = loss_of(), loss_of()
        loss.backward()
        del kept
        loss_of().backward()


class Tape(TorchDispatchMode):
    """A CUDA graph for the CPU: it repeats each operator on the very tensors that it first met."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.steps.append(tree_map_only(torch.Tensor, lambda x: x.data, (func, args, kwargs or {}, result)))
        return result

    def replay(self):
        with torch.profiler.record_function("cudaGraphLaunch"):
            for func, args, kwargs, result in self.steps:
                for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                    torch.is_tensor(old) and old.copy_(new)


@contextmanager
def taping(tape, memory):
    with torch.random.fork_rng([]), tape:
        yield


def launches_of(call):
    with torch.profiler.profile() as profile:
        call()
    return sum(each.name.startswith("cudaGraphLaunch") for each in profile.events())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_replayed_training_step_gives_the_plain_gradients_in_any_order_of_calls(accelerated, device, monkeypatch):
    def with_tapes(package):
        monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: graph.forward)
        for name, stand_in in {"CUDAGraph": Tape, "graph_pool_handle": list, "Stream": list}.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        module = sys.modules[f"{package.__name__}.runtime.training_graphs"]
        module.capturing, module.can_replay = taping, lambda graph: True

    change = with_tapes if device == "cpu" else id
    *models, _ = accelerated("tiny_training.py", device, "reduce-overhead", change, loss_head=True)
    loss_of = sys.modules["tiny_training"].loss_of
    assert launches_of(lambda: accumulating(lambda: loss_of(models[1]))) >= 10
    loss = loss_of(models[1])
    with torch.no_grad():
        models[1].model.norm.weight.mul_(1.5)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    del loss
    models[0].load_state_dict(models[1].state_dict())
    for loop in (accumulating, pipelined, with_unused_calls, accumulating, retained, accumulating):
        results = []
        for model in models:
            torch.manual_seed(0)
            model.zero_grad()
            loop(functools.partial(loss_of, model))
            results.append([[each.grad for each in model.parameters()], torch.rand(1, device=device)])
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4, msg=lambda text: f"{loop.__name__}: {text}")  # noqa: B023
