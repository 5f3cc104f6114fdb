"""A problem as it is stored and sent: its files, and the user's settings for judging it."""

import hashlib
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Precision = Literal["fp32", "fp16", "bf16"]
RngContract = Literal["stream", "distribution"]


class Problem(BaseModel):
    """Everything that a judge needs of a problem. It names no path outside itself."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    name: str
    format: str = "kernelbench"
    """A key of `FORMATS`."""
    entry: str = "problem.py"
    """The file that holds the reference."""
    files: dict[str, bytes]
    """Contents by relative path."""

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

    @cached_property
    def digest(self) -> str:
        """Equal for equal contents, whatever the name."""
        total = hashlib.sha256(f"{self.format}\0{self.entry}\0".encode())
        for name, content in sorted(self.files.items()):
            total.update(name.encode() + b"\0" + hashlib.sha256(content).digest())
        return total.hexdigest()

    def write_to(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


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
