"""A workload: a small chat model from the Hugging Face hub answers two questions.

Download it first, since a workload has no network: hf download HuggingFaceTB/SmolLM2-135M-Instruct
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Why is the sky blue?", "Write a few lines about a lighthouse keeper who has never once seen the sea."]
tokenizer = AutoTokenizer.from_pretrained(NAME)


def get_model():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()


def answer(model, question, tokens=12):
    prompt = tokenizer(question, return_tensors="pt").to(model.device)
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(**prompt, min_new_tokens=tokens, max_new_tokens=tokens, **settings)


def run(model):
    return [answer(model, question).logits for question in QUESTIONS]
