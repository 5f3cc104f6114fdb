"""What the library finds in a small model of each family, and that its programs compute what the modules do."""

import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from kernelloop.ops.matching.programs import programs_for
from kernelloop.optimizer.workload.shares import count_work
from kernelloop.optimizer.workload.targets import groups_of
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 50, "hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {"num_key_value_heads": 2, "head_dim": 12}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
EAGER = {"attn_implementation": "eager"}
LLAMA = {"decode_attention": 2, "gated_activation": 2, "linear": 15, "rms_norm": 5}
GPT = {"activation": 2, "decode_attention": 2, "layer_norm": 5, "linear": 9}
DECODERS = {
    "Llama": (GROUPED | {"attention_bias": True, "mlp_bias": True}, LLAMA),
    "Mistral": (GROUPED | {"sliding_window": 6}, LLAMA),
    "Qwen3": (GROUPED | EAGER, LLAMA | {"rms_norm": 9}),
    "Gemma2": (GROUPED | EAGER | {"sliding_window": 6, "attn_logit_softcapping": 2.0}, LLAMA | {"rms_norm": 9}),
    "Phi3": ({"partial_rotary_factor": 0.5}, LLAMA | {"linear": 9}),
    "Glm": (GROUPED | {"head_dim": 16}, LLAMA | {"linear": 13}),
    "Granite": (GROUPED | {"residual_multiplier": 0.3, "attention_multiplier": 0.11}, LLAMA),
    "Cohere": (GROUPED, {"decode_attention": 2, "gated_activation": 2, "layer_norm": 3, "linear": 15}),
    "Olmo2": (GROUPED, LLAMA | {"rms_norm": 9}),
    "GPT2": ({}, GPT),
    "GPTNeoX": ({"hidden_size": 64}, GPT),
    "OPT": ({"ffn_dim": 40, "word_embed_proj_dim": 48}, GPT | {"linear": 13}),
    "Phi": ({}, GPT | {"layer_norm": 3, "linear": 13}),
    "Qwen3Moe": (
        GROUPED | EXPERTS | {"num_experts": 4},
        {"decode_attention": 2, "linear": 11, "rms_norm": 9, "routed_experts": 2},
    ),
    "Mixtral": (
        GROUPED | EXPERTS | {"num_local_experts": 4},
        {"decode_attention": 2, "linear": 11, "rms_norm": 5, "routed_experts": 2},
    ),
}


def small(family, kind, **settings):
    torch.manual_seed(0)
    return getattr(transformers, family + kind)(getattr(transformers, f"{family}Config")(**settings))


def decoder(family, settings):
    return small(family, "LMHeadModel" if family == "GPT2" else "ForCausalLM", **SIZES | settings)


def chat(model, batch=2, prompt=4, steps=2, is_static=False):
    """With padding. Returns the logits, and what the cache holds."""
    end = prompt + steps
    cache = (
        transformers.StaticCache(model.config, end + 2) if is_static else transformers.DynamicCache(config=model.config)
    )
    tokens, padding = torch.arange(batch * end).view(batch, end) % 47 + 3, torch.ones(batch, end, dtype=torch.long)
    padding[-1, :2] = 0
    logits = [
        model(tokens[:, start:stop], attention_mask=padding[:, :stop], past_key_values=cache).logits[:, -1]
        for start, stop in [(0, prompt), *((at, at + 1) for at in range(prompt, end))]
    ]
    layers = [each for each in cache.layers if each.keys is not None]
    return logits, [(x.keys[:, :, 2:], x.values[:, :, 2:], int(x.get_seq_length())) for x in layers]


def layer_of(found):
    return next(name for name in found.programs if name.endswith(("Layer", "Block")) and "Moe" not in name[-8:])


@pytest.mark.parametrize("family", DECODERS)
def test_a_decoders_layer_becomes_a_program_that_holds_at_other_sizes(match, family):
    settings, counts = DECODERS[family]
    found = match(model := decoder(family, settings), chat)
    assert (found.counts, found.misses) == (counts, {})
    fused, ran = found.fused(layer_of(found))
    for sizes in [(3, 5, 4), (1, 3, 1), (9, 8, 1)]:
        torch.testing.assert_close(chat(fused, *sizes), chat(model, *sizes), atol=1e-4, rtol=1e-4)
    assert ran.count("attention") == 2 * 6 and ran.count("experts") == 2 * 6 * ("routed_experts" in counts)


