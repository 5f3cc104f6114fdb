"""Our own loop for transformers' `generate`, for greedy and sampled decoding. Other calls keep the stock loop.

At a millisecond a step, the stock loop takes as long as the GPU, which idles during the test for the end. This one
keeps the cache in its fixed buffers, and starts each step before that test's result has arrived. The settings, the
prompt and most processors and stopping rules stay transformers' own, and the model is still called for each token.
A study compares the two loops, and the package uses ours only with the code that it was compared with.
"""

import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, Self

import torch
import torch.nn.functional as F

from .guards.hooks import global_hook_tables, hooks_of, is_foreign
from .sequences import Sequences, restated_classes
from .stand_in import StandIn, stand_ins_of
from .transformers_adapter import is_cache

_STOCK = "transformers.generation.utils"
_METHODS = ("generate", "_sample", "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_FOR_OTHER_LOOPS = ("custom_generate", "assistant_model", "tokenizer", "synced_gpus", "cache_implementation")
_STEP_ARGUMENTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep"}

PrepareStep = Callable[[dict[str, Any], bool], None]
"""Starts the model's work for a call that is about to be made, or if the second argument is set, that may be."""


class Steps(Protocol):
    def keeping(self, cache: Any, *, is_returned: bool) -> AbstractContextManager[PrepareStep]: ...


class _OtherLoop(Exception):
    """The settings ask for one. Nothing has been generated yet."""


def stock_loop_of(model: Any) -> str | None:
    """A digest of the code that ours stands for. None if the model has a loop of its own, or none."""
    stock = getattr(sys.modules.get(_STOCK), "GenerationMixin", None)
    if stock is None or not isinstance(model, stock) or model.config.is_encoder_decoder:
        return None
    methods = (*(getattr(type(model), name, None) for name in _METHODS),)
    is_stock = all(x is not None and x is vars(stock).get(name) for name, x in zip(_METHODS, methods, strict=True))
    return _digest(methods) if is_stock and vars(model).keys().isdisjoint(_METHODS[1:]) else None


@functools.cache
def _digest(methods: tuple[Any, ...]) -> str | None:
    with suppress(OSError, TypeError, AttributeError):
        return hashlib.sha256(
            "".join(map(inspect.getsource, (*methods, *(x.__call__ for x in restated_classes())))).encode()
        ).hexdigest()[:12]
    return None


class OwnGenerate(StandIn):
    """Stands in for one instance's `generate`."""

    def __init__(self, model: Any, package: Path | None, verified: str, steps: Steps | None) -> None:
        super().__init__(model, package)
        self._verified, self._steps, self.loops = verified, steps, 0

    def install(self, *, as_forward: bool = False) -> Self:
        vars(self.model).setdefault("generate", self)
        return super().install(as_forward=False)

    def remove(self) -> None:
        if vars(self.model).get("generate") is self:
            del vars(self.model)["generate"]
        super().remove()

    @property
    def __signature__(self) -> inspect.Signature | None:
        return inspect.signature(type(self.model).generate.__get__(self.model))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        generate = type(self.model).generate.__get__(self.model)
        if len(args) <= 1 and self._may_take(kwargs):
            loop = functools.partial(self._loop, kwargs.get("streamer"))
            with suppress(_OtherLoop):
                return generate(*args, **kwargs | {"streamer": None, "custom_generate": loop})
        return generate(*args, **kwargs)

    def _may_take(self, kwargs: dict[str, Any]) -> bool:
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        is_other = any(kwargs.get(name) is not None for name in _FOR_OTHER_LOOPS) or (kwargs.get("num_beams") or 1) > 1
        if self.is_removed or torch.compiler.is_compiling() or is_distributed or is_other:
            return False
        is_seen = self._is_watched() or any(map(is_cache, kwargs.values()))
        return not is_seen and stock_loop_of(self.model) == self._verified

    def _is_watched(self) -> bool:
        """Whether other code lies between the loop and our `forward`, where it could look at the cache."""
        model = self.model
        is_wrapped = model._compiled_call_impl is not None or type(model).__call__ is not torch.nn.Module.__call__
        has_hooks = any(hooks_of(model)) or any(global_hook_tables())
        has_other_package = any(each.package not in (None, self.package) for each in stand_ins_of(model))
        return is_wrapped or has_hooks or has_other_package or is_foreign(vars(model).get("forward"), model)

    def _loop(
        self, streamer: Any, model: Any, input_ids: Any, logits_processor: Any, stopping_criteria: Any,
        generation_config: Any, **model_kwargs: Any,
    ) -> Any:  # fmt: skip
        config, cache_name = generation_config, _cache_name(model, generation_config, model_kwargs)
        self.loops += 1
        if streamer is not None:
            streamer.put(input_ids.cpu())
        text, cache = Sequences(input_ids, logits_processor, stopping_criteria, config), model_kwargs[cache_name]
        output, inputs = model._prefill(input_ids, config, model_kwargs, is_first_iteration=True), None
        if output.get(cache_name) is not cache:
            raise RuntimeError("The model has returned another cache than it was given.")
        # Another's streamer might change the model between two steps.
        may_run_ahead = streamer is None or type(streamer).__module__.startswith("transformers.")
        longest = min(stopping_criteria.max_length or 0, getattr(model.config, "max_position_embeddings", 0) or 2**31)
        keeping = self._steps.keeping if self._steps else _plain_steps
        with keeping(cache, is_returned=bool(config.return_dict_in_generate)) as prepare:
            while True:
                token = text.add_token(output.logits)
                if inputs is None:
                    inputs = _StepInputs(model, output, text.ids, model_kwargs)
                else:
                    inputs.advance(token)
                if is_ahead := may_run_ahead and text.ids.shape[1] < longest:
                    prepare(inputs.named, True)
                token = text.await_token()
                if streamer is not None:
                    streamer.put(token)
                if text.is_over:
                    break
                if not is_ahead:
                    prepare(inputs.named, False)
                output = model(**inputs.named)
        if streamer is not None:
            streamer.end()
        if not config.return_dict_in_generate:
            return text.ids
        found = {"sequences": text.ids, "scores": text.scores, "logits": text.logits, cache_name: cache}
        return sys.modules[_STOCK].GenerateDecoderOnlyOutput(**found)


@contextmanager
def _plain_steps(cache: Any, *, is_returned: bool) -> Iterator[PrepareStep]:
    yield lambda *_: None


def _cache_name(model: Any, config: Any, given: dict[str, Any]) -> str:
    """Raises `_OtherLoop` unless a step needs only the token, its position, a mask and a growing cache."""
    others = given.keys() - _STEP_ARGUMENTS
    has_cache = len(others) == 1 and type(given[min(others)]).__name__ == "DynamicCache" and given.get("use_cache")
    are_rows = all(getattr(given.get(name), "ndim", 2) == 2 for name in ("attention_mask", "position_ids"))
    collects = config.output_attentions or config.output_hidden_states or config.is_assistant
    is_plain = config.get_generation_mode() in ("greedy_search", "sample") and not model.is_remote_code()
    if not (has_cache and are_rows and is_plain) or collects:
        raise _OtherLoop
    return min(others)


class _StepInputs:
    """The first step's are transformers' own. Each later one has the next token and position, and a longer mask."""

    def __init__(self, model: Any, output: Any, ids: torch.Tensor, given: dict[str, Any]) -> None:
        given = model._update_model_kwargs_for_generation(output, given, is_encoder_decoder=False)
        self.named = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **given) | {"return_dict": True}
        self._masks: Any = self.named.get("attention_mask")

    def advance(self, token: torch.Tensor) -> None:
        self.named = named = self.named | {"input_ids": token.to(self.named["input_ids"].device)}
        if named.get("position_ids") is not None:
            named["position_ids"] = named["position_ids"] + 1
        if self._masks is not None:
            if (length := named["attention_mask"].shape[1]) == self._masks.shape[1]:
                self._masks = F.pad(self._masks, (0, length), value=1)
            named["attention_mask"] = self._masks[:, : length + 1]
