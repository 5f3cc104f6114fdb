"""A mixture of experts: a batch of prompts, then one token at a time."""

import torch
from transformers import DynamicCache, Qwen3MoeConfig, Qwen3MoeForCausalLM

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
CONFIG = Qwen3MoeConfig(
    vocab_size=64, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, **EXPERTS
)


def get_model():
    return Qwen3MoeForCausalLM(CONFIG).eval()


def run(model):
    cache, tokens = DynamicCache(config=CONFIG), torch.randint(64, (2, 8), device=model.device)
    return [model(piece, past_key_values=cache).logits for piece in tokens.split([6, 1, 1], dim=1)]
