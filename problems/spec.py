"""A problem as it is stored and sent: its files, and the user's settings for judging it."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, model_validator

from .blobs import Blob, FileSet, content_of, is_source

Precision = Literal["fp32", "fp16", "bf16"]
RngContract = Literal["stream", "distribution"]


class Problem(BaseModel):
    """Everything that a judge needs of a problem. It names no path outside itself."""

    model_config = ConfigDict(frozen=True)

    name: str
    format: str = "kernelbench"
    """A key of `FORMATS`."""
    entry: str = "problem.py"
    """The file that holds the reference."""
    files: Annotated[Mapping[str, bytes], PlainValidator(lambda files: FileSet(files))]
    """Contents by relative path. Indexing reads a file whole, so take `data` for those that may be large."""

    @model_validator(mode="after")
    def _paths_stay_inside(self) -> Self:
        for name in self.files:
            path = PurePosixPath(name)
            if not path.parts or path.is_absolute() or ".." in path.parts or "\0" in name:
                raise ValueError(f"{name!r} is not a relative path inside the problem")
        if self.entry not in self.files:
            raise ValueError(f"the problem has no file {self.entry!r}")
        return self

    @property
    def source(self) -> str:
        return self.files[self.entry].decode(errors="replace")

    @property
    def data(self) -> dict[str, Blob]:
        """The files that are not source, such as weights, unread."""
        contents = {name: content_of(self.files, name) for name in self.files if name != self.entry}
        return {name: Blob.of(content) for name, content in contents.items() if not is_source(name, content)}

    @property
    def sources(self) -> dict[str, bytes]:
        """All its other files."""
        data = self.data
        return {name: self.files[name] for name in self.files if name not in data}

    @cached_property
    def digest(self) -> str:
        """Equal for equal contents, whatever the name."""
        total = hashlib.sha256(f"{self.format}\0{self.entry}\0".encode())
        for name, digest in sorted(FileSet(self.files).digests().items()):
            total.update(name.encode() + b"\0" + bytes.fromhex(digest))
        return total.hexdigest()

    def write_to(self, folder: Path) -> None:
        for name in self.files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                file.writelines(Blob.of(content_of(self.files, name)).chunks())


class Tolerance(BaseModel):
    """A fixed bound, `atol + rtol * abs(expected)`, in place of the calibrated one."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    atol: float = Field(default=0.0, ge=0)
    rtol: float = Field(default=0.0, ge=0)


class ProblemSettings(BaseModel):
    """How the user wants a problem read. What is left unset follows the problem's own declarations."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    rng: RngContract | None = None
    """`stream`: the same seed gives the same output. `distribution`: outputs pass statistical tests."""
    tolerances: dict[Literal["fp64", "fp32", "fp16", "bf16"], Tolerance] = Field(default_factory=dict)
    """Fixed bounds by the precision of the output."""
    allow_tf32: bool | None = None
    """Unset means torch's default: on for convolutions, off for matmul."""
    precision: Precision | None = None
    """Cast the models and the floating-point inputs to this."""
    sizes: dict[str, int | list[int]] = Field(default_factory=dict)
    """New values for the problem's module-level sizes."""
    backward: bool = False
    """Check and time gradients."""
    allow_reused_outputs: bool = False
    """A call may overwrite what an earlier one returned."""
    weights: Literal["seed", "copy"] = "seed"
    """`seed`: both models are built under one seed. `copy`: the candidate also loads the reference's `state_dict`."""
    candidate_class: str = Field(default="ModelNew", pattern=r"^[A-Za-z_]\w{0,99}$")
    """The name of the class that the candidate defines."""
