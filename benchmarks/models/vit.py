"""ViT-S/16 in fp16, on one image and on a batch."""

import torch
from transformers import ViTConfig, ViTForImageClassification

CONFIG = ViTConfig(hidden_size=384, intermediate_size=1536, num_attention_heads=6, num_labels=1000)


def get_model():
    return ViTForImageClassification(CONFIG).half().eval()


def run(model):
    images = [torch.randn(batch, 3, 224, 224, device=model.device, dtype=model.dtype) for batch in (1, 64)]
    return [model(each).logits for each in images]
