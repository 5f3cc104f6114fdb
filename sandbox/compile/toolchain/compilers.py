"""Finds the compilers, the CUDA toolkit and torch's headers, without importing torch."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path

from kernelloop.errors import ToolchainError
from kernelloop.settings import header_folders

NATIVE = Path(__file__).resolve().parents[1] / "native"
PUBLIC_HEADERS = Path(__file__).resolve().parents[2] / "include"


@dataclass(frozen=True)
class Toolchain:
    cxx: str
    torch: Path
    torch_version: str
    """The text of torch's `version.py`."""
    cuda_home: Path | None
    """Holds `bin/nvcc`."""
    header_folders: tuple[Path, ...] = ()
    """Added by the machine's owner."""

    @property
    def nvcc(self) -> str:
        assert self.cuda_home
        return str(self.cuda_home / "bin/nvcc")

    @cached_property
    def torch_cuda(self) -> str | None:
        """The CUDA version that torch was built for."""
        found = re.search(r"^cuda\b.*= '([\d.]+)'", self.torch_version, re.MULTILINE)
        return found[1] if found else None

    @cached_property
    def standard(self) -> str:
        """The `-std` flag that `load_inline` passes."""
        found = re.search(r"'-fPIC', '(-std=c\+\+\d+)'", (self.torch / "utils/cpp_extension.py").read_text())
        return found[1] if found else "-std=c++20"

    @cached_property
    def lowest_standard(self) -> int:
        """The oldest C++ that torch's headers accept, such as 17."""
        found = re.search(r"__cplusplus < 20(\d\d)\d\dL\s+#error", (self.torch / "include/ATen/ATen.h").read_text())
        return int(found[1]) if found else 17

    @cached_property
    def known_arches(self) -> list[str]:
        """What torch accepts in `TORCH_CUDA_ARCH_LIST`. Empty if that cannot be told."""
        found = re.search(
            r"supported_arches = \[(.*?)\]", (self.torch / "utils/cpp_extension.py").read_text(), re.DOTALL
        )
        return re.findall(r"\d+\.\d[a-z]?", found[1]) if found else []

    @cached_property
    def cuda_files(self) -> Path:
        """Holds the toolkit's headers and libraries."""
        found = self.cuda_home and _toolkit_files(self.cuda_home)
        assert found
        return found

    @cached_property
    def cuda_lib(self) -> Path:
        return self.cuda_files / ("lib64" if (self.cuda_files / "lib64").exists() else "lib")

    @cached_property
    def pip_packages(self) -> list[Path]:
        """NVIDIA's packages beside torch. They supply cuBLAS and its kin where the toolkit is partial."""
        return sorted(folder.parent for folder in self.torch.parent.glob("nvidia/*/include"))

    @cached_property
    def cutlass_headers(self) -> list[Path]:
        """From the package `nvidia-cutlass`, whose version is part of the digest."""
        package = importlib.util.find_spec("cutlass_library")
        root = Path(package.origin).with_name("source") if package and package.origin else None
        return [root / "include", root / "tools/util/include"] if root else []

    def system_includes(self, cuda: bool) -> list[str]:
        folders = [self.torch / "include", self.torch / "include/torch/csrc/api/include"]
        if cuda and self.cuda_home and self.cuda_home != Path("/usr"):
            folders.append(self.cuda_files / "include")
        folders.append(Path(sysconfig.get_path("include", scheme="posix_prefix")))
        return [part for folder in folders for part in ("-isystem", str(folder))]

    def libraries(self, cuda: bool) -> list[str]:
        """What `load_inline` links with."""
        names = ["c10", "c10_cuda", "torch_cpu", "torch_cuda"] if cuda else ["c10", "torch_cpu"]
        flags = [f"-L{self.torch / 'lib'}", *(f"-l{name}" for name in [*names, "torch", "torch_python"])]
        return flags + ([f"-L{self.cuda_lib}", "-lcudart"] if cuda else [])

    @cached_property
    def env(self) -> dict[str, str]:
        """For every compiler, on the fast path and the stock one alike."""
        # torch looks for a toolkit's files beside its nvcc, and conda keeps them apart.
        apart = [self.cuda_files / "include"] if self.cuda_home and self.cuda_files != self.cuda_home else []
        includes = [
            PUBLIC_HEADERS,
            *self.header_folders,
            *self.cutlass_headers,
            *apart,
            *(package / "include" for package in self.pip_packages),
        ]
        env = {"CPLUS_INCLUDE_PATH": os.pathsep.join(map(str, includes)), "LC_ALL": "C"}
        return env | ({"CUDA_HOME": str(self.cuda_home)} if self.cuda_home else {})

    @cached_property
    def digest(self) -> str:
        """A hash of the toolchain. It is equal on two machines with the same software, wherever that is installed."""
        tools = [self.cxx, os.environ.get("CC", "gcc"), *([self.nvcc] if self.cuda_home else [])]
        libraries = sorted(path.name for path in self.torch.parent.glob("nvidia_*.dist-info"))
        system = [sysconfig.get_config_var("SOABI"), os.confstr("CS_GNU_LIBC_VERSION")]
        return digest_of([_output(tool, "--version") for tool in tools], self.torch_version, libraries, system)

    @cached_property
    def installation(self) -> str:
        """Identifies the compiler binary and the place of the headers, on which a precompiled header also depends."""
        return digest_of(self.digest, Path(self.cxx).stat().st_mtime_ns, self.torch, NATIVE)

    @cached_property
    def shared_stub_flags(self) -> list[str]:
        """From CUDA 12.8, nvcc can keep a kernel template's host stub private to its object. We link to it."""
        flag = "-static-global-template-stub=false"
        return [flag] if flag.partition("=")[0] in _output(self.nvcc, "--help") else []

    def require_cuda(self) -> None:
        if not self.torch_cuda:
            raise ToolchainError(
                "This torch is a CPU-only build, and cannot build CUDA extensions. "
                "Install a CUDA build: `pip install --force-reinstall torch`."
            )
        if not self.cuda_home:
            raise ToolchainError(
                f"CUDA source needs nvcc, and none was found. Install the CUDA {self.torch_cuda} toolkit "
                "(https://developer.nvidia.com/cuda-downloads), then put nvcc on PATH or set CUDA_HOME."
            )


