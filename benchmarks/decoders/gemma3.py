"""Gemma 3 at the sizes of its 1B model: two prompts, then one token at a time with a growing cache."""

import torch
from transformers import DynamicCache, Gemma3ForCausalLM, Gemma3TextConfig

CONFIG = Gemma3TextConfig(
    vocab_size=262144,
    hidden_size=1152,
    intermediate_size=6912,
    num_hidden_layers=26,
    num_attention_heads=4,
    num_key_value_heads=1,
    head_dim=256,
    sliding_window=512,
)


def get_model():
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return Gemma3ForCausalLM(CONFIG).to(torch.bfloat16).eval()


def run(model):
    cache = DynamicCache(config=CONFIG)
    tokens = torch.randint(CONFIG.vocab_size, (2, 40 + 16), device=model.device)
    pieces = tokens.split([40] + [1] * 16, dim=1)
    return [model(piece, past_key_values=cache, logits_to_keep=1).logits.clone() for piece in pieces]
