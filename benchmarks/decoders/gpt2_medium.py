"""GPT-2 at the sizes of its 355M model in fp16: two prompts, then one token at a time with a growing cache."""

import torch
from transformers import DynamicCache, GPT2Config, GPT2LMHeadModel

CONFIG = GPT2Config(n_layer=24, n_embd=1024, n_head=16)


def get_model():
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return GPT2LMHeadModel(CONFIG).half().eval()


def run(model):
    cache = DynamicCache(config=CONFIG)
    tokens = torch.randint(CONFIG.vocab_size, (2, 40 + 16), device=model.device)
    pieces = tokens.split([40] + [1] * 16, dim=1)
    return [model(piece, past_key_values=cache, logits_to_keep=1).logits.clone() for piece in pieces]
