"""Runs one device's kernels on transformers' own modules: `python check_starters.py KERNELS DEVICE`."""

import copy
import importlib
import itertools
import sys

import torch
import transformers
from kernelloop.ops import blocks

blocks.Block.kernels, device = importlib.import_module(f"kernelloop.ops.{sys.argv[1]}"), sys.argv[2]
SIZES = {"vocab_size": 40, "hidden_size": 40, "intermediate_size": 22, "num_hidden_layers": 1, "head_dim": 12}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": 0}
PLACES = {"RmsNorm": "input_layernorm", "Projection": "mlp.down_proj", "GatedMlp": "mlp", "Attention": "self_attn"}
CASES = [
    ("Llama", "DecoderLayer", torch.float32, {"attention_bias": True, "mlp_bias": True}),
    ("Qwen3", "DecoderLayer", torch.float16, {"attn_implementation": "eager"}),
    ("Gemma", "DecoderLayer", torch.float32, {}),
    ("Phi3", "GatedMlp", torch.float32, {"head_dim": 10}),
    *(("Qwen3", block, torch.float32, {"hidden_act": "gelu"}) for block in PLACES),
]
# Triton's interpreter rounds bf16 toward zero.
CASES += [("Qwen3", "DecoderLayer", torch.bfloat16, {})] * (device == "cuda" or sys.argv[1] == "cpu")


def chat(model, is_static):
    cache = transformers.StaticCache(model.config, 9) if is_static else transformers.DynamicCache(config=model.config)
    tokens, padding = torch.arange(1, 15, device=device).view(2, 7), torch.ones(2, 7, device=device)
    padding[1, :2] = 0
    steps = [(0, 5), (5, 6), (6, 7)]
    logits = [
        model(tokens[:, a:b], attention_mask=padding[:, :b], past_key_values=cache).logits[:, -1] for a, b in steps
    ]
    return logits, cache.layers[0].keys[:, :, 2:], cache.layers[0].values[:, :, 2:], int(cache.get_seq_length())


for (family, block, dtype, settings), is_static in itertools.product(CASES, (False, True)):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | settings)
    reference = getattr(transformers, f"{family}ForCausalLM")(config).to(device, dtype).eval().requires_grad_(False)
    for weight in reference.parameters():
        weight += 0.2 * torch.randn_like(weight) * (weight.dim() == 1)
    model = copy.deepcopy(reference)
    module = model.model.layers[0].get_submodule(PLACES.get(block, ""))
    module.forward = getattr(blocks, block)(copy.deepcopy(module)).forward
    bound = {torch.float32: 2e-5, torch.float16: 2e-2, torch.bfloat16: 0.15}[dtype]
    label = f"{family} {block} {dtype} {is_static=}"
    torch.testing.assert_close(
        chat(model, is_static),
        chat(reference, is_static),
        atol=bound,
        rtol=bound,
        msg=lambda text: f"{label}: {text}",  # noqa: B023
    )

norm, (x, residual) = torch.nn.RMSNorm(40, device=device), torch.randn(2, 3, 40, device=device)
with torch.no_grad():
    torch.testing.assert_close(blocks.RmsNorm(norm)(x, residual), (norm(x + residual), x + residual))

# A token for which a static cache has no place gives no numbers.
config = transformers.LlamaConfig(**SIZES)
model = transformers.LlamaForCausalLM(config).to(device).eval().requires_grad_(False)
layer, cache = model.model.layers[0], transformers.StaticCache(config, 6)
layer.forward = blocks.DecoderLayer(copy.deepcopy(layer)).forward
tokens = torch.arange(1, 8, device=device)[None]
assert model(tokens[:, :6], past_key_values=cache).logits.isfinite().all()
try:
    logits = model(tokens[:, 6:], past_key_values=cache).logits
except (IndexError, RuntimeError):
    assert sys.argv[1] == "cpu"
else:
    assert logits.isnan().all(), logits
