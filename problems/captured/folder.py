"""Reads a captured folder: the module with its weights, and new inputs like the example calls."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .redraw import redrawer
from .storage import load_tensors, unpack


class Capture:
    def __init__(self, folder: Path) -> None:
        if not (folder / "capture.json").is_file():  # A candidate elsewhere that began as a copy of problem.py.
            folder = next(each for each in Path(__file__).parents if (each / "capture.json").is_file())
        self._folder = folder
        self._redrawers: dict[tuple[str, torch.device], Callable[[], list[torch.Tensor]]] = {}
        manifest = json.loads((folder / "capture.json").read_bytes())
        self._keep_integers: bool = manifest["keep_integers"]
        self.has_objects: bool = manifest["has_objects"]
        """Whether a call takes or returns more than tensors and plain values."""
        if str(folder / "source") not in sys.path:
            sys.path.insert(0, str(folder / "source"))

    def module(self, device: torch.device | None = None, instance: str = "module") -> Any:
        """A new copy, in the mode it was captured in."""
        device = device or torch.get_default_device()
        return unpack(self._structure(instance), load_tensors(self._folder / instance, device), device)

    def example(self, name: str) -> Any:
        """The saved arguments, as they were."""
        device = torch.get_default_device()
        return unpack(self._structure(name), load_tensors(self._folder / name, device), device)

    def like_example(self, name: str) -> Any:
        """New arguments, on the default device."""
        device = torch.get_default_device()
        if (name, device) not in self._redrawers:
            examples = [tensor.detach() for tensor in load_tensors(self._folder / name, device)]
            self._redrawers[name, device] = redrawer(examples, self._keep_integers)
        return unpack(self._structure(name), self._redrawers[name, device](), device)

    def _structure(self, name: str) -> bytes:
        return (self._folder / f"{name}.pickle").read_bytes()
