"""What the runtime knows of transformers. It never imports it."""

import copy
import functools
import inspect
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter, itemgetter, methodcaller
from types import FrameType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from .tensors.tree import flatten

_CAPTURING, _CACHES = "transformers.utils.output_capturing", "transformers.cache_utils"
HOOKS_MARK = "_output_capturing_hooks_installed"
"""The first call that collects outputs leaves this on a model. It changes nothing of what the model computes."""
_WINDOW = "sliding_window"
_WITH_KEYS = ("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer")
_WITHOUT_KEYS = ("LinearAttentionLayer", "DummyLayer")
"""These two are the layers of hybrid and recurrent models. Not every version has them."""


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
        asker = sys._getframe(1)
        if asker.f_globals.get("__name__", "").startswith("transformers.") and threading.current_thread() is thread:
            return not _has_no_mask_to_look_at(asker)
        return is_capturing()

    with patch.object(torch.cuda, "is_current_stream_capturing", answer):
        yield


def _has_no_mask_to_look_at(asker: FrameType) -> bool:
    """Older versions make an encoder's mask even then, and torch's fused attention refuses that one's strides."""
    caller = asker.f_back and asker.f_back.f_back
    if caller is None or caller.f_code.co_name != "_ignore_bidirectional_mask_sdpa":
        return False
    return caller.f_locals.get("padding_mask", True) is None


class RecurrentStates(NamedTuple):
    """What the layers of a cache hold beside keys and values. Its size does not grow."""

    tensors: list[torch.Tensor]
    kind: tuple[Any, ...]
    """The layers' classes and settings, and the tensors' shapes and dtypes. Empty if all are attention layers."""


class GrowingCaches(NamedTuple):
    """The parts of a `DynamicCache`, or of an encoder-decoder's two."""

    whole: Any
    layers: list[Any]
    """Those with keys and values. A purely recurrent model has none, and its `length` is 0."""
    cross_layers: list[Any]
    """These hold the encoder's keys and values, which no step changes."""
    length: int
    """A sliding window's layer holds only the last of these tokens."""
    tensors: list[torch.Tensor]
    """Keys and values in turn, of `layers` and then of `cross_layers`."""
    shapes: list[torch.Size]
    windows: list[int | None]
    """One for each of `layers`."""
    states: RecurrentStates


def is_cache(value: Any) -> bool:
    return _CACHES in sys.modules and isinstance(value, sys.modules[_CACHES].Cache)


def cache_name_in(named: dict[str, Any]) -> str | None:
    """Of the first argument that is a cache."""
    return next((name for name, value in named.items() if is_cache(value)), None)


def growing_caches(cache: Any) -> GrowingCaches | None:
    """None unless every class in it is one whose behaviour is known, and all layers hold the same tokens, and some.

    Each step pays for this, so most of its loops run in C.
    """
    known = sys.modules[_CACHES]
    is_pair = type(cache) is known.EncoderDecoderCache
    parts = [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]
    if not all(type(part) is known.DynamicCache and part.layers and not part.offloading for part in parts):
        return None
    own, cross = parts[0].layers, parts[1].layers if is_pair else []
    states = RecurrentStates([], ())
    if any(map(methodcaller("get", "record_past"), map(vars, own + cross))):
        return None
    if others := {*map(type, own + cross)} - {known.DynamicLayer, known.DynamicSlidingWindowLayer}:
        if is_pair or not others <= {getattr(known, name, None) for name in _WITH_KEYS + _WITHOUT_KEYS}:
            return None
        states, own = recurrent_states(own), [x for x in own if type(x).__name__ not in _WITHOUT_KEYS]
    held = [*map(vars, own + cross)]
    tensors = [*chain.from_iterable(map(itemgetter("keys", "values"), held))]
    if {*map(type, tensors + states.tensors)} != {torch.Tensor}:
        return None
    shapes, windows = [*map(attrgetter("shape"), tensors)], [*map(methodcaller("get", _WINDOW), held[: len(own)])]
    if {*map(len, shapes)} - {4} or not all(cache.is_updated.get(at) for at in range(len(cross))):
        return None
    length = own[0].get_seq_length() if own else 0
    counted = map(methodcaller("get", "cumulative_length", length), held)
    for window, count, keys, values in {*zip(windows, counted, shapes[::2], shapes[1::2], strict=False)}:
        if count != length or not keys[-2] == values[-2] == kept_length(window, length):
            return None
    has_begun = length if own else any(any(_state_of(x).get("has_previous_state", {}).values()) for x in cache.layers)
    return GrowingCaches(cache, own, cross, length, tensors, shapes, windows, states) if has_begun else None


