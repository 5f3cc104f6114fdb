"""Splits any object into its structure, as a pickle, and its tensors, which are stored as safetensors."""

import io
import json
import pickle
from collections.abc import Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from .places import laid_out, places_of

SCRIPT_MODULE = "captured_script"
"""The name under which definitions from `__main__` are saved."""


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, definitions: list[Any]) -> None:
        super().__init__(file, protocol=4)
        self.tensors: list[torch.Tensor] = []
        self._indices: dict[int, int] = {}
        self._definitions = definitions

    def persistent_id(self, obj: Any) -> int | str | None:
        if isinstance(obj, torch.device):
            return str(obj)
        if not isinstance(obj, torch.Tensor):
            return None
        # Tied weights are one tensor, and stay so.
        if id(obj) not in self._indices:
            self._indices[id(obj)] = len(self.tensors)
            self.tensors.append(obj)
        return self._indices[id(obj)]

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType) or "__wrapped__" in getattr(obj, "__dict__", ()):
            self._definitions.append(obj)
        return NotImplemented


class _Unpacker(pickle.Unpickler):
    def __init__(self, structure: bytes, tensors: Sequence[torch.Tensor], device: torch.device | None) -> None:
        super().__init__(io.BytesIO(structure))
        self._tensors = tensors
        self._device = device

    def persistent_load(self, pid: int | str) -> torch.Tensor | torch.device:
        return (self._device or torch.device(pid)) if isinstance(pid, str) else self._tensors[pid]

    def find_class(self, module_name: str, global_name: str, /) -> Any:
        return super().find_class(SCRIPT_MODULE if module_name == "__main__" else module_name, global_name)


def is_plain(value: Any) -> bool:
    """Whether this is only tensors and JSON values, in tuples, lists and dicts."""
    if type(value) is dict:
        return all(type(key) is str and is_plain(item) for key, item in value.items())
    if type(value) in (tuple, list):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, torch.Tensor)


def pack(value: Any, definitions: list[Any] | None = None) -> tuple[bytes, list[torch.Tensor]]:
    """The classes and functions that the structure refers to are appended to `definitions`."""
    file = io.BytesIO()
    packer = _Packer(file, [] if definitions is None else definitions)
    packer.dump(value)
    return file.getvalue(), packer.tensors


def unpack(structure: bytes, tensors: Sequence[torch.Tensor], device: torch.device | None = None) -> Any:
    """Every `torch.device` in the structure becomes `device`, if one is given."""
    return _Unpacker(structure, tensors, device).load()


def save(value: Any, stem: Path, definitions: list[Any]) -> list[torch.Tensor]:
    structure, tensors = pack(value, definitions)
    stem.with_suffix(".pickle").write_bytes(structure)
    notes = [
        {
            "place": place,
            "trainable": tensor.requires_grad if isinstance(tensor, torch.nn.Parameter) else None,
            "complex": tensor.is_complex(),
        }
        for tensor, place in zip(tensors, places_of(tensors), strict=True)
    ]
    flat = [torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor for tensor in tensors]
    stored = {
        str(i): x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for i, x in enumerate(flat)
    }
    save_file(stored, stem.with_suffix(".safetensors"), {"tensors": json.dumps(notes)})
    return tensors


def load_tensors(stem: Path, device: torch.device) -> list[torch.Tensor]:
    """With the memory layout that they had."""
    with torch.device("cpu"), safe_open(stem.with_suffix(".safetensors"), "pt") as file:
        notes = json.loads(file.metadata()["tensors"])
        stored = [file.get_tensor(str(index)) for index in range(len(notes))]
    values = [torch.view_as_complex(x) if note["complex"] else x for x, note in zip(stored, notes, strict=True)]
    tensors = laid_out(values, [note["place"] for note in notes], device)
    return [
        tensor if note["trainable"] is None else torch.nn.Parameter(tensor, note["trainable"])
        for tensor, note in zip(tensors, notes, strict=True)
    ]
