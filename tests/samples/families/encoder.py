"""An encoder in bf16, on padded batches."""

import torch
from transformers import BertConfig, BertModel


def get_model():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    return BertModel(BertConfig(vocab_size=64, **sizes), add_pooling_layer=False).to(torch.bfloat16).eval()


def run(model):
    mask = torch.arange(12, device=model.device) < torch.randint(4, 12, (3, 1), device=model.device)
    return model(torch.randint(64, mask.shape, device=model.device), attention_mask=mask.long()).last_hidden_state
