"""Takes a transcript to another process: a line of JSON, and then the bytes of each tensor.

They pass through one small buffer. Libraries for such files make several whole copies on the host, which takes far
longer than a training step's check. Nothing is unpickled: the file comes from a process that ran a kernel.
"""

import functools
import json
from typing import Any, BinaryIO

import torch

from ...runtime.tensors.kinds import dtype_name
from .transcript import Returned, Transcript

_PIECE = 2**24
_LONGEST_OUTLINE = 2**28


def write_transcript(transcript: Transcript, file: BinaryIO) -> None:
    def outline(leaf: Any) -> Any:
        return leaf if isinstance(leaf, str) else [dtype_name(leaf.dtype), [*leaf.shape]]

    steps = [[step.caller, {path: outline(leaf) for path, leaf in step.outputs.items()}] for step in transcript]
    file.write(json.dumps(steps).encode() + b"\n")
    for tensor in (leaf for step in transcript for leaf in step.outputs.values() if isinstance(leaf, torch.Tensor)):
        for piece in _pieces_of(tensor.detach().contiguous()):
            file.write(_buffer(tensor.is_cuda)[: len(piece)].copy_(piece).numpy().data)


def read_transcript(file: Any, device: torch.device) -> Transcript:
    """Raises for a file that `write_transcript` could not have written."""

    def leaf(outline: Any) -> Any:
        if isinstance(outline, str):
            return outline
        if not isinstance(dtype := vars(torch)[outline[0]], torch.dtype):
            raise ValueError("not a dtype")
        tensor = torch.empty(outline[1], dtype=dtype, device=device)
        for piece in _pieces_of(tensor):
            if file.readinto((buffer := _buffer(tensor.is_cuda)[: len(piece)]).numpy()) != len(piece):
                raise ValueError("it ends early")
            piece.copy_(buffer)
        return tensor

    steps = json.loads(file.readline(_LONGEST_OUTLINE))
    return [Returned(str(caller), {path: leaf(each) for path, each in held.items()}) for caller, held in steps]


def _pieces_of(dense: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).split(_PIECE) if dense.numel() else ()


@functools.cache
def _buffer(for_a_gpu: bool) -> torch.Tensor:
    return torch.empty(_PIECE, dtype=torch.uint8, device="cpu", pin_memory=for_a_gpu)
