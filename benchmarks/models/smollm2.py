"""SmolLM2-135M-Instruct in bf16 with its real weights, through `generate`. The seed chooses the question.

Download it first: hf download HuggingFaceTB/SmolLM2-135M-Instruct
"""

import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPENINGS = ["Explain", "Write a short story about", "Give me three facts about", "What would a child ask about"]
SUBJECTS = ["the blue sky", "a lighthouse keeper", "prime numbers", "baking bread", "the Roman empire", "black holes"]
tokenizer = AutoTokenizer.from_pretrained(NAME)


def get_model():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).eval()


def run(model):
    question = f"{random.choice(OPENINGS)} {random.choice(SUBJECTS)}, for a reader who is {random.randint(10, 99)}."
    chat = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    # Of one length, so that the sizes that were recorded cover every question.
    prompt = torch.tensor([chat["input_ids"][-40:]], device=model.device)
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    answer = model.generate(prompt, min_new_tokens=16, max_new_tokens=16, **settings)
    return answer.sequences, answer.logits
