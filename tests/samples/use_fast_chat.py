"""Uses the package that was made of tiny_chat.py, with other weights and at lengths that were never recorded."""

import copy
import functools
import warnings
from itertools import pairwise

import torch
from fast import accelerate, build, restore, usage
from tiny_chat import chat, get_model
from transformers import DynamicCache, StaticCache


def agree(batch, length):
    results = []
    for each in (model, reference):
        torch.manual_seed(length)
        results.append(chat(each, batch, length))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def served_in(batch, length):
    before = usage(model).kernel_calls
    agree(batch, length)
    return usage(model).kernel_calls - before


build()
torch.manual_seed(5)
reference = get_model()
model = copy.deepcopy(reference)
assert accelerate(model) is model and model.state_dict().keys() == reference.state_dict().keys()
with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("ignore")
    warnings.filterwarnings("always", "Using the reference")
    agree(2, 11)
    assert [served_in(2, 17), served_in(1, 29), served_in(3, 6)] == [4 * 7] * 3, usage(model)
    assert not caught, [str(each.message) for each in caught]

    for each in (model, reference):
        each.model.layers[1].mlp.up_proj.weight.data += 0.01
    assert served_in(2, 17) == 4 * 7
    for each in (model, reference):
        each.model.layers[2].input_layernorm.variance_epsilon = 0.5
    assert served_in(2, 17) == 3 * 7

    # This installs hooks for good. They collect nothing from inside a layer, unless attentions are asked for.
    tokens = torch.randint(128, (2, 17))
    torch.testing.assert_close(*(each(tokens, output_hidden_states=True).hidden_states for each in (model, reference)))
    agree(2, 11)
    assert served_in(2, 17) == 3 * 7

    # Far beyond the recorded sizes, and padded on the left.
    agree(1, 1)
    assert 0 < served_in(5, 300) < 3 * 7  # Larger in all than any verified call, so it is checked once more.
    assert [served_in(8, 1), served_in(5, 300)] == [3 * 7] * 2 and served_in(1, 4090) >= 3 * 6, usage(model)
    for batch, length in [(2, 4), (8, 52)]:
        before, results = usage(model).kernel_calls, []
        tokens = torch.randint(128, (batch, length + 3))
        mask = (torch.arange(length + 3) >= torch.arange(batch)[:, None]).long()
        for each in (model, reference):
            cache, ends = DynamicCache(config=each.config), [0, *range(length, length + 4)]
            calls = (each(tokens[:, a:b], attention_mask=mask[:, :b], past_key_values=cache) for a, b in pairwise(ends))
            results.append([output.logits[:, -1] for output in calls])
        torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
    assert usage(model).kernel_calls - before == 3 * 4, usage(model)
    assert any("dimension 1 of hidden_states is 4090, and it was verified for 1 to" in str(x.message) for x in caught)
    assert not any("forward" in vars(each) for each in restore(model).modules())

    # As accelerate's `dispatch_model` leaves each layer.
    for layer in model.model.layers:
        layer.forward = functools.partial(type(layer).forward, layer)
    accelerate(model)
    assert served_in(2, 17) == 0 and "forward of LlamaDecoderLayer was replaced" in str(caught[-1].message)

    # As `generate` does by itself for a static cache.
    compiled = torch.compile(accelerate(other := get_model()), backend="eager")
    compiled(tokens[:2, :17], past_key_values=StaticCache(other.config, 20))
    assert "disable_compile=True" in str(caught[-1].message) and usage(other).reference_calls
