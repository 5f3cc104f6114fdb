"""Makes one step with a growing KV cache into one with a static cache, which a CUDA graph can replay.

The caller's keys and values are copied into fixed buffers before each step, and new tensors are copied out after it. So
the buffers belong to no conversation, and the caller may read, crop, reorder or copy their cache as before. A growing
cache copies itself in each step anyway.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch

from . import transformers_adapter as adapter
from .fixed_states import FixedStates
from .generators import at_states, torch_generators
from .tensors.tree import tensors as tensors_by_path

SMALLEST_CAPACITY = 256
MOST_SLOTS = 16
MOST_BYTES = 2**31
"""For all slots but the one in use."""
_LARGE_COPY = 2**22
_TRIALS = 3
"""A rounding error can flip the choice of an expert, so one step that disagrees does not condemn a slot."""
_TOLERANCES = {torch.bfloat16: 0.12, torch.float16: 0.03}
_WIDE_TOLERANCE = 0.01
"""Of a whole output, as a root mean square. They catch a model that takes the capacity for the length."""
_POISON = 1e12
"""A value that shows in the output even if its share of the attention is tiny."""


class DecodingStep(NamedTuple):
    """A call that adds one token to a cache that already holds some."""

    named: dict[str, Any]
    cache_name: str
    mask_name: str
    caches: adapter.GrowingCaches

    @property
    def length(self) -> int:
        """Before the step."""
        return self.caches.length

    @property
    def device(self) -> torch.device:
        return _first_tensor(self.caches).device

    def following(self, named: dict[str, Any]) -> "DecodingStep":
        """`named` are like its arguments, for one token more."""
        return self._replace(named=named, caches=self.caches._replace(length=self.length + bool(self.caches.layers)))


def find_step(named: dict[str, Any]) -> DecodingStep | None:
    """None for any other call."""
    name = adapter.cache_name_in(named)
    caches = None if name is None or torch.is_grad_enabled() else adapter.growing_caches(named[name])
    if name is None or caches is None or named.get("use_cache") is False or named.get("output_attentions"):
        return None
    prefix = "decoder_" if caches.cross_layers else ""
    tokens = next(
        (named[x] for x in (f"{prefix}input_ids", f"{prefix}inputs_embeds") if named.get(x) is not None), None
    )
    batch, mask = len(_first_tensor(caches)), named.get(f"{prefix}attention_mask")
    if not isinstance(tokens, torch.Tensor) or tokens.shape[:2] != (batch, 1):
        return None
    shape = getattr(mask, "shape", ())
    if mask is not None and (shape[:-1] != (batch,) or (caches.layers and shape[1:] != (caches.length + 1,))):
        return None
    if len({*map(torch.Tensor.get_device, caches.tensors + caches.states.tensors)}) > 1:
        return None
    return DecodingStep(named, name, f"{prefix}attention_mask", caches)


def _first_tensor(caches: adapter.GrowingCaches) -> torch.Tensor:
    """It has a row for each sequence, and the model's dtype."""
    return (caches.tensors or caches.states.tensors)[0]


@dataclass
class _Buffer:
    """Holds all keys and values of one shape, so that one launch copies them."""

    places: list[int]
    """Theirs among the cache's tensors."""
    stacked: torch.Tensor
    used: range = range(0)
    """The tokens that are not zeros."""


