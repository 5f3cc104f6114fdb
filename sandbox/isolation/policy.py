"""What a confined process may see and use."""

import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Self

from kernelloop.capacity import usable_cores
from kernelloop.settings import cache_folder, header_folders, home_folder, memory_limit

GIB = 2**30
_SYSTEM = (
    "/bin /sbin /lib /lib32 /lib64 /sys /proc /nix/store /opt/rh "
    "/usr/bin /usr/sbin /usr/lib /usr/lib32 /usr/lib64 /usr/libexec /usr/include /usr/share /usr/local "
    "/etc/alternatives /etc/ld.so.cache /etc/ld.so.conf /etc/ld.so.conf.d /etc/localtime /etc/os-release "
    "/etc/passwd /etc/nsswitch.conf"
)
_INHERITED = ("LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "CC", "CXX", "OMP_NUM_THREADS", "OPENBLAS_CORETYPE")


@dataclass(frozen=True)
class Policy:
    scratch: str
    """The only writable folder of the machine."""
    readable: list[str]
    env: dict[str, str]
    writable: list[str] = field(default_factory=list)
    """Private folders that namespaces have provided."""
    listable: list[str] = field(default_factory=list)
    """Folders whose names it may see, though not what is in them."""
    gpu: bool = False
    for_tool: bool = False
    """For a GPU tool, which talks to its child over sockets. Where namespaces can contain that, it is allowed."""
    memory_bytes: int = field(default_factory=memory_limit)
    disk_bytes: int | None = 4 * GIB
    """For each file, and for the scratch folder as a whole."""
    answers_for_disk: bool = False
    """A full disk is its own doing, if it has written more than half of it."""
    processes: int = 128
    cores: list[int] | None = None
    """Where it may run. None is anywhere."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return cls(**json.loads(text))


def make_policy(
    scratch: Path, readable: Iterable[Path] = (), env: Mapping[str, str] | None = None, *, gpu: bool = False
) -> Policy:
    hub, tokens = _hugging_face()
    private = [home_folder(), cache_folder(), *filter(os.path.exists, [hub, *tokens])]
    software = [str(part) for root in (*_software_roots(), *header_folders()) for part in _without(root, private)]
    folders = {"HOME": str(scratch), "TMPDIR": str(scratch)}
    return Policy(
        str(scratch), software + [str(path) for path in readable], clean_env() | folders | dict(env or {}), gpu=gpu
    )


def users_folders(folders: Iterable[Path], models: Iterable[str] | None = None) -> tuple[list[Path], dict[str, str]]:
    """What a workload may read, and its variables: these and Hugging Face's models, less whatever holds a token.

    With `models`, only those of that name: the workload is not one of the machine's owner.
    """
    hub, tokens = _hugging_face()
    private = [home_folder(), cache_folder(), *tokens, *([] if models is None else [hub])]
    roots = [*folders, *([hub] if models is None else [part for name in models for part in _model_parts(hub, name)])]
    readable = [part for root in roots if root.exists() for part in _without(root.resolve(), private)]
    return readable, {"HF_HUB_CACHE": str(hub), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def model_folder(name: str) -> Path:
    """Where Hugging Face keeps the model `ORG/NAME` once it is downloaded."""
    return _hugging_face()[0] / "--".join(["models", *name.split("/")])


def _hugging_face() -> tuple[Path, list[Path]]:
    """Its folder of models, and the files that may hold a token."""
    home = Path(os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface"))
    tokens = [home / "token", home / "stored_tokens", Path(os.environ.get("HF_TOKEN_PATH") or home / "token")]
    hub = Path(os.environ.get("HF_HUB_CACHE") or home / "hub")
    return hub.expanduser().resolve(), [each.expanduser().resolve() for each in tokens]


def _model_parts(hub: Path, name: str) -> list[Path]:
    """Its folder, and the files elsewhere in the hub that it links to."""
    folder = model_folder(name)
    linked = (path.resolve() for path in folder.rglob("*") if path.is_symlink() and path.is_file())
    return [folder, *(path for path in linked if hub in path.parents and folder not in path.parents)]


def devices_of(policy: Policy) -> list[str]:
    gpu = ["/dev/dxg", *map(str, Path("/dev").glob("nvidia*"))] if policy.gpu else []
    return ["/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", *gpu]


def clean_env() -> dict[str, str]:
    """The environment of a confined process. It is an allow-list, so that no key or token can come along."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    if (cores := usable_cores()) < len(os.sched_getaffinity(0)):
        env.setdefault("OMP_NUM_THREADS", str(cores))
    if extra := _python_path():
        env["PYTHONPATH"] = os.pathsep.join(map(str, extra))
    if user_site := [entry for entry in sys.path if entry.startswith(str(Path.home() / ".local/lib"))]:
        env["PYTHONUSERBASE"] = str(Path(user_site[0]).parents[2])
    return env | {"PATH": path, "LANG": "C.UTF-8", "USER": "kernelloop", "PYTHONDONTWRITEBYTECODE": "1"}


def _python_path() -> list[Path]:
    return [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


@cache
def _software_roots() -> list[Path]:
    """The system, the Python environment, our own code and the compilers."""
    sandbox = Path(__file__).resolve().parents[1]
    ours = [
        *map(sandbox.with_name, ("runtime", "ops", "problems", "sandbox", "optimizer")),
        Path(sys.modules["kernelloop"].__path__[0]),
    ]
    # The first entry is the script's folder or the working one: the user's files, not the environment.
    packages = [Path(entry) for entry in sys.path[0 if sys.flags.safe_path else 1 :] if entry]
    tools = [shutil.which(name) for name in ("nvcc", "c++", os.environ.get("CXX", "g++"))]
    prefixes = [Path(tool).resolve().parents[1] for tool in tools if tool]
    named = [os.environ.get(name, "") for name in ("CUDA_HOME", "CUDA_PATH", "LD_LIBRARY_PATH")]
    roots = [
        *map(Path, _SYSTEM.split()),
        *map(Path, (sys.prefix, sys.base_prefix)),
        *(Path(entry) for value in named for entry in value.split(os.pathsep) if entry),
        *Path("/etc").glob("python3*"),
        *ours,
        *packages,
        *_python_path(),
        *prefixes,
        *map(Path, filter(None, [shutil.which("ninja")])),
    ]
    too_wide = {Path("/usr"), Path.home().resolve(), *Path.home().resolve().parents}
    return sorted({root.resolve() for root in roots if os.access(root, os.R_OK)} - too_wide)


def _without(root: Path, private: list[Path]) -> Iterator[Path]:
    """`root`, or as much of it as does not hold a private folder."""
    if root in private:
        return
    if not any(root in folder.parents for folder in private):
        yield root
        return
    for child in root.iterdir():
        if not child.is_symlink():
            yield from _without(child, private)
