"""Writes a problem folder from a module or function of the user's own, and a few example calls."""

import inspect
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jinja2
import torch

from kernelloop.errors import ProblemError
from kernelloop.folders import files_under, write_folder

from ...runtime.tensors.kinds import as_bits
from ...runtime.tensors.tree import describe
from ..captured.storage import save
from ..formats.captured.format import CAPTURE_MANIFEST
from ..task import Inputs
from ..tensors.contents import input_tensors
from .sources import listing, local_sources

_SUPPORT = "capture_support"
LONGEST_LISTING = 30_000


def capture(module: Callable[..., Any], example_calls: Iterable[Any], folder: str | os.PathLike[str]) -> Path:
    """Write `module` to `folder` as a problem, with its source, weights and mode. Returns the folder.

    Each example call is a tensor, a tuple of arguments, a dict of keyword arguments, or a pair `(args, kwargs)`.
    `module` itself is neither called nor changed. Raises `ProblemError` if it cannot be captured.
    """
    target = Path(folder)
    module = getattr(module, "_orig_mod", module)  # From torch.compile.
    calls = _as_calls(module, example_calls)
    if target.exists() and not (target / CAPTURE_MANIFEST).is_file() and (not target.is_dir() or any(target.iterdir())):
        message = f"{target} is neither empty nor an earlier capture. Choose another folder."
        raise ProblemError(message, "not_capturable")
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch)
        device = _write_draft(module, calls, draft)
        _settle_manifest(draft, device)
        write_folder(files_under(draft), target)
    _warn_of_constants(calls)
    return target


def _as_calls(module: Callable[..., Any], examples: Iterable[Any]) -> list[Inputs]:
    if not callable(module):
        raise ProblemError(f"A module or function must come first, not {type(module).__name__}.", "not_capturable")
    calls = [_as_call(each) for each in ([examples] if isinstance(examples, torch.Tensor | Mapping) else examples)]
    if not calls:
        raise ProblemError("At least one example call is needed.", "not_capturable")
    try:
        signature = inspect.signature(getattr(module, "forward", module))
    except ValueError:  # A built-in function.
        return calls
    for index, call in enumerate(calls):
        try:
            signature.bind(*call.args, **call.kwargs)
        except TypeError as error:
            raise ProblemError(
                f"Example call {index} does not fit {signature}: {error}. Give a list with one item for each call, "
                "such as [(x, y)] or [((x,), {'mask': mask})].",
                "not_capturable",
            ) from None
    return calls


def _as_call(example: Any) -> Inputs:
    match example:
        case (tuple() | list() as args, dict() as kwargs):
            return Inputs(tuple(args), kwargs)
        case tuple() | list():
            return Inputs(tuple(example), {})
        case Mapping():
            return Inputs((), dict(example))
        case _:
            return Inputs((example,), {})


def _write_draft(module: Callable[..., Any], calls: list[Inputs], draft: Path) -> torch.device:
    definitions: list[Any] = []
    try:
        saved = save(module, draft / "module", definitions)
        for index, call in enumerate(calls):
            saved += save(list(call.args), draft / f"call{index}_args", definitions)
            saved += save(call.kwargs, draft / f"call{index}_kwargs", definitions)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        raise ProblemError(
            f"Cannot save the module and its calls: {error}. Classes and functions must be defined at the top level "
            "of a file, lambdas cannot be saved, and tensors must be dense.",
            "not_capturable",
        ) from error
    for name, content in local_sources(definitions).items():
        (draft / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / "source" / name).write_bytes(content)
    others = shutil.ignore_patterns("*cache*", "recording.py")
    shutil.copytree(Path(__file__).parents[1] / "captured", draft / _SUPPORT, ignore=others)
    (draft / "problem.py").write_text(_problem_source(module, calls, definitions), encoding="utf-8")
    return next((tensor.device for tensor in saved if tensor.is_cuda), torch.device("cpu"))


def _problem_source(module: Any, calls: list[Inputs], definitions: list[Any]) -> str:
    is_module = isinstance(module, torch.nn.Module)
    template = Path(__file__).with_name("problem.py.jinja").read_text(encoding="utf-8")
    return jinja2.Template(template, trim_blocks=True, undefined=jinja2.StrictUndefined).render(
        name=getattr(module, "__name__", type(module).__name__),
        kind="module" if is_module else "function",
        mode=is_module and ("train" if module.training else "eval"),
        calls=[call_text(call) for call in calls],
        listing="\n\n".join([repr(module)] * is_module + listing(definitions))[:LONGEST_LISTING],
    )


def call_text(call: Inputs) -> str:
    """Fit for a docstring."""

    def brief(value: Any) -> str:
        if isinstance(value, tuple | list):
            return f"[{', '.join(map(brief, value))}]"
        return describe(value) if isinstance(value, torch.Tensor | int | float | str | None) else type(value).__name__

    arguments = [*map(brief, call.args), *(f"{name}={brief(value)}" for name, value in call.kwargs.items())]
    return f"forward({', '.join(arguments)})".replace("\\", "/").replace('"', "'")


def _settle_manifest(draft: Path, device: torch.device) -> None:
    """Tries the folder in a process of its own, which proves that it is complete and that new inputs are valid."""
    files = sorted(path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file())
    manifest = {"files": files, "has_objects": False, "keep_integers": False}

    def trial() -> dict[str, Any]:
        (draft / CAPTURE_MANIFEST).write_text(json.dumps(manifest))
        command = [sys.executable, "-B", "-E", "-m", _SUPPORT, str(device)]
        done = subprocess.run(command, cwd=draft, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode != 0:
            raise ProblemError(f"The captured copy fails on its own examples:\n{done.stderr[-2000:]}", "not_capturable")
        return json.loads(done.stdout.splitlines()[-1])

    report = trial()
    if report["fault"]:
        manifest["keep_integers"] = True
        fault, report = report["fault"], trial()
        remedy = "Edit get_inputs in problem.py." if report["fault"] else "Indices and masks will stay as given."
        warnings.warn(f"The module fails on inputs drawn like the examples ({fault}). {remedy}", stacklevel=3)
    manifest["has_objects"] = not report["plain"]
    (draft / CAPTURE_MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


def _warn_of_constants(calls: list[Inputs]) -> None:
    varies: dict[str, bool] = {}
    for call in calls:
        for name, tensor in input_tensors(call).items():
            if tensor.numel() > 1 and "]." not in name:  # An empty cache is usual.
                bits = as_bits(tensor).reshape(tensor.numel(), -1)
                varies[name] = varies.get(name, False) or bool((bits != bits[0]).any())
    if constant := [name for name, varied in varies.items() if not varied]:
        warnings.warn(
            f"Every element of {', '.join(constant)} is the same in the examples, so a kernel that ignores it "
            "would pass. Add an example where it varies.",
            stacklevel=3,
        )
