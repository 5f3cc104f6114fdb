"""A real decoder, with its own weights, continuing a text."""

import torch
from transformers import AutoModelForCausalLM

NAME = "distilbert/distilgpt2"


def get_model():
    return AutoModelForCausalLM.from_pretrained(NAME).eval()


def run(model):
    prompt = torch.randint(1000, 9000, (1, 6), device=model.device)
    return model.generate(prompt, min_new_tokens=4, max_new_tokens=4, pad_token_id=0)