class CacheSlot:
    """A static cache for one batch size and capacity."""

    def __init__(self, step: DecodingStep, kinds: Sequence[Any], capacity: int) -> None:
        self.buffers, self.own_count, tensors, fixed = [], 2 * len(step.caches.layers), step.caches.tensors, {}
        for kind in dict.fromkeys(kinds):
            places = [at for at, other in enumerate(kinds) if other == kind]
            batch, heads, length, size = (like := tensors[places[0]]).shape
            stacked = like.new_zeros(
                len(places), batch, heads, capacity if places[0] < self.own_count else length, size
            )
            self.buffers.append(_Buffer(places, stacked))
            # Each gets a storage of its own over that memory. torch.compile cannot cope with writes to views of one.
            fixed |= {at: torch.from_dlpack(part) for at, part in zip(places, stacked, strict=True)}
        self.lengths = torch.zeros(len(step.caches.layers), 2, dtype=torch.int64, device=step.device)  # Aligned.
        self.mask = torch.zeros(len(_first_tensor(step.caches)), capacity, dtype=torch.bool, device=step.device)
        lengths = [torch.from_dlpack(row[0]) for row in self.lengths]
        self._states, ordered = FixedStates(step.caches.states.tensors), [fixed[at] for at in range(len(tensors))]
        self.cache = adapter.static_cache(step.caches, ordered, lengths, self._states.tensors)
        self._windows = {*filter(None, step.caches.windows)}
        self._trials, self._checked_windows = Counter[int](), -1
        self.byte_count = sum(each.stacked.nbytes for each in self.buffers) + self._states.byte_count
        self.on_vacate: Callable[[], None] | None = None
        """Set while a cache stays in it between steps."""

    def vacate(self) -> None:
        if self.on_vacate:
            self.on_vacate()

    def is_checked_for(self, step: DecodingStep) -> bool:
        """A step that has agreed says nothing of a window that was not yet full."""
        return self._full_windows(step) <= self._checked_windows

    def call(self, step: DecodingStep, forward: Callable[..., Any], *, is_filled: bool = False) -> Any:
        """It changes nothing of the caller's. If it `is_filled`, its last call was the step before this one."""
        if is_filled:
            self._states.back_up()
        else:
            self._fill(step)
        return forward(**self._arguments(step))

    def try_beside(self, step: DecodingStep, forward: Callable[..., Any], plain: Callable[..., Any]) -> Any:
        """Returns what `plain` gives on the caller's cache, and notes whether `forward` gave the same on this one."""
        got, full, own = None, self._full_windows(step), step.named[step.cache_name]
        if self._trials[full] < _TRIALS:
            self._trials[full] += 1
            with suppress(Exception), at_states(torch_generators(step.device.index)):
                self._fill(step)
                arguments = self._arguments(step)
                self._poison_dropped(step)
                got = tensors_by_path(forward(**arguments), outside=(id(self.cache),))
        output = plain(**step.named)
        wanted, dtype = tensors_by_path(output, outside=(id(own),)), _first_tensor(step.caches).dtype
        if got is not None and _agree(got, wanted, dtype) and self._has_states_of(step, dtype):
            self._checked_windows = full
        return output

    def _has_states_of(self, step: DecodingStep, dtype: torch.dtype) -> bool:
        """After that step on both caches. A model that replaces a state, or changes a setting, cannot be followed."""
        if not (before := step.caches.states).kind:
            return True
        ours, theirs = (adapter.recurrent_states(each.layers) for each in (self.cache, step.caches.whole))
        are_in_place = [*map(id, ours.tensors + theirs.tensors)] == [*map(id, self._states.tensors + before.tensors)]
        got, wanted = (tensors_by_path(each.tensors) for each in (ours, theirs))
        return are_in_place and theirs.kind == before.kind and _agree(got, wanted, dtype)

    def _full_windows(self, step: DecodingStep) -> int:
        return sum(window <= step.length for window in self._windows)

    def _poison_dropped(self, step: DecodingStep) -> None:
        """Some models leave their window to the growing cache, and do not mask the tokens that it has dropped."""
        for buffer in (each for each in self.buffers if each.used.start):
            dropped, buffer.used = buffer.used.start, range(buffer.used.stop)
            for values in (part for at, part in zip(buffer.places, buffer.stacked, strict=True) if at % 2):
                values[:, :, :dropped] = min(_POISON, torch.finfo(values.dtype).max / 2)
            self.mask[0, dropped - 1] |= ~self.mask[:, dropped - 1].any()  # Or padding would hide it in every row.

    def _arguments(self, step: DecodingStep) -> dict[str, Any]:
        end, mask = step.length + 1, step.named.get(step.mask_name)
        for buffer in (each for each in self.buffers if each.places[0] < self.own_count):
            buffer.used = range(buffer.used.start, end)
        self.lengths.fill_(step.length)
        mask = mask if mask is None or self.buffers else mask[:, -1:]  # A recurrence has already met the rest.
        self.mask.narrow(1, 0, end).fill_(True) if mask is None else self.mask.narrow(1, 0, end).copy_(mask)
        others = {name: _own_tensor(value) for name, value in step.named.items() if name != step.mask_name}
        return others | {step.cache_name: self.cache, step.mask_name: self.mask}

    def _fill(self, step: DecodingStep) -> None:
        end = step.length + 1
        self._states.fill(step.caches.states.tensors)
        if (last_end := max((each.used.stop for each in self.buffers), default=0)) > end:
            self.mask[:, end:last_end] = False
        for buffer in self.buffers:
            given = _stacked([step.caches.tensors[at] for at in buffer.places])
            if buffer.places[0] >= self.own_count:
                buffer.stacked.copy_(given)
                continue
            # A mask hides the rest, but would not hide another conversation's NaN.
            start = step.length - given.shape[-2]
            for left in filter(None, (range(buffer.used.start, start), range(end, buffer.used.stop))):
                buffer.stacked.narrow(-2, left.start, len(left)).zero_()
            buffer.used = range(start, end)
            _in_words(buffer.stacked.narrow(-2, start, given.shape[-2])).copy_(_in_words(given))

    def hand_back(self, step: DecodingStep, is_ahead: bool = False) -> None:
        """If it `is_ahead`, its last call was the step after this one."""
        self._states.hand_back(step.caches.states.tensors, from_backup=is_ahead)
        layers, end, new = step.caches.layers, step.length + 1, {}
        for buffer in (each for each in self.buffers if each.places[0] < self.own_count):
            start = end - adapter.kept_length(step.caches.windows[buffer.places[0] // 2], end)
            used = buffer.stacked.narrow(-2, start, end - start)
            kept = _in_words(used).clone(memory_format=torch.contiguous_format).view(used.dtype)
            new |= zip(buffer.places, kept.unbind(), strict=True)
        for at, layer in enumerate(layers):
            adapter.set_contents(layer, new[2 * at], new[2 * at + 1], end)


class CachePool:
    """The slots of one module. Its steps must take turns."""

    def __init__(self) -> None:
        self._slots: dict[Any, CacheSlot] = {}

    @property
    def byte_count(self) -> int:
        return sum(slot.byte_count for slot in self._slots.values())

    def decode(self, step: DecodingStep, forward: Callable[..., Any], plain: Callable[..., Any] | None = None) -> Any:
        """Calls `forward` with a static cache, and leaves the caller's cache as the plain call would.

        If there is a `plain` function, it answers until a step in that slot has agreed with it.
        """
        (slot := self.slot_for(step)).vacate()
        if plain is not None and not slot.is_checked_for(step):
            return slot.try_beside(step, forward, plain)
        output = slot.call(step, forward)
        slot.hand_back(step)
        return with_cache(output, slot.cache, step.named[step.cache_name])

    def slot_for(self, step: DecodingStep) -> CacheSlot:
        capacity = max(1 << step.length.bit_length(), SMALLEST_CAPACITY) if step.caches.layers else 1
        key = (capacity, step.device, step.caches.states.kind, *(kinds := _kinds(step.caches)))
        if (slot := self._slots.pop(key, None)) is None:
            while len(self._slots) >= MOST_SLOTS or self.byte_count > MOST_BYTES:
                del self._slots[next(iter(self._slots))]
            with torch.inference_mode(False):
                slot = CacheSlot(step, kinds, capacity)
        self._slots[key] = slot
        return slot


def _in_words(tensor: torch.Tensor) -> torch.Tensor:
    """A GPU copies a strided tensor element by element, so a large one goes faster as fewer, wider elements."""
    is_wide = tensor.shape[-1] * tensor.element_size() % 8 == 0 and tensor.nbytes > _LARGE_COPY
    return tensor.view(torch.int64) if is_wide else tensor


def _own_tensor(value: Any) -> Any:
    """A token that is cut from a longer text has that text's strides. Each would be compiled and captured anew."""
    is_view = type(value) is torch.Tensor and value.dim() > 1 and value.stride(0) != value.shape[1:].numel()
    return value.clone(memory_format=torch.contiguous_format) if is_view else value


def _kinds(caches: adapter.GrowingCaches) -> list[Any]:
    """Tensors of one kind have one shape in every step."""
    limits = [x for x in caches.windows for _ in "kv"]
    limits += [(shape[-2],) for shape in caches.shapes[len(limits) :]]
    sizes, dtypes = map(itemgetter(0, 1, 3), caches.shapes), map(attrgetter("dtype"), caches.tensors)
    return [*zip(sizes, dtypes, limits, strict=True)]


def _stacked(tensors: list[torch.Tensor]) -> torch.Tensor:
    """With no copy, if they still lie as the last step handed them back."""
    first, storage = tensors[0], tensors[0].untyped_storage()
    start, end = first.data_ptr(), first.data_ptr() + len(tensors) * first.nbytes
    is_in_a_row = first.nbytes and [*map(torch.Tensor.data_ptr, tensors)] == [*range(start, end, first.nbytes)]
    is_alike = is_in_a_row and not start % 8 and all(map(torch.Tensor.is_contiguous, tensors))
    if is_alike and end <= storage.data_ptr() + storage.nbytes():
        return first.as_strided((len(tensors), *first.shape), (first.numel(), *first.stride()))
    return torch.stack(tensors).contiguous()


def _agree(got: dict[str, torch.Tensor], wanted: dict[str, torch.Tensor], dtype: torch.dtype) -> bool:
    if {path: each.shape for path, each in got.items()} != {path: each.shape for path, each in wanted.items()}:
        return False
    pairs = ([side[path].float().nan_to_num(1e4, 1e4, -1e4) for side in (got, wanted)] for path in got)
    return all((one - other).norm() <= _TOLERANCES.get(dtype, _WIDE_TOLERANCE) * other.norm() for one, other in pairs)


def with_cache(output: Any, old: Any, new: Any) -> Any:
    """The output, with the `new` cache wherever it has the `old`."""
    if output is old:
        return new
    if type(output) in (tuple, list):
        return type(output)(with_cache(item, old, new) for item in output)
    if isinstance(output, dict):
        for key, item in [*output.items()]:
            if (changed := with_cache(item, old, new)) is not item:
                output[key] = changed
    return output