@pytest.mark.parametrize("family", ["Llama", "Qwen3", "GPT2"])
def test_a_step_with_a_static_cache_takes_five_launches_a_layer(match, family):
    model = decoder(family, DECODERS[family][0])
    found = match(model.to(torch.bfloat16), lambda model: chat(model, is_static=True))
    *steps, last = found.programs[layer_of(found)].programs[-2].lines
    assert [line.split("(")[0].split()[-1] for line in steps] == ["linear", "attention", "linear", "linear", "linear"]
    assert last == "return x4" and "counter=" in steps[2]
    fused, _ = found.fused(layer_of(found))
    torch.testing.assert_close(chat(fused, 3, 5, 3, True), chat(model, 3, 5, 3, True), atol=0.15, rtol=0.1)


def test_an_encoder_decoder_has_both_kinds_of_attention(match):
    sizes = {"vocab_size": 50, "d_model": 48, "init_std": 0.2}
    sizes |= {
        f"{x}coder_{y}": z for x in ("en", "de") for y, z in {"layers": 2, "attention_heads": 4, "ffn_dim": 40}.items()
    }

    def translate(model, batch=2, length=5):
        tokens = torch.arange(batch * length).view(batch, length) + 3
        padding = (tokens != length + 2).long()
        settings = {"min_new_tokens": 4, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(tokens, attention_mask=padding, **settings).logits

    found = match(model := small("Bart", "ForConditionalGeneration", **sizes), translate)
    assert found.counts == {
        "activation": 4,
        "cross_attention": 2,
        "decode_attention": 2,
        "layer_norm": 12,
        "linear": 33,
        "self_attention": 2,
    }
    fused, ran = found.fused("BartDecoderLayer")
    torch.testing.assert_close(translate(fused, 3, 7), translate(model, 3, 7), atol=1e-4, rtol=1e-4)
    assert ran.count("attention") == 2 * 2 * 3


def test_a_norm_of_the_values_and_keys_that_later_layers_share_are_kept(match):
    sizes = SIZES | GROUPED | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 0}
    sizes |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 6, "global_head_dim": 16}
    found = match(model := transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**sizes)), chat)
    fused, ran = found.fused("Gemma4TextDecoderLayer")
    torch.testing.assert_close(chat(fused, 3, 5, 4), chat(model, 3, 5, 4), atol=1e-4, rtol=1e-4)
    assert ran.count("attention") == 4 * 4


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [("DeepseekV3", {"num_key_value_heads": 4}, "latent attention"), ("DiffLlama", GROUPED, "before they are joined")],
)
def test_other_attention_is_a_near_miss_with_its_reason(match, family, settings, reason):
    assert reason in match(decoder(family, settings), chat).misses["attention", f"{family}Attention"]


def test_a_bias_by_position_is_a_near_miss_and_the_rest_is_still_fused(match):
    found = match(model := small("Bloom", "ForCausalLM", **SIZES), chat)
    assert found.counts == {"activation": 2, "layer_norm": 6, "linear": 9}
    assert [*found.misses] == [("attention", "BloomAttention")] and "bias by position" in str(found.misses)
    fused, ran = found.fused("BloomBlock")
    torch.testing.assert_close(chat(fused, 3, 5), chat(model, 3, 5), atol=1e-4, rtol=1e-4)
    assert "linear" in ran


def tokens(model, batch=3, length=9):
    ids = torch.arange(batch * length).view(batch, length) % 47 + 3
    return model(ids, attention_mask=(torch.arange(length) < length - torch.arange(batch)[:, None]).long())[0]


def images(model, batch=9, side=16):
    pixels = torch.arange(batch * 3 * side**2).sin().view(batch, 3, side, side)
    return model(pixels.contiguous(memory_format=torch.channels_last))[0]


ENCODER = {"activation": 2, "layer_norm": 5, "linear": 13, "self_attention": 2}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]}


