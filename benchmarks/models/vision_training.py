"""One step of ViT-S/16 under autocast, with SGD."""

import torch
from transformers import ViTConfig, ViTForImageClassification

CONFIG = ViTConfig(hidden_size=384, intermediate_size=1536, num_attention_heads=6, num_labels=1000)


def get_model():
    model = ViTForImageClassification(CONFIG).train()
    model.optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    return model


def run(model):
    images, labels = torch.randn(32, 3, 224, 224, device=model.device), torch.randint(1000, (32,), device=model.device)
    with torch.enable_grad():
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = model(pixel_values=images, labels=labels).loss
        loss.backward()
    model.optimizer.step()
    model.optimizer.zero_grad()
    return loss.detach()
