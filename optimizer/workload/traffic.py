"""Further prompts for a transformers decoder, in the workload's own manner: other sizes, and left padding.

A `run` that is repeated many times cannot hold all that production will bring.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...runtime.fixed_caches import SMALLEST_CAPACITY, DecodingStep
from .messages import DecodingStyle, PromptSize

_NEW_TOKENS = 3
_LONGEST = {"cpu": SMALLEST_CAPACITY + 9, "cuda": 4096}
_LENGTHS = ("max_length", "min_length", "max_new_tokens", "min_new_tokens", "max_time")


def prompts_for(model: Any, device: torch.device) -> list[PromptSize]:
    """No two sizes are equal, or the recorder would take them to be tied."""
    longest = min(_LONGEST[device.type], getattr(model.config, "max_position_embeddings", 2**31) - _NEW_TOKENS)
    sizes = [(3, 7, True), (8, 19, True), (1, 1, False), (8, 5, False), (2, longest, False)]
    # A model that takes a fixed cache's capacity for the length is nearly right in a full one.
    if longest > 1.5 * (half := max(2 ** (longest.bit_length() - 1), SMALLEST_CAPACITY)):
        sizes.append((2, half, False))
    return [PromptSize(batch=batch, length=length, is_padded=is_padded) for batch, length, is_padded in sizes]


def decoding_of(path: str, step: DecodingStep, generate_settings: dict[str, Any] | None) -> DecodingStyle | None:
    """None unless prompts of tokens are all that it needs."""
    if generate_settings is not None:
        return DecodingStyle(path=path, settings=_plain(generate_settings))
    given = {name for name, value in step.named.items() if isinstance(value, torch.Tensor)}
    if "input_ids" not in given or not given <= {"input_ids", "attention_mask", "position_ids"}:
        return None
    return DecodingStyle(path=path, settings=_plain(step.named), cache_name=step.cache_name, tensors=sorted(given))


@contextmanager
def noting_generate(model: Any) -> Iterator[list[dict[str, Any]]]:
    """Gives the keywords of each call of `generate`."""
    calls: list[dict[str, Any]] = []
    if "generate" in vars(model) or not inspect.ismethod(generate := getattr(model, "generate", None)):
        yield calls
        return
    vars(model)["generate"] = lambda *args, **kwargs: (calls.append(kwargs), generate(*args, **kwargs))[1]
    try:
        yield calls
    finally:
        del vars(model)["generate"]


def decode(model: Any, how: DecodingStyle, prompt: PromptSize) -> None:
    """Only the model's calls are checked, so nothing is returned."""
    vocabulary, device = model.get_input_embeddings().num_embeddings, model.device
    tokens = torch.randint(vocabulary // 4, vocabulary // 2, (prompt.batch, prompt.length + _NEW_TOKENS), device=device)
    padding = torch.arange(prompt.batch, device=device) % prompt.length * prompt.is_padded
    mask = (torch.arange(tokens.shape[1], device=device) >= padding[:, None]).long()
    if how.cache_name is None:
        lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
        settings = {"pad_token_id": 0} | how.settings | lengths
        model.generate(tokens[:, : prompt.length], attention_mask=mask[:, : prompt.length], **settings)
        return
    cache, start = sys.modules["transformers.cache_utils"].DynamicCache(config=model.config), 0
    for end in range(prompt.length, prompt.length + _NEW_TOKENS):
        given = {"attention_mask": mask[:, :end], "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, start:end]}
        names = {*how.tensors, *(["attention_mask"] if prompt.is_padded else [])}
        keywords = {name: tensor.contiguous() for name, tensor in given.items() if name in names}
        model(tokens[:, start:end], **keywords, **how.settings, **{how.cache_name: cache})
        start = end


def _plain(keywords: dict[str, Any]) -> dict[str, Any]:
    return {x: value for x, value in keywords.items() if isinstance(value, bool | int | float) and x not in _LENGTHS}
