"""A small Gemma 2, with windows and soft-capping, through `generate`. benchmarks/served_steps.py tries other sizes."""

import torch
from transformers import Gemma2Config, Gemma2ForCausalLM

CONFIG = Gemma2Config(
    vocab_size=16384,
    hidden_size=1024,
    intermediate_size=4096,
    num_hidden_layers=4,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=128,
    query_pre_attn_scalar=128,
    sliding_window=512,
)


def get_model():
    return Gemma2ForCausalLM(CONFIG).to(torch.bfloat16).eval()


def answer(model, prompt, mask, count):
    how = {"min_new_tokens": count, "max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(prompt, attention_mask=mask, do_sample=False, **how).logits)


def run(model):
    prompts = [torch.randint(9, CONFIG.vocab_size, (1, length), device=model.device) for length in (32, 41)]
    return [answer(model, prompt, torch.ones_like(prompt), 16) for prompt in prompts]
