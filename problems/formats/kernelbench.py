"""KernelBench's format, `Model`, `get_inputs` and `get_init_inputs`, with our optional declarations."""

import ast
import random
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from pydantic import ValidationError

from ..errors import InvalidCandidate, ProblemError
from ..spec import ProblemSettings, Tolerance
from ..task import Case, Inputs, Model, Task
from ..tree import map_tensors
from .modules import new_module, run_file

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class KernelBenchTask(Task):
    def __init__(self, path: Path, settings: ProblemSettings) -> None:
        self.settings = settings
        self.module = _run_with_sizes(path, settings.sizes)
        for name in ("Model", "get_inputs"):
            if not callable(getattr(self.module, name, None)):
                raise ProblemError(f"The problem does not define `{name}`.", "missing_function")
        self._read_declarations(vars(self.module))
        self._inputs_on_cpu = False

    def _read_declarations(self, declared: dict[str, Any]) -> None:
        self.cases = [_case(shape) for shape in declared.get("SHAPES") or [{}]]
        self.rng = declared.get("RNG", "stream")
        if self.rng not in ("stream", "distribution"):
            raise ProblemError(f"`RNG` must be 'stream' or 'distribution', not {self.rng!r}.")
        self.allow_tf32 = declared.get("ALLOW_TF32")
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
        return _case(self.module.random_shape(rng) | {"weight": 0})

    def build_reference(self, case: Case, device: torch.device) -> Model:
        return self._build(self.module.Model, device)

    def import_candidate(self, source: str, folder: Path) -> ModuleType:
        path = folder / "candidate.py"
        path.write_text(source, encoding="utf-8")
        # KernelBench runs a candidate in the problem's namespace, so it may use the problem's globals.
        name = self.settings.candidate_class
        inherited = {key: value for key, value in vars(self.module).items() if key[:2] != "__" and key != name}
        module = run_file("candidate", path, inherited)
        if not callable(getattr(module, name, None)):
            classes = [key for key, value in vars(module).items() if _is_class_of(value, module)]
            hint = f" It defines `{classes[-1]}`: rename that." if classes else ""
            raise InvalidCandidate(f"The candidate must define a class `{name}`.{hint}", "missing_class")
        return module

    def build_candidate(self, module: ModuleType, case: Case, device: torch.device) -> Model:
        return self._build(getattr(module, self.settings.candidate_class), device)

    def _build(self, constructor: Callable[..., Any], device: torch.device) -> Model:
        # Weights are drawn on the CPU, as users' own code draws them.
        model = constructor(*getattr(self.module, "get_init_inputs", list)())
        if not isinstance(model, torch.nn.Module):
            return model
        return model.to(device, DTYPES[self.settings.precision]) if self.settings.precision else model.to(device)

    def make_inputs(self, case: Case, device: torch.device) -> Inputs:
        def place(tensor: torch.Tensor) -> torch.Tensor:
            cast = self.settings.precision and tensor.is_floating_point()
            return tensor.to(device, DTYPES[self.settings.precision or ""]) if cast else tensor.to(device)

        values = self._draw_inputs(case, device)
        if not isinstance(values, list | tuple):
            raise ProblemError(f"`get_inputs` must return a list, not {type(values).__name__}.")
        return Inputs(map_tensors(place, tuple(values)), {})

    def _draw_inputs(self, case: Case, device: torch.device) -> Any:
        """On the device where the problem allows it: large inputs take seconds to draw on the CPU."""
        if device.type != "cpu" and not self._inputs_on_cpu:
            try:
                with device:
                    return self.module.get_inputs(**case.inputs)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, TypeError):
                self._inputs_on_cpu = True
        return self.module.get_inputs(**case.inputs)


def _case(shape: dict[str, Any]) -> Case:
    sizes = {key: value for key, value in shape.items() if key != "weight"}
    return Case.of_inputs(sizes, weight=float(shape.get("weight", 1)))


def _is_class_of(value: object, module: ModuleType) -> bool:
    return isinstance(value, type) and value.__module__ == module.__name__


def _run_with_sizes(path: Path, sizes: dict[str, int | list[int]]) -> ModuleType:
    """Each override is applied right after its assignment, so sizes derived from it follow."""
    tree = ast.parse(path.read_bytes(), str(path))
    body, found = [], set()
    for statement in tree.body:
        body.append(statement)
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            stored = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            for name in {node.id for node in stored if isinstance(node.ctx, ast.Store)} & sizes.keys():
                size = sizes[name]
                body += ast.parse(f"{name} = {tuple(size) if isinstance(size, list) else size!r}").body
                found.add(name)
    if unknown := sorted(sizes.keys() - found):
        raise ProblemError(f"The problem has no module-level size named {', '.join(unknown)}.", "unknown_size")
    module = new_module("problem", path)
    exec(compile(ast.Module(body, []), str(path), "exec", dont_inherit=True), vars(module))
    return module