@pytest.mark.parametrize(
    ("family", "settings", "run", "counts", "steps"),
    [
        ("Bert", SIZES, tokens, ENCODER, "linear self_attention linear norm linear linear norm"),
        ("Roberta", SIZES | EAGER, tokens, ENCODER, "linear self_attention linear norm linear linear norm"),
        (
            "ViT",
            SIZES | {"image_size": 16, "patch_size": 4},
            images,
            ENCODER | {"convolution": 1},
            "linear self_attention linear linear linear",
        ),
        ("ResNet", RESNET, images, {"convolution": 12}, "convolution convolution convolution convolution"),
    ],
)
def test_a_layer_for_large_batches_becomes_a_program(match, gains_anywhere, family, settings, run, counts, steps):
    found = match(model := small(family, "Model", **settings), run)
    assert found.counts == counts and {*found.misses} <= {("activation", "Tanh")}  # The pooler's.
    layer = next(name for name in found.programs if name.endswith("Layer") and "Conv" not in name)
    assert steps in [steps_of(each) for each in found.programs[layer].programs]
    fused, ran = found.fused(layer)
    torch.testing.assert_close(run(fused, 2, 16), run(model, 2, 16), atol=1e-4, rtol=1e-4)
    assert {*ran} == {*steps.split()}


def test_the_nested_tensors_inside_torchs_own_encoder_are_passed_over(match):
    def run(model):
        padded = model(torch.ones(2, 5, 16), src_key_padding_mask=torch.arange(5) > torch.tensor([[4], [2]]))
        assert not padded[1, 3:].any()  # Only that path gives zeros.
        return padded, model(torch.ones(1, 2, 16))

    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), 2)
    assert not any(operator == "any" for operator, _ in match(model, run).misses)
    with torch.no_grad():
        assert count_work(groups_of(model), lambda: run(model)).operators


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.steer, self.qkv, self.out = nn.Linear(16, 96), nn.Linear(16, 48), nn.Linear(16, 16)
        self.mlp = nn.Sequential(nn.Linear(16, 24), nn.GELU("tanh"), nn.Linear(24, 16))
        self.norm = nn.RMSNorm(16, eps=1e-5)

    def forward(self, x, condition):
        shift, scale, gate, shift2, scale2, gate2 = self.steer(F.silu(condition))[:, None].chunk(6, -1)
        heads = self.qkv(F.layer_norm(x, (16,)) * (1 + scale) + shift).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        x = x + gate * self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return self.mlp(torch.addcmul(shift2, scale2, self.norm(x))) * gate2 + x


def test_a_diffusion_block_takes_one_pass_for_each_residual_with_its_norm(match, gains_anywhere):
    def run(model, batch=3, length=7):
        values = torch.arange(batch * length * 16).sin().view(batch, length, 16)
        return model[0](values, values[:, 0].cos())

    found = match(model := nn.ModuleList([Block()]), run)
    steps = steps_of(found.programs["Block"].programs[0])
    assert steps == "linear modulation linear self_attention linear modulation linear linear modulation"
    assert found.counts["modulation"] == 2
    torch.testing.assert_close(run(found.fused("Block")[0], 2, 5), run(model, 2, 5), atol=1e-4, rtol=1e-4)


def test_attention_matches_although_its_strides_differ_in_fp64(match, gains_anywhere, monkeypatch):
    """As on a GPU, where only narrow types have a fused kernel, whose output can be viewed with the tokens first."""

    def with_plain_attention(trace):
        with sdpa_kernel(SDPBackend.MATH):
            return programs_for(trace)

    monkeypatch.setattr("kernelloop.optimizer.workload.matches.programs_for", with_plain_attention)
    assert match(small("Bert", "Model", **SIZES), tokens).counts == ENCODER


def test_on_a_cpu_large_batches_are_left_to_the_compiler(match):
    for family, settings, run in [("ViT", SIZES | {"image_size": 16}, images), ("ResNet", RESNET, images)]:
        assert not any(name.endswith("Layer") for name in match(small(family, "Model", **settings), run).programs)


def steps_of(program):
    return " ".join(re.findall(r"^x\d+ = (\w+)\(", "\n".join(program.lines), re.MULTILINE))