def recurrent_states(layers: list[Any]) -> RecurrentStates:
    parts = flatten([*map(_state_of, layers)])
    tensors = [x for x in parts if isinstance(x, torch.Tensor)]
    settings = ((x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for x in parts)
    return RecurrentStates(tensors, (*map(type, layers), *settings))


def _state_of(layer: Any) -> dict[str, Any]:
    """Empty unless it is recurrent."""
    return {name: vars(layer)[name] for name in _state_names()} if "conv_states" in vars(layer) else {}


@functools.cache
def _state_names() -> list[str]:
    return [*vars(sys.modules[_CACHES].LinearAttentionLayer())]


EmptyCache = tuple[int | None, ...]
"""The window of each layer of a `DynamicCache` that holds nothing. One with no layers adds them as they come."""
CacheContents = tuple[dict[str, Any], list[tuple[type, dict[str, Any]]]]
"""The attributes of a cache, and the class and attributes of each layer."""


def empty_cache(cache: Any) -> EmptyCache | None:
    """None unless `new_cache` makes its equal."""
    known = sys.modules[_CACHES]
    if type(cache) is not known.DynamicCache or any(getattr(x, "is_initialized", True) for x in cache.layers):
        return None
    windows = (*(vars(layer).get(_WINDOW) for layer in cache.layers),)
    return windows if _settings_of(cache) == _settings_of_new(windows) else None


def new_cache(windows: EmptyCache, device: torch.device) -> Any:
    """With all its tensors on that device, since a graph cannot copy one there."""
    known = sys.modules[_CACHES]
    layers = [known.DynamicLayer() if x is None else known.DynamicSlidingWindowLayer(x) for x in windows]
    for held in map(vars, layers):
        held |= {x: torch.full_like(y, y.item(), device=device) for x, y in held.items() if torch.is_tensor(y)}
    cache = known.DynamicCache()
    if layers:
        known.Cache.__init__(cache, layers=layers)
    return cache


@functools.lru_cache(maxsize=16)
def _settings_of_new(windows: EmptyCache) -> list[Any]:
    return _settings_of(new_cache(windows, torch.device("cpu")))


def _settings_of(cache: Any) -> list[Any]:
    """The tensors of an empty one only repeat its settings."""
    return [
        (type(each), {x: y for x, y in vars(each).items() if x != "layers" and not torch.is_tensor(y)})
        for each in (cache, *cache.layers)
    ]


def contents_of(cache: Any) -> CacheContents:
    return vars(cache) | {"layers": None}, [(type(layer), {**vars(layer)}) for layer in cache.layers]


def fill_cache(cache: Any, contents: CacheContents) -> None:
    """It is empty, and like the one that the contents came from."""
    vars(cache).update(contents[0], layers=cache.layers)
    for at, (kind, held) in enumerate(contents[1]):
        if at == len(cache.layers) or type(cache.layers[at]) is not kind:
            cache.layers[at : at + 1] = [object.__new__(kind)]
        vars(cache.layers[at]).update(held)


def kept_length(window: int | None, length: int) -> int:
    """How many of so many tokens a growing layer holds."""
    return length if window is None else min(length, window - 1)


def set_contents(layer: Any, keys: torch.Tensor, values: torch.Tensor, length: int) -> None:
    layer.keys, layer.values = keys, values
    if _WINDOW in vars(layer):
        layer.cumulative_length = length


def static_cache(
    caches: GrowingCaches, tensors: Sequence[torch.Tensor], lengths: Sequence[torch.Tensor], states: list[torch.Tensor]
) -> Any:
    """Over these keys and values, in turn for each layer. The model's own mask makes a layer a sliding window."""
    known, static = sys.modules[_CACHES], {}
    for at, (growing, length) in enumerate(zip(caches.layers, lengths, strict=True)):
        keys, values = tensors[2 * at : 2 * at + 2]
        kind = known.LinearAttentionAndStaticFullAttentionLayer if _state_of(growing) else known.StaticLayer
        static[id(growing)] = layer = kind(max_cache_len=keys.shape[-2])
        layer.lazy_initialization(keys[:, :, :0], values[:, :, :0])
        layer.keys, layer.values = keys, values
        layer.cumulative_length = length.view(getattr(layer, "cumulative_length", length).shape)
    given = (caches.whole.self_attention_cache if caches.cross_layers else caches.whole).layers
    layers = [static.get(id(each)) or type(each)() for each in given]
    fixed = dict(zip(map(id, caches.states.tensors), states, strict=True))
    for layer, state in zip(layers, copy.deepcopy([*map(_state_of, given)], fixed), strict=True):
        vars(layer).update(state)
    own = object.__new__(known.StaticCache)
    known.Cache.__init__(own, layers=layers)
    if not caches.cross_layers:
        return own
    cross = copy.copy(caches.whole.cross_attention_cache)
    cross.layers = [*map(copy.copy, caches.cross_layers)]
    for at, layer in enumerate(cross.layers, len(lengths)):
        layer.keys, layer.values = tensors[2 * at : 2 * at + 2]
    return known.EncoderDecoderCache(own, cross)
