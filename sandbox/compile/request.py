"""What a runner asks the worker to build, and the answer. Free of torch."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from kernelloop.record import Record

MAX_REQUEST_BYTES = 16 * 2**20
_PATH_PART = re.compile(r"[\w+][\w.+ -]{0,199}")


def _inside(path: str) -> str:
    parts = path.split("/")
    if len(parts) > 16 or not all(_PATH_PART.fullmatch(part) for part in parts):
        raise ValueError(f"{path!r} is not a plain relative path")
    return path


FileName = Annotated[str, AfterValidator(_inside)]
FlagList = Annotated[list[Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]*$")]], Field(max_length=256)]


class BuildRequest(Record):
    """One call of `load_inline` or `load`. It comes from a runner, so nothing in it is trusted."""

    name: str = Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.+-]{0,199}$")
    files: dict[FileName, str] = Field(max_length=1000)
    """The sources and the candidate's own headers. `load_inline` writes `main.cpp` and `cuda.cu`."""
    sources: list[FileName] = Field(min_length=1, max_length=64)
    """Which of `files` are compiled."""
    cflags: FlagList = Field(default_factory=list)
    cuda_cflags: FlagList = Field(default_factory=list)
    ldflags: FlagList = Field(default_factory=list)
    include_paths: FlagList = Field(default_factory=list)
    """Relative ones are folders of `files`. Absolute ones are handed to the confined compiler, and never read by us."""
    with_cuda: bool | None = None
    is_python_module: bool = True
    arch_list: str | None = Field(default=None, max_length=200, pattern=r"^[^\x00]*$")
    """`TORCH_CUDA_ARCH_LIST`, if the candidate set it."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if missing := [name for name in self.sources if name not in self.files]:
            raise ValueError(f"the source {missing[0]} is not among the files")
        if any(str(folder) in self.files for name in self.files for folder in PurePosixPath(name).parents):
            raise ValueError("one name is both a file and a folder")
        if sum(len(text.encode()) for text in self.files.values()) > MAX_REQUEST_BYTES:
            raise ValueError(f"the sources are larger than {MAX_REQUEST_BYTES // 2**20} MB")
        return self

    @property
    def uses_cuda(self) -> bool:
        return any(map(is_cuda_file, self.sources)) if self.with_cuda is None else self.with_cuda


class BuildReply(Record):
    ok: bool
    message: str = ""
    """For the `RuntimeError` of a failed build."""
    folder: str = ""
    """Holds `NAME.so` and whatever it needs."""


def is_cuda_file(name: str) -> bool:
    return name.endswith((".cu", ".cuh"))
