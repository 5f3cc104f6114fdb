"""An encoder-decoder, through `generate`."""

import torch
from transformers import WhisperConfig, WhisperForConditionalGeneration


def get_model():
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in halves.items()}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = WhisperConfig(vocab_size=64, d_model=16, num_mel_bins=8, max_source_positions=10, **sizes, **tokens)
    config.begin_suppress_tokens = None
    return WhisperForConditionalGeneration(config).eval()


def run(model):
    return model.generate(torch.randn(1, 8, 20, device=model.device), min_new_tokens=4, max_new_tokens=4)
