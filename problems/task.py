"""The one internal kind of problem. Every format is loaded as a `Task`, inside a judge or a runner."""

import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch

from .bundles import entry_of, files_in, is_bundle
from .spec import RngContract, Tolerance

Model = Callable[..., Any]


class Inputs(NamedTuple):
    """The arguments of one call: tensors and plain values, in tuples, lists, dicts and objects."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Case:
    """One configuration of a problem. Every case is checked."""

    name: str
    inputs: dict[str, Any] = field(default_factory=dict)
    """What `make_inputs` needs. It stays in the judge."""
    init: dict[str, Any] = field(default_factory=dict)
    """What the models' constructors need, as JSON values. Cases with equal `init` share their models."""
    weight: float = 1.0
    """Its share in the overall speed-up. A case of weight 0 is not timed."""

    @classmethod
    def of_inputs(cls, inputs: dict[str, Any], weight: float) -> "Case":
        name = ", ".join(f"{key}={value}" for key, value in inputs.items()) or "default"
        return cls(name, inputs, weight=weight)


class Task(ABC):
    """The caller seeds torch's generators before each `build_*` and `make_inputs`, and calls under `no_grad`."""

    cases: list[Case]
    rng: RngContract = "stream"
    tolerances: Mapping[str, Tolerance] = {}
    allow_tf32: bool | None = None
    allow_reused_outputs: bool = False
    ranking: Literal["geom", "mean"] = "geom"
    """How the times of several cases become one."""
    random_rounds: int = 0
    """How many times `random_case` is drawn from for each attempt."""
    vector_for_scalar: bool = False
    """Shape [1] may stand for a scalar, as the format's own checker allows."""
    checker: Callable[[Inputs, Any], str | None] | None = None
    """Decides in place of the comparison. It gets untouched inputs and the output, and returns what is wrong."""
    has_gradients: bool = False
    """Whether a call is a forward and a backward pass."""
    index_names: Sequence[str] = ()
    """The settings of its modules that only number them, such as `layer_idx`."""

    @abstractmethod
    def build_reference(self, case: Case, device: torch.device) -> Model:
        """The reference, on `device`. An `nn.Module` must survive `copy.deepcopy`, for the fp64 run."""

    def load_candidate(self, source: str, folder: Path) -> ModuleType:
        """Its other files are put in `folder`, where it can import and build them."""
        if is_bundle(source):
            for name, text in files_in(source).items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(text, encoding="utf-8")
            sys.path.insert(0, str(folder))
        return self.import_candidate(entry_of(source), folder)

    @abstractmethod
    def import_candidate(self, source: str, folder: Path) -> ModuleType:
        """Write the candidate to a file named `candidate.*` or `submission.*` in `folder`, and run it.

        Raises `InvalidCandidate` if it lacks what the problem calls.
        """

    @abstractmethod
    def build_candidate(self, module: ModuleType, case: Case, device: torch.device) -> Model:
        """The candidate, on `device`, called exactly as the reference is."""

    @abstractmethod
    def make_inputs(self, case: Case, device: torch.device) -> Inputs:
        """New inputs on `device`, fully determined by the state of torch's generators."""

    def make_many_inputs(self, case: Case, device: torch.device, count: int) -> list[Inputs]:
        """Timing needs hundreds at once. A task may have a quicker way."""
        return [self.make_inputs(case, device) for _ in range(count)]

    def users_module(self, reference: Model) -> Model:
        """What a user would accelerate, where the reference wraps that."""
        return reference

    def users_arguments(self, inputs: Inputs) -> Inputs:
        """What a user would call it with."""
        return inputs

    def random_case(self, rng: random.Random) -> Case:
        """A random shape to check, for a task whose `random_rounds` is not 0."""
        raise NotImplementedError
