"""A workload once it is loaded: its model, and runs that depend on their seed alone."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from kernelloop.errors import ProblemError

from ...problems.formats.modules import new_module
from ...problems.formats.workload import ALIAS
from ...problems.tensors.seeds import seed_all
from ...runtime.tensors.tree import flatten
from ...sandbox.runtime.torch_setup import synchronize
from .check import WholeModelCheck
from .messages import Cover
from .state import SavedState, generators_in, own_holders, seed_generators
from .traffic import decode
from .training import as_under_trainer, move_weights
from .transcript import Around, Outputs, Returned, Transcriber, Transcript, transcript_of


class LoadedWorkload:
    def __init__(
        self, file: Path, copy_folder: Path, device: torch.device, show_life: Callable[[], None], *, backward: bool
    ) -> None:
        """`show_life` is called before each run but the timed ones, since the time limit is for one."""
        self.device, self._folders, self._show_life = device, [file.parent, copy_folder], show_life
        self._backward = backward
        seed_all(0, device)
        self.module = _import(file, copy_folder)
        seed_all(0, device)
        if not isinstance(model := self.module.get_model(), torch.nn.Module):
            raise ProblemError(f"get_model() must return an nn.Module, not {type(model).__name__}.")
        _refuse_compiled(model)
        self.model = model.to(device)
        self.state: SavedState | None = None
        """Set if a run changes what the next one gives."""
        self.transcriber = Transcriber(self.model, [])
        self.seconds = 0.0
        """Of the last transcribed run."""
        self._generators = generators_in(self.holders())

    @property
    def has_cover(self) -> bool:
        return callable(getattr(self.module, "cover", None))

    def holders(self) -> list[Any]:
        return own_holders(self.model, self.module, self._folders)

    def listen_at(self, paths: Sequence[str]) -> None:
        self.transcriber.remove()
        self.transcriber = Transcriber(self.model, paths)

    def prepare(self, seed: int) -> None:
        if self.state:
            self.state.restore()
        seed_generators(self._generators, seed)
        seed_all(seed, self.device)

    def run(self, cover: Cover | None = None) -> Any:
        """With a `cover`, those calls in place of the workload's `run`."""
        with torch.set_grad_enabled(self._backward):
            if cover is None:
                return self.module.run(self.model)
            results = [self._train(cover.as_trainer)] if cover.trains else []
            results += [self.module.cover(self.model)] if cover.has_own else []
        with torch.no_grad():
            for prompt in cover.prompts if cover.decoding else ():
                assert cover.decoding
                decode(self.model.get_submodule(cover.decoding.path), cover.decoding, prompt)
        return results

    def _train(self, as_trainer: str | None) -> dict[str, Any]:
        move_weights(self.model, torch.initial_seed() % 2**62)
        before = {name: weight.detach().clone() for name, weight in self.model.named_parameters()}
        with nullcontext() if as_trainer is None else as_under_trainer(self.model.get_submodule(as_trainer)):
            result = self.module.run(self.model)
        # The truth may have left some wide.
        after = {name: weight.detach().to(before[name].dtype) for name, weight in self.model.named_parameters()}
        return {"result": result, "updates": {x: y - before[x] for x, y in after.items() if not y.equal(before[x])}}

    def run_with(self, seed: int, cover: Cover | None = None) -> Any:
        self._show_life()
        self.prepare(seed)
        return self.run(cover)

    def run_on(self, seed: int) -> Any:
        """From the state that the last run left. To put all weights back would count as the run's time."""
        self._show_life()
        seed_all(seed, self.device)
        return self.run()

    def transcribe(
        self,
        seed: int,
        around: Around | None = None,
        replace: Callable[[int, Returned], Outputs] | None = None,
        cover: Cover | None = None,
    ) -> Transcript:
        self._show_life()
        self.prepare(seed)
        with self.transcriber.recording(around, replace) as calls:
            start, result = time.perf_counter(), self.run(cover)
        synchronize(self.device)
        self.seconds = time.perf_counter() - start
        if cover is None and not any(torch.is_tensor(part) or hasattr(part, "__array__") for part in flatten(result)):
            raise ProblemError("run(model) returns no tensor, so a faster model could not be checked.")
        return transcript_of(calls, result)

    def new_check(self, cover: Cover | None = None) -> WholeModelCheck:
        return WholeModelCheck(self.model, self.device, lambda *how: self.transcribe(*how, cover=cover))


def _refuse_compiled(model: torch.nn.Module) -> None:
    if "_orig_mod" in model._modules or model._compiled_call_impl is not None:
        raise ProblemError("get_model() must return the model without torch.compile, which the study tries itself.")
    for path, module in model.named_modules(prefix="model"):
        if isinstance(module, torch.jit.ScriptModule):
            raise ProblemError(f"{path} is TorchScript. Use the nn.Module that it was scripted or traced from.")


def _import(file: Path, copy_folder: Path) -> Any:
    """Under its file's name, so that its classes can be saved. Its text is the copy's, whose encoding is settled."""
    name = file.stem
    if not name.isidentifier() or name in ("problem", "candidate", *sys.modules, *sys.stdlib_module_names):
        name = ALIAS
    module = new_module(name, file)
    exec(compile((copy_folder / file.name).read_bytes(), str(file), "exec", dont_inherit=True), vars(module))
    return module
