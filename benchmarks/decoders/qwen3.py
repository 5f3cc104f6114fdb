"""Qwen3 at the sizes of its 0.6B model: two prompts, then one token at a time with a growing cache."""

import torch
from transformers import DynamicCache, Qwen3Config, Qwen3ForCausalLM

CONFIG = Qwen3Config(
    vocab_size=151936,
    hidden_size=1024,
    intermediate_size=3072,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
    tie_word_embeddings=True,
)


def get_model():
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return Qwen3ForCausalLM(CONFIG).to(torch.bfloat16).eval()


def run(model):
    cache = DynamicCache(config=CONFIG)
    tokens = torch.randint(CONFIG.vocab_size, (2, 40 + 16), device=model.device)
    pieces = tokens.split([40] + [1] * 16, dim=1)
    return [model(piece, past_key_values=cache, logits_to_keep=1).logits.clone() for piece in pieces]
