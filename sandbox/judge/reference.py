"""The judge's own copy of the reference, kept in the same state as one runner's model."""

from dataclasses import dataclass, field

from ...problems.compare.bounds import Bound
from ...problems.compare.native import NativeResult
from ...problems.compare.oracle import Oracle
from ...problems.task import Case
from ...problems.tensors.seeds import GeneratorState, generator_state, seed_all
from .calls import Call
from .context import AttemptContext


@dataclass
class CaseMemory:
    """What earlier calls of one case showed."""

    output_bytes: int = 0
    written: set[str] = field(default_factory=set)
    bounds: dict[str, Bound] = field(default_factory=dict)
    ranked_dims: set[int] = field(default_factory=set)
    """Counted from the end, the dimensions along which the reference sorts or picks."""
    draws: bool = False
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
        self._memories: dict[str, CaseMemory] = {}

    @property
    def memory(self) -> CaseMemory:
        return self._memories.setdefault(self.case.name, CaseMemory())

    def run(self, call: Call) -> NativeResult:
        with self.context.problem_code():
            return self.oracle.run_native(call.inputs, call.seed)

    def seeded_state(self, call: Call) -> GeneratorState:
        seed_all(call.seed, self.context.device)
        return generator_state(self.context.device)
