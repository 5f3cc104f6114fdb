"""What a run's calls of the model returned, and what the run itself did.

One process can follow another's transcript: each call then hands `run` the other's outputs in place of its own. So
every later call gets the same inputs on both sides, and one flipped token does not change all that comes after it.
"""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from kernelloop.errors import ProblemError

from ...runtime.stand_in import StandIn
from ...runtime.tensors.kinds import comparable, is_strided
from ...runtime.tensors.tree import flatten, objects_among, text_of, with_parts, with_paths
from .backward import BACKWARD, BackwardPass, Followed, around_backward

Outputs = dict[str, Any]
"""By path: tensors, and a digest of the text of every other leaf."""
Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Gets a `forward` and its arguments, and makes the call."""

RESULT = "run"
_MOST_BYTES = 2**34


class Returned(NamedTuple):
    caller: str
    """Such as `model` or `model.encoder`, `BACKWARD` for gradients, or `RESULT` for what the run returned."""
    outputs: Outputs


Transcript = list[Returned]


class Diverged(BaseException):
    """A transcript cannot be followed any further. No `except Exception` in a workload catches this."""


@dataclass
class _Recording:
    around: Around | None
    replace: Callable[[int, Returned], Outputs] | None
    calls: list[tuple[str, list[Any]]] = field(default_factory=list)
    byte_count: int = 0
    is_in_backward: bool = False
    """Not by thread: on a GPU, autograd has threads of its own."""


class Transcriber:
    """Stands at the `forward` of the modules that a workload calls."""

    def __init__(self, model: torch.nn.Module, entries: Iterable[str]) -> None:
        self._model = model
        self._recording: _Recording | None = None
        self._inside = threading.local()
        self._taps = [_Tap(model.get_submodule(path), self, f"model.{path}".rstrip(".")).install() for path in entries]

    def remove(self) -> None:
        while self._taps:
            self._taps.pop().remove()

    @contextmanager
    def recording(
        self, around: Around | None = None, replace: Callable[[int, Returned], Outputs] | None = None
    ) -> Iterator[list[tuple[str, list[Any]]]]:
        """Gives the calls so far, for `transcript_of`. `replace` gives the outputs to go on with."""
        self._recording = recording = _Recording(around, replace)
        try:
            with around_backward(self._model, self._backward):
                yield recording.calls
        finally:
            self._recording = None

    def call(self, caller: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (recording := self._recording) is None or self._is_nested():
            return forward(*args, **kwargs)
        self._inside.is_set, recording.is_in_backward = True, caller == BACKWARD
        try:
            output = recording.around(forward, args, kwargs) if recording.around else forward(*args, **kwargs)
        finally:
            self._inside.is_set = recording.is_in_backward = False
        # A cache that was passed in is each side's own. A fault in it shows in the later calls.
        parts = flatten(output, outside=(*map(id, objects_among(args, kwargs)),))
        kept = [part.detach().clone() if isinstance(part, torch.Tensor) else part for part in parts]
        recording.calls.append((caller, kept))
        recording.byte_count += sum(x.numel() * x.element_size() for x in kept if isinstance(x, torch.Tensor))
        if recording.byte_count > _MOST_BYTES:
            raise ProblemError("The model returns over 16 GiB in one run, and all of it is checked. Make run shorter.")
        if recording.replace is None:
            return output
        others = recording.replace(len(recording.calls) - 1, Returned(caller, outputs_of(kept)))
        new = (_like(x, others[path]) if torch.is_tensor(x) else x for path, x in with_paths(parts, "output"))
        return with_parts(output, new)

    def _backward(self, own: BackwardPass, args: Any, kwargs: Any) -> Any:
        """Each side goes on with the same gradients, so that both make the same step."""
        if self._is_nested():
            return own.function(*args, **kwargs)
        return own.finish(self.call(BACKWARD, own, args, kwargs))

    def _is_nested(self) -> bool:
        if torch._C._are_functorch_transforms_active():  # Such as `vmap`. Tensors then have no values of their own.
            return True
        return getattr(self._inside, "is_set", False) or bool(self._recording and self._recording.is_in_backward)


class _Tap(StandIn):
    def __init__(self, module: torch.nn.Module, transcriber: Transcriber, name: str) -> None:
        super().__init__(module, None)
        self._transcriber, self.name = transcriber, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.reference(*args, **kwargs)
        return self._transcriber.call(self.name, self.reference, args, kwargs)


def transcript_of(calls: list[tuple[str, list[Any]]], result: Any) -> Transcript:
    returned = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in flatten(result)]
    return [Returned(caller, outputs_of(parts)) for caller, parts in (*calls, (RESULT, returned))]


def outputs_of(parts: list[Any]) -> Outputs:
    """Numbers and arrays count as tensors."""
    found = {}
    for path, leaf in with_paths(parts, "output"):
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc":
            leaf = torch.from_numpy(np.array(leaf, dtype=np.int64 if leaf.dtype.kind == "u" else None))
        elif isinstance(leaf, int | float) and abs(leaf) < 2**63:
            leaf = torch.tensor(leaf, device="cpu")
        if isinstance(leaf, torch.Tensor):
            found[path] = torch.view_as_real(dense) if (dense := comparable(leaf)).is_complex() else dense
        elif type(leaf) is not tuple:
            found[path] = hashlib.sha256(text_of(leaf).encode(errors="replace")).hexdigest()
    return found


def _like(own: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """The other's values in its own layout. The truth's outputs are wider than those that `run` must get."""
    if own.is_sparse and not own.requires_grad:  # Such as an embedding's gradient.
        return other.to(own.device).sparse_mask(own.coalesce().to(other.dtype))
    if not is_strided(own) or own.dtype == torch.float4_e2m1fn_x2:
        return own
    other = torch.view_as_complex(other) if own.is_complex() else other
    like = torch.empty_like(own, dtype=other.dtype).copy_(other)
    followed: Any = Followed.apply(own, like) if own.requires_grad else like
    return followed
