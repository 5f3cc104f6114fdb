"""Its first call makes transformers put hooks into the model, which a freshly loaded one lacks."""

import torch
from transformers import MixtralConfig, MixtralForCausalLM

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}


def get_model():
    return MixtralForCausalLM(MixtralConfig(**SIZES, num_attention_heads=2, num_key_value_heads=1)).eval()


def run(model):
    return model(torch.randint(64, (2, 6)), output_router_logits=True, use_cache=False).router_logits
