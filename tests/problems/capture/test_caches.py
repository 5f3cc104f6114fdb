"""A Llama's attention from transformers, captured with each of its caches."""

import copy

import pytest
import torch

import kernelloop

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
transformers = pytest.importorskip("transformers")

AS_IT_IS = "class ModelNew(Model): ..."
# The keyword's name differs between versions of transformers.
ON_A_COPY = """
    import copy
    class ModelNew(Model):
        def forward(self, *args, **kwargs):
            return self.module(*args, **copy.deepcopy(kwargs))"""
STALE_VALUES = """
    class ModelNew(Model):
        def forward(self, *args, **kwargs):
            output = self.module(*args, **kwargs)
            next(x for x in kwargs.values() if hasattr(x, "layers")).layers[0].values[:, :, 0] = 0
            return output"""


@pytest.fixture(scope="module", params=["DynamicCache", "StaticCache"])
def attention(request, tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=50, **sizes)
    model = transformers.LlamaModel(config).eval().bfloat16()
    room = {"max_cache_len": 16} if request.param == "StaticCache" else {}
    cache, calls, layer = getattr(transformers, request.param)(config=config, **room), [], model.layers[0].self_attn
    hook = layer.register_forward_pre_hook(lambda _, *call: calls.append(copy.deepcopy(call)), with_kwargs=True)
    with torch.no_grad():
        for length in (7, 1):
            model(torch.randint(50, (2, length)), past_key_values=cache)
    hook.remove()
    return kernelloop.capture(layer, calls, tmp_path_factory.mktemp("attention"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_cache_must_be_left_as_the_reference_leaves_it(judge, attention, device):
    right = judge(attention, AS_IT_IS, device=device)
    assert right.status == "correct", right.feedback
    assert {warning.code for warning in right.warnings} <= {"no_custom_kernel", "no_profile"}
    for source in (ON_A_COPY, STALE_VALUES):
        wrong = judge(attention, source, device=device)
        assert wrong.status == "incorrect" and ".layers[0]" in wrong.feedback, wrong.feedback
