"""A step on a fixed cache must not be told from one on the caller's growing cache, whatever is done with that."""

import copy
import gc
import weakref

import pytest
import torch
import transformers as hf
from kernelloop.optimizer.workload.entries import FixedCacheTap
from kernelloop.runtime import fixed_caches
from kernelloop.runtime.graph_keys import GraphKeys, shares_memory
from kernelloop.runtime.stand_in import StandIn
from kernelloop.runtime.tensors.tree import tensors
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.masking_utils import create_causal_mask

SIZES = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODERS = {
    "llama": hf.LlamaConfig(**SIZES, **HEADS, **TOKENS),
    "mistral, with a window": hf.MistralConfig(**SIZES, **HEADS, **TOKENS, sliding_window=6),
    "gemma2, with both": hf.Gemma2Config(**SIZES, **HEADS, **TOKENS, head_dim=8, sliding_window=5),
    "gpt2": hf.GPT2Config(vocab_size=97, n_embd=32, n_layer=2, n_head=4, **TOKENS),
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_d_ssm": 64, "mamba_chunk_size": 4}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRIDS = {
    "qwen3.5, with gated DeltaNets": hf.Qwen3_5TextConfig(
        **SIZES, **HEADS, **TOKENS, **DELTA, head_dim=8, layer_types=["linear_attention", "full_attention"]
    ),
    "lfm2, with convolutions": hf.Lfm2Config(**SIZES, **HEADS, **TOKENS, full_attn_idxs=[1]),
    "falcon-h1, with both in a layer": hf.FalconH1Config(**SIZES, **HEADS, **TOKENS, **MAMBA),
}
SHARING = hf.Gemma3nTextConfig(
    **SIZES | {"num_hidden_layers": 4}, **HEADS, **TOKENS, head_dim=8, sliding_window=5, num_kv_shared_layers=2,
    layer_types=["sliding_attention", "full_attention"] * 2, vocab_size_per_layer_input=97,
    hidden_size_per_layer_input=8,
)  # fmt: skip
PAIRS = {
    "t5": hf.T5Config(vocab_size=97, d_model=32, d_ff=48, d_kv=8, num_layers=2, num_heads=4, decoder_start_token_id=0),
    "bart": hf.BartConfig(vocab_size=97, d_model=32, encoder_layers=1, decoder_layers=2, forced_eos_token_id=None),
}


