"""The judge's own copy of the reference, kept in the same state as one runner's model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ...problems.compare.native import NativeResult
from ...problems.compare.oracle import Oracle
from ...problems.task import Case
from ...problems.tensors.seeds import GeneratorState, generator_state, seed_all
from ...runtime.tensors.compare import Bound
from .calls import Call
from .context import AttemptContext


@dataclass
class CaseMemory:
    """What earlier calls of one case showed."""

    output_bytes: int = 0
    written: set[str] = field(default_factory=set)
    bounds: dict[str, Bound] = field(default_factory=dict)
    median_bounds: dict[str, Bound | None] = field(default_factory=dict)
    ranked_dims: set[int] = field(default_factory=set)
    """Counted from the end, the dimensions along which the reference sorts or picks."""
    draws: bool = False
    reads_mode: bool = False
    """Whether the reference asked a module whether it is training."""
    calls_in_fp64: int = 0
    right_calls: int = 0
    seconds: float = 0.0
    """Of the last call."""


class Reference:
    case: Case
    oracle: Oracle

    def __init__(self, context: AttemptContext, *, stateful: bool) -> None:
        self.context = context
        self.stateful = stateful
        self.had_default_tf32 = False
        self._memories: dict[str, CaseMemory] = {}

    @property
    def memory(self) -> CaseMemory:
        return self._memories.setdefault(self.case.name, CaseMemory())

    def run(self, call: Call) -> NativeResult:
        with self.context.problem_code(), _noting_mode_reads(self.memory):
            native = self.oracle.run_native(call.inputs, call.seed)
        if native.tf32 and self.context.task.allow_tf32 is None:
            self.had_default_tf32 |= any(x.dtype == torch.float32 for x in native.tensors.values())
        return native

    def has_drawn(self, call: Call, native: NativeResult) -> bool:
        return native.state != self.seeded_state(call)

    def seeded_state(self, call: Call) -> GeneratorState:
        seed_all(call.seed, self.context.device)
        return generator_state(self.context.device)


@contextmanager
def _noting_mode_reads(memory: CaseMemory) -> Iterator[None]:
    def read(module: torch.nn.Module) -> bool:
        memory.reads_mode = True
        return vars(module).get("training", True)

    # A property of the class comes before the instance's own attribute.
    torch.nn.Module.training = property(read, lambda module, value: vars(module).update(training=value))  # pyright: ignore
    try:
        yield
    finally:
        del torch.nn.Module.training
