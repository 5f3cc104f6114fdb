"""Sakana's two dialects. The model owns the weights and hands them to a function, which the candidate replaces."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kernelloop.errors import InvalidCandidate, ProblemError

from ...spec import ProblemSettings
from ...task import Case, Model
from ...text import is_native
from ..kernelbench.task import KernelBenchTask
from ..modules import own_definitions, run_file
from ..sizes import Configuration, Values, check_size_names, with_sizes

_USES_CUDA = re.compile(r"__global__|<<<|#\s*include\s*[<\"]\S*(?:cuda|cublas|cudnn|cutlass|cute/|thrust/|cub/)", re.I)
_MODULE_NAME = re.compile(r"^[ \t]*PYBIND11_MODULE\s*\(\s*(\w+)", re.MULTILINE)


class SakanaTask(KernelBenchTask):
    """The AI CUDA Engineer's dialect. The candidate is a bare CUDA or C++ file, or Python."""

    vector_for_scalar = True

    function_name = "forward"

    def import_candidate(self, source: str, folder: Path) -> ModuleType:
        if is_native(source):
            module = _build_extension(source, folder, self.function_name)
            if not callable(getattr(module, self.function_name, None)):
                raise InvalidCandidate(self._unbound_message(module), "missing_function")
            self._function = getattr(module, self.function_name)
            return module
        module = self._run_candidate(source, folder)
        self._function = None
        if self.settings.candidate_class not in vars(module):
            self._function = vars(module).get(self.function_name)
        if self._function is None and not any(isinstance(value, type) for value in own_definitions(module).values()):
            raise InvalidCandidate(
                f"The candidate must define a function `{self.function_name}`, "
                f"or a class `{self.settings.candidate_class}`.",
                "missing_function",
            )
        if self._function is None:
            self._require_class(module)
        return module

    def _unbound_message(self, extension: ModuleType) -> str:
        other = "backward" if self.function_name == "forward" else "forward"
        message = f'The candidate must bind `{self.function_name}`: m.def("{self.function_name}", ...).'
        if hasattr(extension, other):
            return f"{message} It binds `{other}`: give func_{other}.py as the problem."
        return message

    def build_candidate(self, module: ModuleType, case: Case, device: torch.device) -> Model:
        if self._function is None:
            return super().build_candidate(module, case, device)
        model: Any = self.build_reference(case, device)
        model.forward = functools.partial(model.forward, fn=self._swapped_in(self._function))
        return model

    def _swapped_in(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function


class RobustTask(SakanaTask):
    """robust-kbench's dialect: sizes are keyword arguments, listed in a configuration file."""

    def __init__(self, path: Path, settings: ProblemSettings, configurations: list[Configuration]) -> None:
        super().__init__(path, settings)
        if path.name == "func_backward.py":
            self.function_name = "backward"
            if not hasattr(self.module, "AutogradFunction"):
                raise ProblemError("func_backward.py does not define `AutogradFunction`.", "missing_function")
        self.cases = self._distinct_cases(configurations)

    def _run_problem(self, path: Path) -> ModuleType:
        return run_file("problem", path)

    def _distinct_cases(self, configurations: list[Configuration]) -> list[Case]:
        sizes = self.settings.sizes
        complete = [
            (_arguments_of(self.module.Model, init), _arguments_of(self.module.get_inputs, inputs))
            for init, inputs in configurations
        ]
        check_size_names(sizes, {name for init, inputs in complete for name in init | inputs})
        distinct: list[tuple[Values, Values]] = []
        for init, inputs in complete:
            if (resized := (with_sizes(init, sizes), with_sizes(inputs, sizes))) not in distinct:
                distinct.append(resized)
        merged = [init | inputs for init, inputs in distinct]
        names = dict.fromkeys(name for values in merged for name in values)
        varying = [name for name in names if any(values.get(name) != merged[0].get(name) for values in merged)]
        return [
            Case(", ".join(f"{name}={values.get(name)}" for name in varying) or "default", inputs, init)
            for values, (init, inputs) in zip(merged, distinct, strict=True)
        ]

    def _swapped_in(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if self.function_name == "forward":
            return function
        self.module.AutogradFunction.backward_fn = function
        return self.module.AutogradFunction.apply


def _arguments_of(function: Callable[..., Any], configured: Values) -> Values:
    """With defaults spelled out, so that equal cases look equal. Published tasks also set keys that nothing takes."""
    parameters = inspect.signature(function).parameters
    if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
        configured = {name: value for name, value in configured.items() if name in parameters}
    # A case travels as JSON, which would turn a tuple into a list.
    simple = [each for each in parameters.values() if isinstance(each.default, int | float | str | None)]
    return {each.name: each.default for each in simple} | configured


def _build_extension(source: str, folder: Path, function_name: str) -> Any:
    from torch.utils import cpp_extension

    declared = _MODULE_NAME.search(source)
    if declared is None and "PYBIND11_MODULE" not in source:
        raise InvalidCandidate(
            "The candidate binds nothing. End it with: "
            f'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{ m.def("{function_name}", &{function_name}); }}',
            "missing_function",
        )
    # In a candidate of several files, the others are here already.
    others = [x for x in sorted(folder.rglob("*.c*")) if x.suffix in (".cu", ".cpp") and x.read_text("utf-8") != source]
    cuda = _USES_CUDA.search(source) is not None
    path = folder / ("candidate.cu" if cuda else "candidate.cpp")
    path.write_text(source, encoding="utf-8")
    return cpp_extension.load(
        name=declared[1] if declared and declared[1] != "TORCH_EXTENSION_NAME" else "candidate_extension",
        sources=[str(each) for each in (path, *others)],
        extra_cflags=[] if cuda else ["-O3"],
        extra_cuda_cflags=["-O3", "--use_fast_math"] if cuda or others else [],
        with_cuda=cuda or any(each.suffix == ".cu" for each in others),
    )
