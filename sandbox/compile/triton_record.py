"""What the worker and a first pass tell each other of Triton, in two files of the pass's own folder."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field

from ..devices.targets import TargetGpu, find_target
from ..verdict import KernelResources

_TARGET, _RECORD = "target-gpu.txt", "triton-record.json"
_LARGEST_BYTES = 2**18
MOST_KERNELS = 200


class TritonRecord(BaseModel):
    """The Triton kernels that a first pass compiled.

    A runner writes it, so it is trusted only for the wording of a report.
    """

    kernels: list[KernelResources] = Field(default=[], max_length=MOST_KERNELS)
    notes: list[str] = []
    seconds: float = Field(default=0, ge=0, lt=10**6)
    failed: list[str] = []
    """Kernels of which no configuration compiled."""
    is_whole: bool = False
    """The call ran to its end, so it reaches no other kernel."""

    def write(self, folder: Path) -> None:
        (folder / _RECORD).write_text(self.model_dump_json(), encoding="utf-8")

    @staticmethod
    def read(folder: Path) -> "TritonRecord":
        """Reads the record once the pass has ended.

        It follows no link, which could lead to a file that the sandbox hides.
        """
        path = folder / _RECORD
        with suppress(OSError, ValueError):
            if not path.is_symlink() and path.is_file() and path.stat().st_size <= _LARGEST_BYTES:
                return TritonRecord.model_validate_json(path.read_bytes())
        return TritonRecord()


def write_target(folder: Path, gpu: TargetGpu) -> None:
    (folder / _TARGET).write_text(gpu.name, encoding="utf-8")


def read_target(folder: Path) -> TargetGpu | None:
    """None where the pass is for a GPU that exists."""
    return find_target((folder / _TARGET).read_text(encoding="utf-8")) if (folder / _TARGET).exists() else None
