"""A workload: two steps of a very small Qwen2 with tied weights, on padded batches, with accumulation."""

import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

DTYPE = torch.float32
CONFIG = Qwen2Config(
    vocab_size=512,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=1,
    num_attention_heads=4,
    num_key_value_heads=2,
    tie_word_embeddings=True,
    attention_dropout=0.1,
)


def get_model():
    model = Qwen2ForCausalLM(CONFIG).to(DTYPE).train()
    model.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    return model


def loss_of(model):
    tokens = torch.randint(512, (2, 24), device=model.device)
    mask = torch.arange(24, device=model.device) < torch.randint(12, 20, (2, 1), device=model.device)
    return model(input_ids=tokens, attention_mask=mask.long(), labels=tokens.where(mask, -100)).loss


def run(model):
    losses = []
    for _ in range(2):
        for _ in range(2):
            losses.append(loss_of(model))
            losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        model.optimizer.step()
        model.optimizer.zero_grad()
    return torch.stack(losses).detach()
