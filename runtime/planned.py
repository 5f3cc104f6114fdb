"""The outermost stand-in of a plan: decides which calls reach its compiled code and its other parts."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .channels_last import with_channels_last
from .chunked_loss import loss_and_gradient
from .compiled import CompiledForward
from .fixed_caches import CachePool, DecodingStep, find_step
from .graphs import GraphedForward
from .guards.forms import call_form, form_key, named_arguments, positional_names
from .guards.hooks import foreign_code_in
from .guards.matching import FOREIGN_CODE, Refusal, is_traced, match_entry, match_form, warn_once
from .guards.snapshot import Snapshot
from .loss_head import LossHead
from .manifest import EntryManifest
from .prompts import GraphedPrompts, find_prompt
from .resident_cache import ResidentCache
from .stand_in import StandIn
from .turns import LOCK, in_turn


class Parts(NamedTuple):
    """What lies beneath it."""

    compiled: CompiledForward | None
    loss_head: LossHead | None
    prompts: GraphedPrompts | None
    fixes_caches: bool
    channels_last: bool


class _Known(NamedTuple):
    """About the module. It is thrown away when the module changes."""

    snapshot: Snapshot
    parameters: list[torch.nn.Parameter]
    weights: list[Any]
    refusal: Refusal | None
    forms: dict[Any, Refusal | None]


class _Admitted(NamedTuple):
    """A call of a verified form."""

    key: Any
    snapshot: Snapshot


class PlannedForward(StandIn):
    """Serves the verified forms of call of a verified module, at any size."""

    def __init__(
        self, model: torch.nn.Module, package: Path, entry: EntryManifest, parts: Parts, graphs: GraphedForward | None
    ) -> None:
        super().__init__(model, package)
        self.entry, self._graphs = entry, graphs
        self._compiled, self._loss_head, self._prompts, self._fixes_caches, self._channels_last = parts
        self._start()

    def _start(self) -> None:
        self.kernel_calls = 0
        self.reference_calls: Counter[str] = Counter()
        self._known: _Known | None = None
        self._names: list[str] | None = None
        self._without_loss: set[Any] = set()
        self.pool = CachePool()
        self._residents: dict[int, ResidentCache] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": None, "pool": None, "_residents": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_removed or torch.compiler.is_dynamo_compiling():
            return self.reference(*args, **kwargs)
        if self._residents and (output := self._prepared_output(kwargs)) is not None:
            return output
        if torch.compiler.is_compiling():  # Also while another thread compiles, so a resident cache comes first.
            return self.reference(*args, **kwargs)
        self._names = self._names or positional_names(self.__signature__)
        named = named_arguments(self._names, args, kwargs)
        is_named = len(args) <= len(self._names)
        step = find_step(named) if self._fixes_caches and is_named else None
        prompt = find_prompt(named) if self._prompts and is_named and not step else None
        if not (step or prompt or self._compiled or self._loss_head or self._channels_last):
            return self.reference(*args, **kwargs)
        with LOCK:
            if isinstance(call := self._admit(named), Refusal):
                self.reference_calls[call.cause] += 1
            else:
                self.kernel_calls += bool(self._compiled or self._loss_head)
        if isinstance(call, Refusal):
            warn_once(call)
            return self._plain(*args, **kwargs)
        with self._announced(call, step):
            if prompt and self._prompts:
                return self._prompts.serve(prompt)
            if step is None and self._channels_last:
                return with_channels_last(self.reference, args, kwargs)
            if step is None:
                return self._with_loss_head(call.key, args, kwargs)
            with LOCK:
                return in_turn(step.device.index, self.pool.decode, step, self.reference, self._plain)

    @contextmanager
    def keeping(self, cache: Any, *, is_returned: bool) -> Iterator[Callable[[dict[str, Any], bool], None]]:
        """For a loop whose cache nothing else can see. It may prepare each step before it calls the model."""
        self._residents[id(cache)] = resident = ResidentCache(cache)
        try:
            yield functools.partial(self._prepare, resident)
        finally:
            with LOCK:
                del self._residents[id(cache)]
                resident.leave(is_needed=is_returned)

    def remove(self) -> None:
        with LOCK:
            for resident in [*self._residents.values()]:
                resident.leave()
            super().remove()

    def _prepare(self, resident: ResidentCache, named: dict[str, Any], may_be_in_vain: bool) -> None:
        """Whatever it cannot do is left to the call itself."""
        with LOCK:
            if self.is_removed or (may_be_in_vain and resident.is_contended):
                return
            if isinstance(call := self._admit(named), Refusal) or (step := resident.next_step(named)) is None:
                return
            if (slot := self.pool.slot_for(step)).is_checked_for(step):
                with self._announced(call, step):
                    in_turn(step.device.index, resident.prepare, step, slot, self.reference)

    def _prepared_output(self, kwargs: dict[str, Any]) -> Any:
        with LOCK:
            resident = next(filter(None, map(self._residents.get, map(id, kwargs.values()))), None)
            output = resident and resident.take(kwargs)
            self.kernel_calls += output is not None and bool(self._compiled)
            return output

    @contextmanager
    def _announced(self, call: _Admitted, step: DecodingStep | None) -> Iterator[None]:
        """Tells the parts beneath about a call."""
        key, snapshot = call
        if self._compiled:
            # With a mask or without, a step is one call of the compiled code.
            self._compiled.form.key = key if step is None else (key[1], *sorted(step.named.keys() - {step.mask_name}))
            self._compiled.form.snapshot = snapshot
        if self._graphs:
            self._graphs.compared.snapshot = snapshot
        try:
            yield
        finally:
            if self._compiled:
                self._compiled.form.key = None
            if self._graphs:
                self._graphs.compared.snapshot = None

    def _plain(self, /, *args: Any, **kwargs: Any) -> Any:
        """A graph that was captured from the compiled code must not answer either."""
        beneath = self._compiled if self._compiled and self._compiled.model is self.model else self
        return beneath.reference(*args, **kwargs)

    def _with_loss_head(self, key: Any, args: Any, kwargs: Any) -> Any:
        if self._loss_head is None or key in self._without_loss:
            return self.reference(*args, **kwargs)
        chunk_function = self._compiled.compiled(loss_and_gradient) if self._compiled else loss_and_gradient
        with self._loss_head.fusing(chunk_function) as call:
            output = self.reference(*args, **kwargs)
        if not call.fused_logits:  # Then to put the logits off only costs time.
            self._without_loss.add(key)
        return output

    def _admit(self, named: dict[str, Any]) -> _Admitted | Refusal:
        if is_traced():
            return Refusal("the call is being traced or transformed")
        if refusal := (known := self._knowledge()).refusal or (self._compiled and self._compiled.failure):
            return refusal
        if (key := form_key(known.parameters, named)) not in known.forms:
            known.forms[key] = match_form(self.entry, call_form(self.model, named))
        return known.forms[key] or _Admitted(key, known.snapshot)

    def _knowledge(self) -> _Known:
        if (known := self._known) and known.snapshot.holds():
            return known
        snapshot, parameters = Snapshot(self.model), [*self.model.parameters()]
        weights = [(each.shape, each.dtype, each.device) for each in snapshot.tensors]
        # A model may replace a buffer in each call, and to describe it again takes long.
        if known and known.weights == weights and known.snapshot.holds_but_for_tensors():
            self._known = known._replace(snapshot=snapshot, parameters=parameters)
        else:
            foreign = foreign_code_in(self.model, self.previous)
            refusal = Refusal(FOREIGN_CODE, foreign) if foreign else match_entry(self.entry, self.model)
            self._known, self.pool = _Known(snapshot, parameters, weights, refusal, {}), CachePool()
        return self._known
