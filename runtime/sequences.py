"""Chooses each token of a `generate`, and tells when its sequences have ended.

Each launch costs the host a fortieth of a small model's step. transformers' rules for the least length, the greatest
length and the end token take 25 of them, so these are restated here. All other processors and criteria are called.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from .host_copies import HostCopies

RESTATED = ("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor", "MaxLengthCriteria", "EosTokenCriteria")


def restated_classes() -> list[Any]:
    return [getattr(sys.modules["transformers.generation"], name, None) for name in RESTATED]


class _NoEndBefore:
    """A processor that hides the end tokens from shorter sequences."""

    def __init__(self, length: int, ends: torch.Tensor) -> None:
        self._length, self._ends, self._hidden = length, ends, None

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if ids.shape[-1] >= self._length:
            return scores.clone()
        if self._hidden is None:
            is_end = torch.isin(torch.arange(scores.shape[-1], device=scores.device), self._ends)
            self._hidden = is_end, scores.new_full((), -torch.inf)
        return torch.where(*self._hidden, scores)


def _processors_in(processors: Any) -> list[Callable[..., torch.Tensor]]:
    """transformers' list looks at each one's signature in every step."""
    is_plain = type(processors).__name__ == "LogitsProcessorList"
    if not (is_plain and all(len(inspect.signature(each.__call__).parameters) == 2 for each in processors)):
        return [processors]
    least, least_new, *_ = restated_classes()

    def quicker(each: Any) -> Any:
        if type(each) is least_new:
            return _NoEndBefore(each.prompt_length_to_skip + each.min_new_tokens, each.eos_token_id)
        return _NoEndBefore(each.min_length, each.eos_token_id) if type(each) is least else each

    return [*map(quicker, processors)]


class Sequences:
    """After each `add_token` comes `await_token`. Work that is launched between the two does not hold that up."""

    def __init__(self, ids: torch.Tensor, processors: Any, criteria: Any, config: Any) -> None:
        *_, greatest, end = restated_classes()
        self.ids, self._processors, self._samples = ids, _processors_in(processors), config.do_sample
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self._lengths = [each for each in criteria if type(each) is greatest]
        self._ends = {x for each in criteria if type(each) is end for x in each.eos_token_id.flatten().tolist()}
        self._criteria = type(criteria)(each for each in criteria if type(each) not in (greatest, end))
        self._padding = config._pad_token_tensor if any(hasattr(each, "eos_token_id") for each in criteria) else None
        self._has_ended, self._ended_mask = [False] * len(ids), None

    @property
    def is_over(self) -> bool:
        return all(self._has_ended)

    def add_token(self, all_logits: torch.Tensor) -> torch.Tensor:
        """Returns it as a column."""
        scores = logits = all_logits[:, -1].to(copy=True, dtype=torch.float32, device=self.ids.device)
        for processor in self._processors:
            scores = processor(self.ids, scores)
        self.scores = None if self.scores is None else (*self.scores, scores)
        self.logits = None if self.logits is None else (*self.logits, logits)
        token = torch.multinomial(scores.softmax(-1), 1) if self._samples else scores.argmax(-1, keepdim=True)
        if self._padding is not None and self._ended_mask is not None:
            token = torch.where(self._ended_mask, self._padding.to(token.device), token)
        self.ids = torch.cat([self.ids, token], dim=-1)
        news = [token, self._criteria(self.ids, self.scores)] if self._criteria else [token]
        self._news = HostCopies(*news)
        return token

    def await_token(self) -> torch.Tensor:
        """Returns it on the host, and notes which sequences it ends."""
        token, *by_criteria = (each.flatten() for each in self._news.wait())
        length, ended = self.ids.shape[1], [each in self._ends for each in token.tolist()]
        # Beyond the model's positions, the rule also warns.
        near = [x for x in self._lengths if length >= min(x.max_length, x.max_position_embeddings or x.max_length)]
        is_longest = any(each(torch.empty(1, length, device="cpu"), None).item() for each in near)
        reasons = zip(self._has_ended, ended, *(each.tolist() for each in by_criteria), strict=True)
        if (now := [is_longest or any(each) for each in reasons]) != self._has_ended and not all(now):
            self._ended_mask = torch.tensor(now, device=self.ids.device)[:, None]
        self._has_ended = now
        return token
