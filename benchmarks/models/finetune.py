"""Forward and backward of a Qwen2 at 0.5B's widths, on a padded batch with a masked prompt."""

import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

CONFIG = Qwen2Config(
    vocab_size=151936,
    hidden_size=896,
    intermediate_size=4864,
    num_hidden_layers=12,
    num_attention_heads=14,
    num_key_value_heads=2,
    tie_word_embeddings=True,
    use_cache=False,
)


def get_model():
    return Qwen2ForCausalLM(CONFIG).to(torch.bfloat16).train()


def run(model):
    tokens = torch.randint(CONFIG.vocab_size, (4, 1024), device=model.device)
    places = torch.arange(1024, device=model.device)
    mask = places < torch.randint(700, 1025, (4, 1), device=model.device)
    model.zero_grad(set_to_none=True)
    with torch.enable_grad():
        loss = model(tokens, attention_mask=mask.long(), labels=tokens.where(mask & (places >= 100), -100)).loss
        loss.backward()
    watched = [*model.model.layers[0].parameters(), *model.model.layers[-1].parameters(), model.model.norm.weight]
    return [loss.detach(), *(each.grad for each in watched)]
