"""Where a workload's time goes. Stored as JSON, so fields are added and never renamed."""

import math
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from kernelloop.record import Record

from ...ops.matching.records import NearMiss, OperatorMatch
from ...sandbox.verdict import Environment

Limiter = Literal["launching", "memory", "arithmetic", "the host"]
"""`the host` is Python, or waiting, that calls none of torch's operators, or lies outside the model."""


class WorkloadTarget(Record):
    """The instances of one class of module."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    name: Annotated[str, Field(pattern=r"^\w{1,200}$")]
    class_name: str = Field(validation_alias="class", serialization_alias="class")
    instances: int
    calls: int
    """In one run."""
    share: float
    """Of a run's time, from 0 to 1, with the modules inside it."""
    most_gain: float
    """For the whole run, if these calls took only the time to move their bytes or do their arithmetic."""
    inside: list[str] = []
    """The targets that hold all its instances."""
    share_inside: dict[str, float] = {}
    """By other target: the part of `share` that lies in its calls."""
    is_stack: bool = False
    """It is a whole model made of blocks, or a row of like layers. `optimize` works on what is inside instead."""
    is_recordable: bool = True
    """False for one whose problem is not to be written: it was not asked for, or it is a large stack."""
    operators: list[str] = []
    """Those of the kernel library that a starter for it would use."""
    structures: list[str] = []
    """Digests of what its calls compute, by which a kernel for it is remembered."""
    problem: str = ""
    """A folder or an id, for `check` and `optimize`."""


class TrainingProfile(Record):
    forward: float
    """A share of a run's time, as the next two."""
    backward: float
    optimizer: float
    peak_bytes: int
    memory: dict[str, int]
    """The bytes of the largest holders. Activations are those that are saved for the backward pass."""


class WorkloadProfile(Record):
    seconds: float
    """Of one run."""
    operators: int
    """How many of torch's one run calls."""
    bound_by: Limiter
    outside_model: float = 0.0
    """The share of a run's time that lies in no call of a module. No plan makes it shorter."""
    training: TrainingProfile | None = None
    targets: list[WorkloadTarget]
    """By falling share. Those under 1% are left out."""
    matches: list[OperatorMatch] = []
    """What the kernel library recognises in the modules of one run."""
    near_misses: list[NearMiss] = []
    notes: list[str] = []
    environment: Environment | None = None

    def nested(self) -> list[tuple[int, WorkloadTarget]]:
        """Each target below the innermost one that holds all its instances, with its depth."""
        depths = {target.name: len(target.inside) for target in self.targets}
        parents = {
            x.name: max(
                (y for y in x.inside if depths.get(y, math.inf) < len(x.inside)), key=depths.__getitem__, default=""
            )
            for x in self.targets
        }

        def below(parent: str, depth: int) -> list[tuple[int, WorkloadTarget]]:
            children = [target for target in self.targets if parents[target.name] == parent]
            return [row for child in children for row in [(depth, child), *below(child.name, depth + 1)]]

        return below("", 0)
