"""One LoRA step on a small Qwen2 in bf16, with peft and AdamW."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import Qwen2Config, Qwen2ForCausalLM

CONFIG = Qwen2Config(
    vocab_size=32768,
    hidden_size=896,
    intermediate_size=4864,
    num_hidden_layers=6,
    num_attention_heads=14,
    num_key_value_heads=2,
    use_cache=False,
)


def get_model():
    adapters = LoraConfig(r=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(Qwen2ForCausalLM(CONFIG).to(torch.bfloat16), adapters).train()
    model.optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-4)
    return model


def run(model):
    tokens = torch.randint(CONFIG.vocab_size, (4, 512), device=model.device)
    with torch.enable_grad():
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
    model.optimizer.step()
    model.optimizer.zero_grad()
    return loss.detach()
