"""A prompt that a graph serves must leave the caller's cache as the plain call does."""

import copy

import pytest
import torch
import transformers as hf
from kernelloop.runtime.graphs import CALLS_UNTIL_REPLAY, GraphedForward
from kernelloop.runtime.prompts import MOST_TOKENS, GraphedPrompts, find_prompt
from kernelloop.runtime.tensors.tree import leaves

SIZES = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
CONFIGS = {"llama": hf.LlamaConfig(**SIZES, **HEADS), "gemma2": hf.Gemma2Config(**SIZES, **HEADS, sliding_window=5)}


def assert_same(got, wanted):
    got, wanted = (dict(leaves(each, "")) for each in (got, wanted))
    assert got.keys() == wanted.keys()
    for path, leaf in wanted.items():
        if torch.is_tensor(leaf):
            torch.testing.assert_close(got[path].cpu(), leaf.cpu(), atol=1e-4, rtol=1e-4)
        else:
            assert got[path] == leaf, path


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("has_layers", [True, False])
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@torch.no_grad()
def test_each_conversation_gets_a_cache_of_its_own(config, has_layers, device):
    plain = hf.AutoModelForCausalLM.from_config(config).eval().to(device)
    prompts, kept = GraphedPrompts.beside(GraphedForward(copy.deepcopy(plain), None).install()), []
    for _ in range(CALLS_UNTIL_REPLAY + 2):
        ours, theirs = (hf.DynamicCache(config=config if has_layers else None) for _ in "ab")
        mask = torch.arange(9, device=device) >= torch.randint(3, (2, 1), device=device)
        named = {"input_ids": torch.randint(97, (2, 9), device=device), "attention_mask": mask}
        got = prompts.serve(find_prompt(named | {"past_key_values": ours}))
        assert got.past_key_values is ours
        kept.append((got, plain(**named, past_key_values=theirs)))
    for got, wanted in kept:  # No later replay has overwritten an earlier one's results.
        assert_same(got, wanted)
        token = torch.ones(2, 1, dtype=torch.long, device=device)
        assert_same(*(plain(token, past_key_values=each.past_key_values) for each in (got, wanted)))
    assert prompts.replays == (3 if device == "cuda" else 0)


@torch.no_grad()
def test_only_a_short_call_with_a_plain_empty_cache_is_a_prompt():
    filled, marked = hf.DynamicCache(), hf.DynamicCache()
    filled.update(*torch.ones(2, 1, 1, 1, 4), 0)
    marked.owner = "someone"
    static, subclass = hf.StaticCache(CONFIGS["llama"], 16), type("Mine", (hf.DynamicCache,), {})()
    tokens = torch.ones(1, MOST_TOKENS, dtype=torch.long)
    assert find_prompt({"input_ids": tokens, "cache": hf.DynamicCache()})
    assert not find_prompt({"input_ids": tokens.repeat(2, 1), "cache": hf.DynamicCache()})
    assert not any(find_prompt({"input_ids": tokens, "cache": x}) for x in (filled, marked, static, subclass, None))
