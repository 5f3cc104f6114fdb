"""Compares our loop for `generate` with the one of the installed transformers, on the plain model."""

from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...problems.tensors.seeds import generator_state
from ...runtime.generation import OwnGenerate, stock_loop_of
from ...runtime.tensors.kinds import same_bits
from ...runtime.tensors.tree import flatten, text_of
from .entries import installed

_SETTINGS = {"max_new_tokens": 4, "pad_token_id": 0, "num_beams": 1}
_OUTPUTS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
_SWITCH = "_optimize_model_for_decode"
"""Some versions switch to other kernels for experts in their loop. Ours does not: no graph would outlast that."""


class _Streamer(list[Any]):
    put = list.append

    def end(self) -> None:
        self.append("the end")


def verified_loop(model: Any) -> str | None:
    """The digest of the stock loop, if ours gives the same to the last bit."""
    if (digest := stock_loop_of(model)) is None or "generate" in vars(model):
        return None
    try:
        # A GPU's fused attention may differ in its last bits from run to run.
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), patch.dict(vars(model), {_SWITCH: nullcontext}):
            return digest if _agrees(model, OwnGenerate(model, None, digest, None)) else None
    except Exception:
        return None


def _agrees(model: Any, own: OwnGenerate) -> bool:
    """Greedy and sampled, with padding, and with one sequence that ends before the others."""
    vocabulary, device = model.get_input_embeddings().num_embeddings, model.device
    tokens = torch.randint(vocabulary // 4, vocabulary // 2, (3, 7), device=device)
    mask = (torch.arange(7, device=device) >= torch.arange(3, device=device)[:, None]).long()

    def generate(**settings: Any) -> list[Any]:
        torch.manual_seed(0)
        found = model.generate(tokens, attention_mask=mask, streamer=(seen := _Streamer()), **_SETTINGS | settings)
        return [found, [*seen], generator_state(device)]

    torch.manual_seed(0)
    untouched, (greedy, _, after) = generator_state(device), generate(do_sample=False)
    if after != untouched:  # A step that is started in vain must leave no trace.
        return False
    end = int(getattr(greedy, "sequences", greedy)[0, 7 : 7 + 2][-1])
    trials = [
        {"do_sample": False, "eos_token_id": [1, end], **_OUTPUTS},
        {"do_sample": True, "eos_token_id": end, "min_new_tokens": 2, "repetition_penalty": 1.2, **_OUTPUTS},
    ]
    wanted = flatten([generate(**each) for each in trials])
    with installed([own]):
        got = flatten([generate(**each) for each in trials])
    return own.loops == len(trials) and len(got) == len(wanted) and all(map(_is_same, got, wanted))


def _is_same(got: Any, wanted: Any) -> bool:
    if isinstance(got, torch.Tensor) and isinstance(wanted, torch.Tensor):
        return got.device == wanted.device and same_bits(got, wanted)
    return text_of(got) == text_of(wanted)