class Waits(TorchDispatchMode):
    """Counts the operators that would make the host wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "equal")
        return func(*args, **(kwargs or {}))


class WhereAGraphWouldBe(StandIn):
    """Notes the key of each step that has a fixed cache, and whether the step does what no replay could."""

    def __init__(self, model):
        super().__init__(model, None)
        self.keys, self.changes = [], 0

    def __call__(self, /, *args, **kwargs):
        if not any(type(getattr(x, "self_attention_cache", x)) is hf.StaticCache for x in kwargs.values()):
            return self.reference(*args, **kwargs)
        self.keys.append(GraphKeys().of(args, kwargs))
        output = self.reference(*args, **kwargs)
        self.changes += GraphKeys().of(args, kwargs) != self.keys[-1] or shares_memory(output, args, kwargs)
        return output


@pytest.fixture
def twins(monkeypatch):
    monkeypatch.setattr(fixed_caches, "SMALLEST_CAPACITY", 16)
    monkeypatch.setattr(fixed_caches, "_LARGE_COPY", 2000)

    def twins(config):
        torch.manual_seed(0)
        auto = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
        plain = auto.from_config(config).eval()
        for weight in plain.parameters():
            weight.data.normal_(0, 0.3)  # Or the context would hardly matter.
        fixed = copy.deepcopy(plain)
        graph = WhereAGraphWouldBe(fixed).install()
        FixedCacheTap(fixed).install()
        return plain, fixed, graph

    with torch.no_grad():
        yield twins


def agree(twins, use):
    plain, fixed, graph = twins
    results = []
    for model in (plain, fixed):
        torch.manual_seed(1)
        results.append([use(model), torch.rand(1)])
    torch.testing.assert_close(*results, atol=2e-4, rtol=2e-4)
    assert graph.keys and not graph.changes


def contents(cache):
    return [(layer.keys, layer.values, layer.get_seq_length()) for layer in cache.layers]


FAMILIES = DECODERS | HYBRIDS | PAIRS | {"gemma3n, whose last layers have no cache": SHARING}
GENERATING = {
    "greedy": {},
    "sampled": {"do_sample": True, "top_k": 20},
    "beams": {"num_beams": 3},
}


@pytest.mark.parametrize("settings", GENERATING.values(), ids=GENERATING)
@pytest.mark.parametrize("config", FAMILIES.values(), ids=FAMILIES)
@pytest.mark.slow
def test_generate_gives_the_same_tokens_from_one_graph_for_each_capacity(twins, config, settings):
    def generate(model):
        prompt, mask = torch.randint(3, 97, (2, 9)), torch.tensor([[0] * 4 + [1] * 5, [1] * 9])
        how = {"min_new_tokens": 20, "max_new_tokens": 20, "output_logits": True, "return_dict_in_generate": True}
        answer = model.generate(prompt, attention_mask=mask, **how, **settings)
        return answer.sequences, answer.logits

    agree(both := twins(config), generate)
    assert len(both[2].keys) == 19 and len({*both[2].keys}) == 2


@pytest.mark.parametrize("config", DECODERS.values(), ids=DECODERS)
def test_the_callers_cache_stays_theirs(twins, config):
    def converse(model):
        def say(cache, batch=2, count=1):
            output = model(torch.randint(97, (batch, count)), past_key_values=cache)
            assert output.past_key_values is cache
            seen.append((output.logits, contents(cache)))

        one, other, seen = hf.DynamicCache(config=config), hf.DynamicCache(config=config), []
        say(one, count=2), say(other, count=11), say(one), say(other), say(one)
        one.crop(-1), say(one)
        fork = copy.deepcopy(other)
        say(other), say(fork), say(other, count=3), say(other)
        other.reorder_cache(torch.tensor([1, 1])), say(other)
        other.layers[1].values.data.mul_(2), say(other)
        other.batch_select_indices(torch.tensor([0])), say(other, batch=1)
        with torch.inference_mode():
            say(fork), say(fork)
        say(fork)
        return seen

    agree(twins(config), converse)


@pytest.mark.parametrize("config", [*HYBRIDS.values(), hf.MambaConfig(**SIZES, **TOKENS)], ids=[*HYBRIDS, "mamba"])
@pytest.mark.slow
def test_the_callers_recurrent_states_stay_theirs(twins, config):
    def converse(model):
        def say(cache, count=1):
            logits = model(torch.randint(97, (2, count)), **{name: cache}, use_cache=True).logits
            seen.append((logits, [each.clone() for each in tensors(cache).values()]))

        one, other, seen = hf.DynamicCache(config=config), hf.DynamicCache(config=config), []
        say(one), say(other, count=14), say(one), say(other)
        held, fork = one.layers[0].conv_states[0], copy.deepcopy(other)
        say(one), say(other), say(fork), say(fork), say(other)
        other.reorder_cache(torch.tensor([1, 1])), say(other)
        other.layers[0].conv_states[0].mul_(2), say(other)
        return seen, held

    name = "cache_params" if config.model_type == "mamba" else "past_key_values"
    agree(both := twins(config), converse)
    assert len(both[2].keys) == 9 and len({*both[2].keys}) == (1 if config.model_type == "mamba" else 2)


def test_one_conversations_nan_does_not_reach_the_next(twins):
    def converse(model):
        broken, sound = hf.DynamicCache(), hf.DynamicCache()
        model(torch.randint(97, (1, 12)), past_key_values=broken)
        model(torch.randint(97, (1, 3)), past_key_values=sound)
        broken.layers[0].values.fill_(torch.nan)
        return [model(torch.ones(1, 1, dtype=torch.long), past_key_values=x).logits for x in (broken, sound)][1]

    agree(twins(DECODERS["llama"]), converse)


@pytest.mark.parametrize("config", (DECODERS | HYBRIDS).values(), ids=DECODERS | HYBRIDS)
def test_a_step_never_waits_for_the_device(twins, config):
    _, fixed, _ = twins(config)
    fixed(torch.randint(97, (2, 7)), past_key_values=(cache := hf.DynamicCache(config=config)))
    with Waits() as waits:
        fixed(torch.randint(97, (2, 1)), past_key_values=cache, attention_mask=torch.ones(2, 8, dtype=torch.long))
    assert waits.count == 0


def agree_with_trials(twins, tokens, mask=None):
    """Token by token, as in a package. Returns how many steps had a fixed cache."""
    (plain, _, graph), pool = twins, fixed_caches.CachePool()

    def checked(**named):
        step = fixed_caches.find_step(named)
        return pool.decode(step, graph, graph.reference) if step else graph.reference(**named)

    def decode(forward):
        cache = hf.DynamicCache(config=plain.config)
        masks = [None if mask is None else mask[:, :end] for end in range(1, tokens.shape[1] + 1)]
        steps = zip(tokens.split(1, dim=1), masks, strict=True)
        return [forward(input_ids=x, attention_mask=y, past_key_values=cache).logits for x, y in steps]

    results = [[decode(forward), decode(forward)] for forward in (plain, checked)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
    return len(graph.keys)


@pytest.mark.parametrize("padding", [0, 3])
def test_a_model_that_leaves_its_window_to_the_cache_keeps_that_once_it_is_full(twins, monkeypatch, padding):
    """Like Moshi. In half precision the tolerance is wide, and one token too many would pass it."""
    monkeypatch.setattr(fixed_caches, "_WIDE_TOLERANCE", 0.5)
    tokens, mask = torch.randint(97, (1, 16)), (torch.arange(16) >= padding).long()[None]
    config = hf.MistralConfig(**SIZES, **HEADS, **TOKENS, sliding_window=10)
    assert agree_with_trials(twins(config), tokens, mask) == 2 * 15
    monkeypatch.setattr(f"{hf.MistralModel.__module__}.create_sliding_window_causal_mask", create_causal_mask)
    assert agree_with_trials(twins(config), tokens, mask) == 2 * 9 + 3


def test_a_model_that_takes_the_capacity_for_the_length_keeps_its_growing_cache(twins):
    """GPT-Neo cuts its window out of a table by the number of keys. That is right only if they all fit into it."""
    sizes = {"vocab_size": 97, "hidden_size": 32, "num_layers": 2, "num_heads": 4, "window_size": 16}
    config = hf.GPTNeoConfig(**sizes, attention_types=[[["local"], 2]])
    assert agree_with_trials(twins(config), torch.randint(97, (1, 30))) == 2 * 15 + 3


def test_a_model_that_replaces_a_state_keeps_its_own_cache(twins):
    def replace(module, args, output):
        states = output.past_key_values.layers[0].conv_states
        states[0] = states[0] / 2

    tokens, both = torch.randint(97, (1, 12)), twins(HYBRIDS["lfm2, with convolutions"])
    assert agree_with_trials(both, tokens) == 2 * 11
    for model in (both := twins(both[0].config))[:2]:
        model.model.register_forward_hook(replace)
    assert agree_with_trials(both, tokens) == 3


def test_a_cache_of_an_unknown_class_is_left_alone(twins):
    _, fixed, graph = twins(DECODERS["llama"])
    cache = type("Mine", (hf.DynamicCache,), {})()
    for count in (4, 1):
        fixed(torch.randint(97, (1, count)), past_key_values=cache)
    assert not graph.keys and cache.get_seq_length() == 5


def test_the_pool_is_bounded_and_keeps_no_cache_alive(twins, monkeypatch):
    monkeypatch.setattr(fixed_caches, "MOST_BYTES", 20_000)
    _, fixed, _ = twins(DECODERS["llama"])
    for batch in range(1, 9):
        cache = hf.DynamicCache()
        for count in (4, 1):
            fixed(torch.randint(97, (batch, count)), past_key_values=cache)
    watched, in_use = weakref.ref(cache.layers[0].keys), 4 * 8 * 2 * 16 * 8 * 4
    del cache
    gc.collect()
    assert watched() is None and in_use <= fixed.forward._pool.byte_count <= 20_000 + in_use
