"""KernelBench's format, `Model`, `get_inputs` and `get_init_inputs`, with our optional declarations."""

import ast
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from pydantic import ValidationError

from kernelloop.errors import InvalidCandidate, ProblemError

from ....runtime.tensors.tree import clone_tensors, leaves, map_tensors, tensors
from ...rng.own_seeds import SecretSeeds
from ...spec import ProblemSettings, Tolerance
from ...task import Case, Inputs, Model, Task
from ...text import is_native
from ..modules import new_module, own_definitions, run_file
from ..sizes import check_size_names

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class KernelBenchTask(Task):
    def __init__(self, path: Path, settings: ProblemSettings) -> None:
        self.settings = settings
        self.module = self._run_problem(path)
        for name in ("Model", "get_inputs"):
            if not callable(getattr(self.module, name, None)):
                raise ProblemError(f"The problem does not define `{name}`.", "missing_function")
        self._read_declarations(vars(self.module))
        self._inputs_on_cpu = False
        self._cases_without_seeds: set[str] = set()

    def _run_problem(self, path: Path) -> ModuleType:
        return _run_with_sizes(path, self.settings.sizes)

    def _read_declarations(self, declared: dict[str, Any]) -> None:
        self.cases = [self._case(shape) for shape in declared.get("SHAPES") or [{}]]
        self.rng = declared.get("RNG", "stream")
        if self.rng not in ("stream", "distribution"):
            raise ProblemError(f"`RNG` must be 'stream' or 'distribution', not {self.rng!r}.")
        self.allow_tf32 = declared.get("ALLOW_TF32")
        self.allow_reused_outputs = bool(declared.get("ALLOW_REUSED_OUTPUTS"))
        try:
            self.tolerances: dict[str, Tolerance] = dict(  # pyright: ignore[reportIncompatibleVariableOverride]
                ProblemSettings(tolerances=declared.get("TOLERANCES", {})).tolerances.items()
            )
        except ValidationError as error:
            raise ProblemError(f"`TOLERANCES` is not valid: {error.errors()[0]['msg']}.") from None
        if "random_shape" in declared:
            self.random_rounds = declared.get("RANDOM_ROUNDS", 16)
        if check := declared.get("check_output"):
            self.checker = lambda inputs, output: check(inputs.args, output)

    def random_case(self, rng: random.Random) -> Case:
        return self._case(self.module.random_shape(rng) | {"weight": 0})

    def _case(self, shape: dict[str, Any]) -> Case:
        sizes = {key: value for key, value in shape.items() if key != "weight"}
        for key, value in sizes.items():
            if not all(isinstance(leaf, torch.dtype | int | float | str | None) for _, leaf in leaves(value, key)):
                raise ProblemError(f"In a shape, `{key}` is {value!r}. Use numbers, strings, dtypes and lists of them.")
        return Case.of_inputs(sizes, weight=float(shape.get("weight", 1)))

    def build_reference(self, case: Case, device: torch.device) -> Model:
        return self._build(self.module.Model, case, device)

    def import_candidate(self, source: str, folder: Path) -> ModuleType:
        if is_native(source):
            raise InvalidCandidate(
                "This problem takes a Python file, and the candidate is bare CUDA or C++. Build it with "
                f"`load_inline` and call it from a class `{self.settings.candidate_class}`.",
                "wrong_format",
            )
        module = self._run_candidate(source, folder)
        self._require_class(module)
        return module

    def _run_candidate(self, source: str, folder: Path) -> ModuleType:
        """KernelBench runs a candidate in the problem's namespace, so it may use the problem's globals."""
        path = folder / "candidate.py"
        path.write_text(source, encoding="utf-8")
        name = self.settings.candidate_class
        inherited = {key: value for key, value in vars(self.module).items() if key[:2] != "__" and key != name}
        return run_file("candidate", path, inherited)

    def _require_class(self, module: ModuleType) -> None:
        name = self.settings.candidate_class
        if callable(getattr(module, name, None)):
            return
        if hasattr(self.module, "model_from") and (made := self.module.model_from(vars(module))):
            return setattr(module, name, made)
        own = own_definitions(module)
        classes = [key for key, value in own.items() if isinstance(value, type)]
        if "Model" in own:
            hint = " It defines `Model`: rename that, or set `--candidate-class Model`."
            hint += " If this file is the problem, the arguments are swapped." if "get_inputs" in own else ""
        elif "custom_kernel" in own:
            hint = " It defines `custom_kernel`, so it belongs to a GPU MODE task: give that task's folder."
        else:
            hint = f" It defines `{classes[-1]}`: rename that." if classes else ""
        raise InvalidCandidate(f"The candidate must define a class `{name}`.{hint}", "missing_class")

    def build_candidate(self, module: ModuleType, case: Case, device: torch.device) -> Model:
        return self._build(getattr(module, self.settings.candidate_class), case, device)

    def _build(self, constructor: Callable[..., Any], case: Case, device: torch.device) -> Model:
        model = self._construct(constructor, case, device)
        if not isinstance(model, torch.nn.Module):
            return model
        return model.to(device, DTYPES[self.settings.precision]) if self.settings.precision else model.to(device)

    def _construct(self, constructor: Callable[..., Any], case: Case, device: torch.device) -> Any:
        # Weights are drawn on the CPU, as users' own code draws them.
        return constructor(*getattr(self.module, "get_init_inputs", list)(), **case.init)

    def make_inputs(self, case: Case, device: torch.device) -> Inputs:
        with self._secret_seeds(case, device):
            values = self._draw_inputs(case, device)
        if not isinstance(values, list | tuple):
            raise ProblemError(f"`get_inputs` must return a list, not {type(values).__name__}.")
        return Inputs(self._placed(tuple(values), device), {})

    def make_many_inputs(self, case: Case, device: torch.device, count: int) -> list[Inputs]:
        if count == 1 or case.name not in self._cases_without_seeds or self._inputs_on_cpu:
            return super().make_many_inputs(case, device, count)
        with device if device.type != "cpu" else nullcontext():
            drawn = [tuple(self.module.get_inputs(**case.inputs)) for _ in range(count)]
        if self._placed(drawn[0], device) is not drawn[0]:
            drawn = [self._placed(values, device) for values in drawn]
        return [Inputs(values, {}) for values in drawn]

    def _placed(self, values: Any, device: torch.device) -> Any:
        """Moves values to the device and precision.

        Indices, masks and quantised values keep their dtype, and views stay views.
        """
        precision = DTYPES.get(self.settings.precision or "")

        def dtype_for(tensor: torch.Tensor) -> torch.dtype:
            return precision if precision and tensor.is_floating_point() and tensor.element_size() > 1 else tensor.dtype

        found = tensors(values).values()
        if any(tensor.requires_grad for tensor in found):
            values = map_tensors(torch.Tensor.detach, values)
        if all((tensor.device.type, tensor.dtype) == (device.type, dtype_for(tensor)) for tensor in found):
            return values
        return clone_tensors(values, lambda block: block.to(device, dtype_for(block)))

    @contextmanager
    def _secret_seeds(self, case: Case, device: torch.device) -> Iterator[None]:
        """Mixes the secret into seeds that `get_inputs` sets.

        That slows every operator, so it is skipped for a case that has set none.
        """
        if case.name in self._cases_without_seeds:
            yield
            return
        with (seeds := SecretSeeds(device)):
            yield
        if not seeds.was_needed and case in self.cases:
            self._cases_without_seeds.add(case.name)

    def _draw_inputs(self, case: Case, device: torch.device) -> Any:
        """Calls `get_inputs`, on the device if it can: large inputs take seconds to draw on the CPU."""
        if device.type != "cpu" and not self._inputs_on_cpu:
            try:
                with device:
                    return self.module.get_inputs(**case.inputs)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, TypeError):
                self._inputs_on_cpu = True
        return self.module.get_inputs(**case.inputs)


def _run_with_sizes(path: Path, sizes: dict[str, int | list[int]]) -> ModuleType:
    """Each override is applied right after its assignment, so sizes derived from it follow."""
    tree = ast.parse(path.read_bytes(), str(path))
    body, known = [], set()
    for statement in tree.body:
        body.append(statement)
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            stored = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            names = {node.id for node in stored if isinstance(node.ctx, ast.Store)}
            known |= names
            for name in names & sizes.keys():
                size = sizes[name]
                body += ast.parse(f"{name} = {tuple(size) if isinstance(size, list) else size!r}").body
    check_size_names(sizes, known)
    module = new_module("problem", path)
    exec(compile(ast.Module(body, []), str(path), "exec", dont_inherit=True), vars(module))
    return module
