"""A convolutional network."""

import torch
from transformers import ResNetConfig, ResNetForImageClassification


def get_model():
    config = ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", num_labels=10)
    return ResNetForImageClassification(config).eval()


def run(model):
    return model(torch.randn(4, 3, 32, 32, device=model.device)).logits
