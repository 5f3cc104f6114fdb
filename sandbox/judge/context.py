"""What all stages of one attempt share: the problem, the secret seeds and the warnings."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from itertools import count

import torch

from ...problems.compare.oracle import Oracle, Rules
from ...problems.task import Case, Model, Task
from ...problems.tensors.contents import byte_count, model_state
from ...problems.tensors.seeds import derive_seed, seed_all
from ..ipc.messages import JudgeRequest, OtherConstants
from ..runtime.torch_setup import build_with
from ..verdict import Notice
from .calls import Call, RunnerCalls
from .faults import problem_code
from .runners import WorkerChannel


class AttemptContext:
    def __init__(self, request: JudgeRequest, task: Task, device: torch.device, worker: WorkerChannel) -> None:
        self.request = request
        self.task = task
        self.device = device
        self.worker = worker
        self.calls = RunnerCalls(request, device)
        self.warnings: dict[str, Notice] = {}
        self.weight_seed = derive_seed(request.secret, "weights")
        self._counters: dict[str, Iterator[int]] = {}
        self._pristine: tuple[object, Model] | None = None

    def warn(self, code: str, message: str) -> None:
        self.warnings.setdefault(code, Notice(code=code, message=message))

    def problem_code(self) -> AbstractContextManager[None]:
        return problem_code(self.request.staged.folder)

    def next_seed(self, purpose: str) -> int:
        """Each purpose has its own sequence, so that a replay gets the same checks however the timing went."""
        return derive_seed(self.request.secret, purpose, next(self._counters.setdefault(purpose, count())))

    def new_call(self, case: Case, purpose: str) -> Call:
        return self.new_calls(case, purpose, 1)[0]

    def new_calls(self, case: Case, purpose: str, number: int) -> list[Call]:
        self.worker.send_heartbeat()
        self.worker.access.make_room()
        seed_all(self.next_seed(f"{purpose} inputs"), self.device)
        with self.problem_code(), torch.no_grad():
            drawn = self.task.make_many_inputs(case, self.device, number)
        self.worker.access.make_room(lambda: byte_count(drawn[0]))
        return [Call(inputs, self.next_seed(f"{purpose} call")) for inputs in drawn]

    def new_oracle(self, case: Case, *, stateful: bool = False, constants: OtherConstants | None = None) -> Oracle:
        tolerances = {**self.task.tolerances, **self.request.options.tolerances}
        rules = Rules(tolerances, self.task.allow_tf32, self.request.memory_bytes)
        pristine = self.pristine_reference(case, constants)
        self.worker.access.make_room(lambda: byte_count(model_state(pristine)))
        with suppress(TypeError, RuntimeError, copy.Error):
            return Oracle(copy.deepcopy(pristine), self.device, rules, pristine if stateful else None)
        return Oracle(self._build_reference(case, constants), self.device, rules, pristine if stateful else None)

    def pristine_reference(self, case: Case, constants: OtherConstants | None) -> Model:
        """It is copied, and never called."""
        if self._pristine is None or self._pristine[0] != (case.init, constants):
            self._pristine = None
            self._pristine = ((case.init, constants), self._build_reference(case, constants))
        return self._pristine[1]

    def _build_reference(self, case: Case, constants: OtherConstants | None) -> Model:
        def build() -> Model:
            seed_all(self.weight_seed, self.device)
            with self.problem_code():
                return build_with(constants, lambda: self.task.build_reference(case, self.device))

        return self.worker.access.in_background(build)
