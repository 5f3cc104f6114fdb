"""Which GPUs a request is built for, and whether that includes the one that will run it."""

import re
from dataclasses import dataclass

from ..request import BuildRequest
from .compilers import Toolchain

DEFAULT_ARCH = "9.0"
"""Compiled for when there is no GPU to ask."""
_LISTED = re.compile(r"(\d+)\.(\d[af]?)(\+PTX)?")
_TARGET = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")


@dataclass(frozen=True)
class Targets:
    arch_list: str
    """For `TORCH_CUDA_ARCH_LIST`."""
    flags: list[str] | None
    """What torch makes of that list. None if only torch can read it."""


def pin_native(request: BuildRequest, arch: str) -> BuildRequest:
    """Replaces `-arch=native` with the device's architecture, since confined compilers cannot see the GPU."""
    own = f"sm_{arch.replace('.', '')}"
    text = "\0".join(request.cuda_cflags)
    pinned = re.sub(r"(?<![\w])(-arch|--gpu-architecture)([= \0])native\b", rf"\1\g<2>{own}", text)
    return request if pinned == text else request.model_copy(update={"cuda_cflags": pinned.split("\0")})


def choose_targets(request: BuildRequest, arch: str) -> Targets:
    arch_list = arch if request.arch_list in (None, "", "native") else request.arch_list
    if any("arch" in flag and "TORCH_EXTENSION_NAME" not in flag for flag in request.cuda_cflags):
        return Targets(arch_list, [])
    flags = set()
    for entry in arch_list.replace(" ", ";").split(";"):
        if not (listed := _LISTED.fullmatch(entry)):
            return Targets(arch_list, None)
        number = listed[1] + listed[2]
        flags.add(f"-gencode=arch=compute_{number},code=sm_{number}")
        if listed[3]:
            flags.add(f"-gencode=arch=compute_{number},code=compute_{number}")
    return Targets(arch_list, sorted(flags))


def unknown_to_torch(request: BuildRequest, targets: Targets, toolchain: Toolchain) -> str | None:
    """An error for a target that nvcc knows and torch refuses.

    Such a kernel would pass here, and fail to build once it is exported.
    """
    for listed in _LISTED.finditer(request.arch_list or "") if targets.flags and toolchain.known_arches else ():
        if (name := f"{listed[1]}.{listed[2]}") not in toolchain.known_arches:
            number = name.replace(".", "")
            return (
                f"error: Unknown CUDA arch ({name}): this torch does not accept it in TORCH_CUDA_ARCH_LIST. "
                f"Put -gencode=arch=compute_{number},code=sm_{number} in extra_cuda_cflags instead."
            )
    return None


def wrong_gpu(request: BuildRequest, targets: Targets, arch: str) -> str | None:
    """An error if the flags build only for another GPU.

    Such code builds, and then every launch fails, often in silence.
    """
    text = " ".join([*(targets.flags or []), *request.cuda_cflags])
    codes = re.findall(r"(?:code[= ]|\bcode\s+)([\[\\\"'\w,\]]+)", text)
    shorthand = re.findall(r"(?:(?<!\S)-arch|--gpu-architecture)[= ]\s*(\S+)", text)
    if not re.search(r"(?<!\S)(-code|--gpu-code)\b", text):
        # Alone, -arch=sm_80 also embeds PTX, which later GPUs can compile.
        codes += shorthand + [name.replace("sm_", "compute_") for name in shorthand]
    found = _TARGET.findall(" ".join(codes))
    major, minor = map(int, arch.split("."))
    if not found or any(name.startswith("all") for name in shorthand) or any(_runs(t, major, minor) for t in found):
        return None
    names = ", ".join(sorted({f"sm_{target[1]}{target[2]}{target[3]}" for target in found}))
    cause = "TORCH_CUDA_ARCH_LIST" if targets.flags else "the architecture flag in extra_cuda_cflags"
    return (
        f"error: the extension is built for another GPU ({names}), and this one is sm_{major}{minor}. "
        f"Remove {cause}, or name this GPU there."
    )


def _runs(target: tuple[str, str, str, str], major: int, minor: int) -> bool:
    kind, built, suffix = target[0], (int(target[1]), int(target[2])), target[3]
    if suffix == "a":
        return built == (major, minor)
    if kind == "sm" or suffix == "f":
        return built[0] == major and built[1] <= minor
    return built <= (major, minor)
