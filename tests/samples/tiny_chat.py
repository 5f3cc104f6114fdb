"""A workload: a very small Llama, with prompts of two lengths and a cache that grows."""

import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

CONFIG = LlamaConfig(
    vocab_size=128,
    hidden_size=48,
    intermediate_size=80,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
)


def get_model():
    return LlamaForCausalLM(CONFIG).eval()


def chat(model, batch, length, steps=6):
    cache, tokens = DynamicCache(config=CONFIG), torch.randint(128, (batch, length + steps), device=model.device)
    return [model(piece, past_key_values=cache).logits[:, -1] for piece in tokens.split([length] + [1] * steps, dim=1)]


def run(model):
    return [chat(model, 1, 5), chat(model, 3, 30)]
