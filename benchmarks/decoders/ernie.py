"""ERNIE 4.5 at the sizes of its 0.3B model: two prompts, then one token at a time with a growing cache."""

import torch
from transformers import DynamicCache, Ernie4_5Config, Ernie4_5ForCausalLM

CONFIG = Ernie4_5Config()


def get_model():
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return Ernie4_5ForCausalLM(CONFIG).to(torch.bfloat16).eval()


def run(model):
    cache = DynamicCache(config=CONFIG)
    tokens = torch.randint(CONFIG.vocab_size, (2, 40 + 16), device=model.device)
    pieces = tokens.split([40] + [1] * 16, dim=1)
    return [model(piece, past_key_values=cache, logits_to_keep=1).logits.clone() for piece in pieces]
