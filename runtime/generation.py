"""Our own loop for transformers' `generate`, for greedy and sampled decoding. Other calls keep the stock loop.

At a millisecond a step, the stock loop takes as long as the GPU, which idles during the test for the end. This one
keeps the cache in its fixed buffers, and starts each step before that test's result has arrived. Everything else is
transformers' own: the settings, the prompt, the processors and the stopping rules. The model is still called for each
token. A study compares the two loops, and the package uses ours only with the code that it was compared with.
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
    with suppress(OSError, TypeError):
        return hashlib.sha256("".join(map(inspect.getsource, methods)).encode()).hexdigest()[:12]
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
        text, cache = _Text(input_ids, logits_processor, stopping_criteria, config), model_kwargs[cache_name]
        output, inputs = model._prefill(input_ids, config, model_kwargs, is_first_iteration=True), None
        if output.get(cache_name) is not cache:
            raise RuntimeError("The model has returned another cache than it was given.")
        # Another's streamer might change the model between two steps.
        may_run_ahead = streamer is None or type(streamer).__module__.startswith("transformers.")
        longest = min(stopping_criteria.max_length or 0, getattr(model.config, "max_position_embeddings", 0) or 2**31)
        keeping = self._steps.keeping if self._steps else _plain_steps
        with keeping(cache, is_returned=bool(config.return_dict_in_generate)) as prepare:
            while True:
                text.add_token(output.logits)
                news = _on_the_host(text.running, text.ids[:, -1] if streamer is not None else None)
                inputs = (
                    _next_inputs(inputs, text.ids) if inputs else _first_inputs(model, output, text.ids, model_kwargs)
                )
                if is_ahead := may_run_ahead and text.ids.shape[1] < longest:
                    prepare(inputs, True)
                running, token = news()
                if streamer is not None:
                    streamer.put(token)
                if not running.any():
                    break
                if not is_ahead:
                    prepare(inputs, False)
                output = model(**inputs)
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


class _Text:
    """The sequences so far, and which of them still run."""

    def __init__(self, ids: torch.Tensor, processors: Any, criteria: Any, config: Any) -> None:
        self.ids, self._criteria, self._samples = ids, criteria, config.do_sample
        self.running = torch.ones(len(ids), dtype=torch.bool, device=ids.device)
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        # transformers' list looks at each processor's signature in every step.
        is_plain = type(processors).__name__ == "LogitsProcessorList"
        are_plain = is_plain and all(len(inspect.signature(each.__call__).parameters) == 2 for each in processors)
        self._processors = processors if are_plain else [processors]
        has_end = any(hasattr(each, "eos_token_id") for each in criteria)
        self._padding = config._pad_token_tensor.to(ids.device) if has_end else None

    def add_token(self, all_logits: torch.Tensor) -> None:
        scores = logits = all_logits[:, -1].to(copy=True, dtype=torch.float32, device=self.ids.device)
        for processor in self._processors:
            scores = processor(self.ids, scores)
        self.scores = None if self.scores is None else (*self.scores, scores)
        self.logits = None if self.logits is None else (*self.logits, logits)
        token = torch.multinomial(scores.softmax(-1), 1).squeeze(1) if self._samples else scores.argmax(-1)
        token = token if self._padding is None else torch.where(self.running, token, self._padding)
        self.ids = torch.cat([self.ids, token[:, None]], dim=-1)
        self.running = self.running & ~self._criteria(self.ids, self.scores)


def _on_the_host(running: torch.Tensor, token: torch.Tensor | None) -> Callable[[], list[Any]]:
    """Starts to copy them. What it returns waits for that, and for no later work."""
    copies = [x if x is None else x.to("cpu", non_blocking=x.is_cuda, copy=True) for x in (running, token)]
    arrival = torch.cuda.current_stream(running.device).record_event() if running.is_cuda else None

    def wait() -> list[Any]:
        if arrival:
            arrival.synchronize()
        return copies

    return wait


def _first_inputs(model: Any, output: Any, ids: torch.Tensor, given: dict[str, Any]) -> dict[str, Any]:
    given = model._update_model_kwargs_for_generation(output, given, is_encoder_decoder=False)
    return model.prepare_inputs_for_generation(ids, next_sequence_length=1, **given) | {"return_dict": True}


def _next_inputs(last: dict[str, Any], ids: torch.Tensor) -> dict[str, Any]:
    inputs = last | {"input_ids": ids[:, -1:].to(last["input_ids"].device).clone(memory_format=torch.contiguous_format)}
    if (positions := last.get("position_ids")) is not None:
        inputs["position_ids"] = positions + 1
    if (mask := last.get("attention_mask")) is not None:
        inputs["attention_mask"] = F.pad(mask, (0, 1), value=1)
    return inputs
