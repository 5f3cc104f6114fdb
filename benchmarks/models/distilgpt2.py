"""One training step of distilgpt2, with its real weights. tests/samples/use_fast_training.py trains it on a text."""

import torch
from transformers import AutoModelForCausalLM


def get_model():
    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False).train()


def run(model):
    tokens = torch.randint(1000, 9000, (2, 24), device=model.device)
    model.zero_grad()
    with torch.enable_grad():
        loss = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss
        loss.backward()
    return loss.detach()
