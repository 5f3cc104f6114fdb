"""Runs in a runner: turns `load_inline` and `load` into requests to the worker."""

import functools
import inspect
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from pydantic import ValidationError

from .request import BuildReply, BuildRequest

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)[>"]', re.MULTILINE)
_loaded: list[ModuleType] = []


class BuildFailed(RuntimeError):
    """What stock `load_inline` raises as a plain `RuntimeError`."""


class StandInCalled(BaseException):
    """An extension that was built but not loaded was called. A candidate's `except Exception` does not catch it."""


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def call(*_args: object, **_kwargs: object) -> NoReturn:
            raise StandInCalled(f"{self.__name__}.{name}")

        return call


def loaded_modules() -> list[ModuleType]:
    return list(_loaded)


def install(ask: Callable[[BuildRequest], BuildReply], *, load: bool) -> None:
    """With `load=False`, extensions are built, and stand-ins returned in their place.

    torch still reads the arguments and writes `main.cpp` and `cuda.cu`. Only the step after that is replaced.
    """
    from torch.utils import cpp_extension

    original = inspect.unwrap(cpp_extension._jit_compile)
    seen: dict[str, tuple[int, BuildRequest, object]] = {}

    @functools.wraps(original)
    def jit_compile(*args: Any, **kwargs: Any) -> object:
        given = _request(inspect.signature(original).bind(*args, **kwargs).arguments)
        version, previous, extension = seen.get(given.name, (-1, None, None))
        if given == previous:
            return extension
        # As in torch, other source under a name already used becomes NAME_v1.
        version += 1
        request = given.model_copy(update={"name": f"{given.name}_v{version}"}) if version else given
        reply = ask(request)
        if not reply.ok:
            raise BuildFailed(reply.message)
        if not load:
            extension = _StandIn(request.name) if request.is_python_module else f"{reply.folder}/{request.name}.so"
        else:
            extension = _load(request, reply.folder)
            if isinstance(extension, ModuleType):
                _loaded.append(extension)
        seen[given.name] = (version, given, extension)
        return extension

    cpp_extension._jit_compile = jit_compile
    cpp_extension._get_build_directory = lambda name, verbose: tempfile.mkdtemp(prefix="extension-")
    # `use_pch` would write into torch's own folder.
    cpp_extension._check_and_build_extension_h_precompiler_headers = lambda *_args, **_kwargs: None
    cpp_extension.remove_extension_h_precompiler_headers = lambda: None


def _load(request: BuildRequest, folder: str) -> object:
    """Python enters a module of our binding in `sys.modules`, over any other of its name. Stock's is not entered."""
    from torch.utils import cpp_extension

    namesake = {request.name: sys.modules[request.name]} if request.name in sys.modules else {}
    try:
        return cpp_extension._import_module_from_library(request.name, folder, request.is_python_module)
    finally:
        sys.modules.pop(request.name, None)
        sys.modules.update(namesake)


def _request(call: dict[str, Any]) -> BuildRequest:
    if call["is_standalone"]:
        raise BuildFailed("is_standalone=True builds a program, and only extensions can be judged")
    cflags, cuda_cflags, ldflags = (list(call[f"extra_{kind}"] or []) for kind in ("cflags", "cuda_cflags", "ldflags"))
    sources = [Path(source).resolve() for source in call["sources"]]
    named = [Path(str(folder).strip()).resolve() for folder in call["extra_include_paths"] or []]
    flagged = [Path(flag[2:]).resolve() for flag in map(str, cflags + cuda_cflags) if flag.startswith("-I/")]
    own_folders = [folder for folder in named + flagged if not _compiler_can_read(folder)]
    files = _read_with_headers(sources, own_folders)
    used_folders = [folder for folder in own_folders if any(folder in path.parents for path in files)]
    root = Path(os.path.commonpath([*(path.parent for path in files), *used_folders]))
    try:
        return BuildRequest(
            name=call["name"],
            files={str(path.relative_to(root)): text for path, text in files.items()},
            sources=[str(path.relative_to(root)) for path in sources],
            cflags=cflags,
            cuda_cflags=cuda_cflags,
            ldflags=ldflags,
            include_paths=[str(folder.relative_to(root)) for folder in used_folders]
            + [str(folder) for folder in named if _compiler_can_read(folder) and folder.is_dir()],
            with_cuda=call["with_cuda"],
            is_python_module=call["is_python_module"],
            arch_list=os.environ.get("TORCH_CUDA_ARCH_LIST"),
        )
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "sources"
        raise BuildFailed(f"Cannot build extension {call['name']!r}: {place}: {first['msg']}") from None


def _read_with_headers(sources: Sequence[Path], folders: Sequence[Path]) -> dict[Path, str]:
    """The compilers cannot see the runner's files, so every header that a source reaches travels with it."""
    files: dict[Path, str] = {}
    pending = list(sources)
    while pending:
        path = pending.pop()
        if path in files:
            continue
        files[path] = path.read_text(encoding="utf-8-sig", errors="replace")
        for name in _INCLUDE.findall(files[path]):
            places = (Path(os.path.normpath(folder / name)) for folder in (path.parent, *folders))
            pending += [place for place in places if os.path.isfile(place)][:1]  # noqa: PTH113 (it never raises)
    return files


def _compiler_can_read(folder: Path) -> bool:
    roots = [sys.prefix, sys.base_prefix, "/usr", os.environ.get("CUDA_HOME", "/usr")]
    roots += [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    return any(folder.is_relative_to(Path(root).resolve()) for root in roots)