def find_toolchain() -> Toolchain:
    """Raises `ToolchainError` unless C++ can be built. CUDA is checked by `require_cuda`."""
    name = os.environ.get("CXX", "c++")
    cxx = shutil.which(name)
    if not cxx:
        raise ToolchainError(
            f"No C++ compiler: `{name}` is not on PATH. "
            "Install one (`apt install g++` or `dnf install gcc-c++`), or name it in CXX."
        )
    if not Path(sysconfig.get_path("include", scheme="posix_prefix"), "Python.h").exists():
        raise ToolchainError(
            "Python's C headers are missing. Install them (`apt install python3-dev` or `dnf install python3-devel`)."
        )
    spec = importlib.util.find_spec("torch")
    if not spec or not spec.origin:
        raise ToolchainError("torch is not installed. Install it: `pip install torch`.")
    torch = Path(spec.origin).resolve().parent
    if missing := [folder for folder in header_folders() if not folder.is_dir()]:
        raise ToolchainError(f"{missing[0]} is not a folder. Take it out of KERNELLOOP_INCLUDE_PATH, or mend it there.")
    return Toolchain(cxx, torch, (torch / "version.py").read_text(), _find_cuda_home(), tuple(header_folders()))


def _find_cuda_home() -> Path | None:
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = str(Path(named, "bin/nvcc")) if named else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    # The nvcc on PATH may be a link or a wrapper script. Only nvcc itself knows where its toolkit is.
    found = re.search(r"^#\$ _HERE_=(.+)$", _output(nvcc, "--dryrun", "-E", "x.cu"), re.MULTILINE)
    if not found:
        return None
    homes = [Path(named)] if named else []
    # conda's `targets` folder has a link to nvcc, which cannot compile from there.
    homes += [Path(nvcc).resolve().parents[1], Path(found[1]).parent, Path(nvcc).parents[1]]
    whole = [home.resolve() for home in homes if _toolkit_files(home)]
    return next((home for home in whole if home.parent.name != "targets"), None)


def _toolkit_files(home: Path) -> Path | None:
    places = [home, *sorted(home.glob("targets/*-linux"))]
    return next((place for place in places if (place / "include/cuda_runtime.h").exists()), None)


def _output(*argv: str) -> str:
    """Empty if the program is missing."""
    try:
        finished = subprocess.run(argv, capture_output=True, text=True, timeout=60, env=os.environ | {"LC_ALL": "C"})
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return finished.stdout + finished.stderr


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


@cache
def native_digest(*patterns: str) -> str:
    """A hash of some of our own C++ files. Each artifact names those it is made of, so changing one rebuilds little."""
    return digest_files(path for pattern in patterns for path in NATIVE.glob(pattern))


def public_headers() -> dict[str, str]:
    """Our headers that any candidate may include."""
    paths = sorted(PUBLIC_HEADERS.glob("kernelloop/*"))
    return {str(path.relative_to(PUBLIC_HEADERS)): path.read_text(encoding="utf-8") for path in paths}


def digest_files(paths: Iterable[Path]) -> str:
    return digest_of([(path.name, path.read_bytes()) for path in sorted(paths) if path.is_file()])


def digest_headers(folder: Path) -> str:
    """A hash of all that a build could include from this folder. A file is read again only once it has changed."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in filter(Path.is_file, (Path(parent, name) for name in sorted(names))):
            found.append((str(path.relative_to(folder)), _digest_at(path, path.stat().st_ctime_ns)))
    return digest_of(found)


@lru_cache(100_000)
def _digest_at(path: Path, changed_at: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
