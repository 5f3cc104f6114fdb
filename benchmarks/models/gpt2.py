"""GPT-2 at distilgpt2's sizes in fp16: two prompts, then one token at a time with a growing cache."""

import torch
from transformers import DynamicCache, GPT2Config, GPT2LMHeadModel

CONFIG = GPT2Config(n_layer=6)


def get_model():
    return GPT2LMHeadModel(CONFIG).half().eval()


def run(model):
    cache = DynamicCache(config=CONFIG)
    tokens = torch.randint(CONFIG.vocab_size, (2, 40 + 32), device=model.device)
    return [model(piece, past_key_values=cache).logits[:, -1].clone() for piece in tokens.split([40] + [1] * 32, dim=1)]
