"""GPU MODE's format: `generate_input`, `ref_kernel`, and the task's own `check_implementation`."""

from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelloop.errors import InvalidCandidate, ProblemError

from ...spec import ProblemSettings
from ...task import Case, Inputs, Model, Task
from ...text import is_native
from ..modules import own_definitions, run_file
from ..sizes import check_size_names, with_sizes
from .manifest import MANIFEST, Manifest, parse_manifest

_UNRANKED = 1e-9
"""The weight of a benchmark that is timed and shown, but has no part in the score."""


class GpuModeTask(Task):
    def __init__(self, folder: Path, settings: ProblemSettings) -> None:
        if settings.precision:
            raise ProblemError("A GPU MODE task fixes its own dtypes, so its precision cannot be set.")
        manifest = parse_manifest((folder / MANIFEST).read_text(encoding="utf-8"))
        self.cases = _cases(manifest, settings)
        self.ranking = "mean" if manifest.ranking_by == "mean" else "geom"
        self.checker = self._check
        self._reference = run_file("reference", folder / "reference.py")

    def build_reference(self, case: Case, device: torch.device) -> Model:
        if not hasattr(self._reference, "ref_kernel"):
            raise ProblemError("reference.py does not define `ref_kernel`.", "missing_function")
        return self._reference.ref_kernel

    def import_candidate(self, source: str, folder: Path) -> ModuleType:
        required = "The candidate must be a Python file that defines `custom_kernel(data)`."
        if is_native(source):
            raise InvalidCandidate(f"{required} This one is bare CUDA or C++.", "wrong_format")
        path = folder / "submission.py"
        path.write_text(source, encoding="utf-8")
        module = run_file("submission", path)
        if not callable(getattr(module, "custom_kernel", None)):
            found = ", ".join(f"`{name}`" for name in list(own_definitions(module))[-3:])
            raise InvalidCandidate(required + (f" This one defines {found}." if found else ""), "missing_function")
        return module

    def build_candidate(self, module: ModuleType, case: Case, device: torch.device) -> Model:
        return module.custom_kernel

    def make_inputs(self, case: Case, device: torch.device) -> Inputs:
        """Draws the inputs with a secret seed, in place of the one that `task.yml` publishes."""
        arguments = with_sizes(case.inputs, {"seed": int(torch.randint(2**31 - 1, ()))})
        try:
            with _PoisonedBuffers():
                data = self._reference.generate_input(**arguments)
        except (RuntimeError, AssertionError) as error:
            if device.type == "cpu" and any(word in str(error).lower() for word in ("cuda", "nvidia")):
                raise ProblemError(
                    "This task makes its inputs on a GPU: it cannot run on the CPU.", "needs_gpu"
                ) from None
            raise
        return Inputs((data,), {})

    def _check(self, inputs: Inputs, output: Any) -> str | None:
        result = self._reference.check_implementation(inputs.args[0], output)
        if isinstance(result, bool):
            result = (result, "")
        passed, message = result if isinstance(result, tuple) else (not result, result)
        return None if passed else str(message or "The task's checker refused the output.")


class _PoisonedBuffers(TorchFunctionMode):
    """Poisons the `torch.empty` buffers that tasks hand out for the output.

    One could hold an answer that the judge freed.
    """

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty):
            result.untyped_storage().fill_(0xFF)
        return result


def _cases(manifest: Manifest, settings: ProblemSettings) -> list[Case]:
    check_size_names(settings.sizes, {name for spec in manifest.tests + manifest.benchmarks for name in spec})

    def case(label: str, spec: dict[str, Any], weight: float) -> Case:
        spec = with_sizes(spec, settings.sizes)
        shown = ", ".join(f"{name}={value}" for name, value in spec.items() if name != "seed")
        return Case(f"{label}: {shown}", spec, weight=weight)

    last = len(manifest.benchmarks) - 1
    return [case(f"test {index}", spec, 0.0) for index, spec in enumerate(manifest.tests)] + [
        case(f"benchmark {index}", spec, _UNRANKED if manifest.ranking_by == "last" and index < last else 1.0)
        for index, spec in enumerate(manifest.benchmarks)
    ]
