"""The pages can be found, and each one's example works."""

import re
from pathlib import Path

import pytest
import yaml
from kernelloop.agent.knowledge.library import install_skill, look_up, topics
from kernelloop.agent.prompts import limiters
from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.sandbox.devices.inventory import matching_devices
from kernelloop.sandbox.options import Options

NEEDS_HOPPER = {"hopper", "blackwell", "tensor-descriptors"}
INSTRUCTIONS = {
    "tensor-descriptors": ["wgmma.mma_async", "cp.async.bulk.tensor"],
    "convolutions": ["wgmma.mma_async"],
    "transposed-convolutions": ["wgmma.mma_async"],
    "triton-coalescing": ["ld.global.v4.b32", "st.global.v4.b32"],
}
"""What a page says that its example compiles to, on an H100."""
EXPECTS = """
import triton
def _expecting(run):
    def launch(*args, **kwargs):
        ptx = (kernel := run(*args, **kwargs)).asm["ptx"]
        assert all(each in ptx for each in {}), "An instruction is missing."
        return kernel
    return launch
triton.runtime.JITFunction.run = _expecting(triton.runtime.JITFunction.run)
"""


def verdict_of(evaluator, name, device, more="", **options):
    topic = topics()[name]
    options = Options(**{"device": device, "stop_after": "check", "backward": name == "backward"} | options)
    return evaluator.evaluate(problem_from_source(name, topic.problem), topic.kernel + more, options)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.nvcc] * ("__global__" in x.kernel)) for name, x in topics().items()]
)
def test_an_example_is_right_on_the_cpu_or_at_least_builds(evaluator, name):
    verdict = verdict_of(evaluator, name, "cpu")
    assert verdict.status == ("built" if "__global__" in topics()[name].kernel else "correct"), verdict.feedback
    assert not verdict.risks


@pytest.mark.nvcc
@pytest.mark.parametrize("name", [name for name, x in topics().items() if "triton.jit" in x.kernel])
def test_a_triton_example_compiles_for_an_h100_without_spills(evaluator, name):
    expects = EXPECTS.format(INSTRUCTIONS.get(name, []))
    verdict = verdict_of(evaluator, name, "cpu", expects, target_gpu="H100", stop_after="build")
    assert (verdict.status, verdict.code) == ("built", None), verdict.feedback
    kernels = verdict.builds[0].kernels
    assert len(kernels) == topics()[name].kernel.count("@triton.jit") and not any(x.spill_bytes for x in kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted(topics().keys() - {"cpu"}))
def test_an_example_is_right_on_a_gpu(evaluator, name):
    if name in NEEDS_HOPPER and float(matching_devices("cuda")[0].arch) < 9:
        pytest.skip("needs compute capability 9.0")
    verdict = verdict_of(evaluator, name, "cuda")
    assert verdict.status == "correct", verdict.feedback


@pytest.mark.parametrize(
    ("query", "page"),
    [
        ("wgmma serialized", "hopper"),
        ("bank conflict", "occupancy"),
        ("my kernel spills registers", "occupancy"),
        ("softmax over long rows", "reductions"),
        ("conv2d with max pooling", "convolutions"),
        ("ConvTranspose3d", "transposed-convolutions"),
        ("TensorDescriptor", "tensor-descriptors"),
        ("triton stores not coalesced", "triton-coalescing"),
        ("fragile_backward", "backward"),
        ("A100", "ampere"),
        ("rng_order", "random-draws"),
        ("`small-batch`", "small-batch"),
        ('flash attention" OR (', "attention"),
    ],
)
def test_a_search_finds_the_page(query, page):
    assert look_up(query).startswith(topics()[page].page)


def test_a_search_that_finds_nothing_lists_the_pages():
    assert all(name in look_up(query) for name in topics() for query in ("", "zzzz", "*"))


def test_advice_names_only_pages_that_exist():
    source = Path(limiters.__file__).read_text()
    named = re.findall(r', "([a-z-]+)"(?: if near else "([a-z-]+)")?\)$', source, re.MULTILINE)
    assert len(named) > 6 and {name for pair in named for name in pair if name} <= topics().keys()


def test_the_pages_install_as_a_skill(tmp_path):
    text = (install_skill(tmp_path) / "SKILL.md").read_text()
    assert yaml.safe_load(text.split("---")[1])["name"] == "kernelloop"
    links = re.findall(r"\]\((.+?)\)", text)
    assert len(links) == len(topics()) and all("ModelNew" in (tmp_path / "kernelloop" / x).read_text() for x in links)
