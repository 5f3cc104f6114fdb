"""Runs a module's `forward` through `torch.compile`. The runtime's private imports of Inductor stand here."""

import importlib
import io
import itertools
import os
import threading
import types
import zipfile
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from .generators import torch_generators
from .gradients import Recomputation
from .guards.matching import Refusal, warn_once
from .stand_in import StandIn
from .tensors.tree import flatten, objects_among, with_parts

_OWN_MODES = {"cpp_wrapper": {"cpp_wrapper": True}}
_TORCHS_GRAPHS = "triton.cudagraphs"
_ARTIFACTS = "artifacts"
_numbers = itertools.count()


class CompiledForward(StandIn):
    """It has no guards but Dynamo's, which miss hooks. `PlannedForward` lies above it, and decides what reaches it."""

    def __init__(self, model: torch.nn.Module, package: Path, mode: str) -> None:
        super().__init__(model, package)
        self.mode = mode
        self._start()

    def _start(self) -> None:
        inductor = importlib.import_module("torch._inductor")
        self.failure: Refusal | None = None
        self.form = threading.local()
        """Its `key` names the form of the call that is underway. Each form has Dynamo's limit of graphs to itself."""
        self._options = _OWN_MODES.get(self.mode) or inductor.list_mode_options(self.mode)
        self._functions: dict[Any, Callable[..., Any]] = {}
        self._number, self._thread = next(_numbers), threading.current_thread()
        if self._options.get(_TORCHS_GRAPHS):
            importlib.import_module("torch._inductor.cudagraph_trees")  # They work only in the thread that does this.

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("model", "package", "previous", "is_removed", "mode")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_removed or torch.compiler.is_compiling() or (form := getattr(self.form, "key", None)) is None:
            return self.reference(*args, **kwargs)
        may_replay = threading.current_thread() is self._thread and not torch.is_grad_enabled()
        replays = may_replay and bool(self._options.get(_TORCHS_GRAPHS))
        if (function := self._functions.get((form, replays))) is None:
            function = self._functions[form, replays] = self._compile(self.reference, replays=replays)
        if torch.is_grad_enabled():
            # Compiled code has no second derivative.
            device = next((x.device.index for x in self.model.parameters()), None)
            recomputation = Recomputation(self.model, (args, kwargs), torch_generators(device), stateful=False)
            return recomputation.attached_to(function(*args, **kwargs))
        if not replays:
            return function(*args, **kwargs)
        torch.compiler.cudagraph_mark_step_begin()
        output = function(*args, **kwargs)
        # The next replay would overwrite these.
        parts = flatten(output, outside=(*map(id, objects_among(args, kwargs)),))
        return with_parts(output, (x.clone() if isinstance(x, torch.Tensor) else x for x in parts))

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Another function, in this mode."""
        if function not in self._functions:
            self._functions[function] = self._compile(function, replays=False)
        return self._functions[function]

    def _compile(self, reference: Callable[..., Any], *, replays: bool) -> Callable[..., Any]:
        # Inductor's own generator would give other numbers than the model does.
        options = self._options | {_TORCHS_GRAPHS: replays, "fallback_random": True}

        def forward(*args: Any, **kwargs: Any) -> Any:
            return reference(*args, **kwargs)

        def backend(graph: Any, inputs: list[Any]) -> Any:
            signals = importlib.import_module("torch._dynamo.exc")
            try:
                if not torch.is_grad_enabled():
                    return importlib.import_module("torch._inductor").compile(graph, inputs, options)
                return _compile_for_training(graph, inputs, options)
            except (signals.RestartAnalysis, signals.SkipFrame):
                raise
            except Exception as error:  # Earlier graphs of this call may have run, so it cannot start again.
                self.failure = Refusal("torch.compile failed", f"{type(error).__name__}: {str(error)[:1000]}")
                warn_once(self.failure)
                return graph.forward

        # Dynamo keeps graphs by the code object, and what it learned about sizes by its name.
        code = forward.__code__.replace(co_name=f"{reference.__name__}_{self._number}")
        return torch.compile(types.FunctionType(code, globals(), closure=forward.__closure__), backend=backend)


def _compile_for_training(graph: Any, inputs: list[Any], options: dict[str, Any]) -> Callable[..., Any]:
    """Its backward pass can be made twice, and stays out of a second derivative."""
    # One that reuses its saved tensors' memory runs only once. torch's switch for that must also be off when it runs.
    keeps_tensors = patch("torch._functorch._aot_autograd.graph_compile.collect_bw_donated_buffer_idxs", lambda *_: [])
    with keeps_tensors, importlib.import_module("torch.compiler.config").patch(cache_key_tag="keeps saved tensors"):
        compiled = importlib.import_module("torch._inductor").compile(graph, inputs, options)

    def run(*args: Any) -> Any:
        outputs = compiled(*args)
        for node in {each.grad_fn for each in flatten(outputs) if isinstance(each, torch.Tensor) and each.grad_fn}:
            node.register_hook(_without_zeros)
        return outputs

    return run


def _without_zeros(gradients: tuple[Any, ...], upstream: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Given no gradient, compiled code still returns zeros, and those cannot be differentiated."""
    return (None,) * len(gradients) if all(each is None for each in upstream) else None


def compile_cache_folder() -> Path:
    """Where a study leaves what it compiled, for its package to find on the same machine."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernelloop"
    return Path(os.environ.get("KERNELLOOP_CACHE") or home).expanduser() / "compiled"


def saved_compile_cache() -> bytes:
    """All that this process has compiled. torch's own archive leaves out the libraries that g++ built."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        if artifacts := torch.compiler.save_cache_artifacts():
            archive.writestr(_ARTIFACTS, artifacts[0])
        for path in _inductors_folder().glob("??/*.so"):
            archive.write(path, f"{path.parent.name}/{path.name}")
    return packed.getvalue()


def load_compile_cache(digest: str) -> None:
    """Only the very file that the manifest names. Without it, torch compiles anew."""
    with suppress(Exception):
        if sha256(content := (compile_cache_folder() / f"{digest}.zip").read_bytes()).hexdigest() != digest:
            return
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for name in archive.namelist():
                if name == _ARTIFACTS:
                    torch.compiler.load_cache_artifacts(archive.read(name))
                elif not (path := _inductors_folder() / Path(name).parent.name[:2] / Path(name).name).exists():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    (draft := path.with_suffix(f".{os.getpid()}")).write_bytes(archive.read(name))
                    draft.replace(path)


def _inductors_folder() -> Path:
    return Path(importlib.import_module("torch._inductor.runtime.cache_dir_utils").cache_dir())
