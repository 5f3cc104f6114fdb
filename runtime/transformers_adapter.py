"""What the runtime knows of transformers. It never imports it."""

import copy
import inspect
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

_CAPTURING, _CACHES = "transformers.utils.output_capturing", "transformers.cache_utils"


def is_output_hook(hook: Any) -> bool:
    """`output_hidden_states=True` installs these for good. They do nothing unless a call collects outputs."""
    return getattr(hook, "__module__", None) == _CAPTURING and hasattr(sys.modules[_CAPTURING], "_active_collector")


def collected_by(hook: Any) -> str | None:
    """Which output one of those hooks collects, such as `attentions`. None if that cannot be told."""
    return inspect.getclosurevars(hook).nonlocals.get("key")


def is_collecting(kinds: Collection[str | None]) -> bool:
    """Whether the current call collects one of these outputs."""
    wanted = kinds and sys.modules[_CAPTURING]._active_collector.get()
    return bool(wanted) and any(kind is None or kind in wanted for kind in kinds)


@contextmanager
def without_output_hooks(model: torch.nn.Module) -> Iterator[None]:
    """They cannot be pickled."""
    before = {module: module._forward_hooks for module in model.modules()}
    for module, hooks in before.items():
        module._forward_hooks = type(hooks)((key, hook) for key, hook in hooks.items() if not is_output_hook(hook))
    try:
        yield
    finally:
        for module, hooks in before.items():
            module._forward_hooks = hooks


@contextmanager
def as_if_captured() -> Iterator[None]:
    """In a capture transformers cannot look at a mask, so it makes a full one where it would otherwise pass None.

    Inside this block it does the same, in this thread. So kernels meet that kind of call before a graph holds it.
    """
    is_capturing, thread = torch.cuda.is_current_stream_capturing, threading.current_thread()

    def answer() -> bool:
        asker = sys._getframe(1).f_globals.get("__name__", "")
        return (asker.startswith("transformers.") and threading.current_thread() is thread) or is_capturing()

    with patch.object(torch.cuda, "is_current_stream_capturing", answer):
        yield


class GrowingCaches(NamedTuple):
    """The parts of a `DynamicCache`, or of an encoder-decoder's two."""

    whole: Any
    layers: list[Any]
    cross_layers: list[Any]
    """These hold the encoder's keys and values, which no step changes."""


def is_cache(value: Any) -> bool:
    return _CACHES in sys.modules and isinstance(value, sys.modules[_CACHES].Cache)


def growing_caches(cache: Any) -> GrowingCaches | None:
    """None unless every class in it is one whose behaviour is known, and every layer holds something."""
    known = sys.modules[_CACHES]
    is_pair = type(cache) is known.EncoderDecoderCache
    parts = [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]
    if not all(type(part) is known.DynamicCache and part.layers and not part.offloading for part in parts):
        return None
    for layer in (layer for part in parts for layer in part.layers):
        is_known = type(layer) in (known.DynamicLayer, known.DynamicSlidingWindowLayer)
        if not is_known or vars(layer).get("record_past") or layer.keys is None or layer.keys.dim() != 4:
            return None
    if any(x.keys.shape[-2] != kept_length(x, x.get_seq_length()) for x in parts[0].layers):
        return None
    if is_pair and not all(cache.is_updated.get(at) for at in range(len(parts[1].layers))):
        return None
    return GrowingCaches(cache, parts[0].layers, parts[1].layers if is_pair else [])


def window_of(layer: Any) -> int | None:
    return vars(layer).get("sliding_window")


def kept_length(layer: Any, length: int) -> int:
    """How many of so many tokens a growing layer holds."""
    return length if (window := window_of(layer)) is None else min(length, window - 1)


def set_contents(layer: Any, keys: torch.Tensor, values: torch.Tensor, length: int) -> None:
    layer.keys, layer.values = keys, values
    if window_of(layer) is not None:
        layer.cumulative_length = length


def static_cache(caches: GrowingCaches, tensors: Sequence[torch.Tensor], lengths: Sequence[torch.Tensor]) -> Any:
    """Over these keys and values, in turn for each layer. The model's own mask makes a layer a sliding window."""
    known, layers = sys.modules[_CACHES], []
    for at, length in enumerate(lengths):
        keys, values = tensors[2 * at : 2 * at + 2]
        layers.append(layer := known.StaticLayer(max_cache_len=keys.shape[-2]))
        layer.lazy_initialization(keys[:, :, :0], values[:, :, :0])
        layer.keys, layer.values = keys, values
        layer.cumulative_length = length.view(getattr(layer, "cumulative_length", length).shape)
    own = object.__new__(known.StaticCache)
    known.Cache.__init__(own, layers=layers)
    if not caches.cross_layers:
        return own
    cross = copy.copy(caches.whole.cross_attention_cache)
    cross.layers = [*map(copy.copy, caches.cross_layers)]
    for at, layer in enumerate(cross.layers, len(lengths)):
        layer.keys, layer.values = tensors[2 * at : 2 * at + 2]
    return known.EncoderDecoderCache(own, cross)
