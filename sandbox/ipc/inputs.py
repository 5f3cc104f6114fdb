"""A call's inputs on their way to a runner. They are the judge's own, so their structure may travel as a pickle."""

import base64
import pickle
from typing import Any

import torch

from kernelloop.errors import ProblemError

from ...problems.captured.storage import pack, unpack
from ...problems.task import Inputs
from ...problems.tensors.contents import input_tensors
from ...runtime.tensors.kinds import as_bits, dense_parts
from ...runtime.tensors.memory import put_together, take_apart, writable
from .arena import GAP, Arena, Region


class InputLayout:
    """Gives each block of the inputs' memory a place from `start` on. Views of one block stay views of one."""

    def __init__(self, inputs: Inputs, start: int) -> None:
        try:
            structure, self._tensors = pack(tuple(inputs))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            message = f"The inputs cannot be passed to another process: {error}. Define classes at the top of a file."
            raise ProblemError(message, "unsupported_input") from None
        if odd := [type(x).__name__ for x in self._tensors if type(x) not in (torch.Tensor, torch.nn.Parameter)]:
            raise ProblemError(f"An input is a {odd[0]}, and not a plain tensor.", "unsupported_input")
        self._inputs = inputs
        self._blocks, self._forms = take_apart(self._tensors)
        self._places, self.end = [], start
        for block in self._blocks:
            self._places.append((self.end, self.end + len(block)))
            self.end += -(-len(block) // GAP) * GAP + GAP
        blocks = [(*place, block.is_cpu) for place, block in zip(self._places, self._blocks, strict=True)]
        self.encoded = {"structure": base64.b64encode(structure).decode(), "blocks": blocks, "forms": self._forms}

    def copies(self, arena: Arena) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Pairs of destination and source, each a run of bytes."""
        return [(arena.raw(*place), block) for place, block in zip(self._places, self._blocks, strict=True)]

    def gaps(self) -> list[tuple[int, int]]:
        return [(end, end + GAP) for _, end in self._places]

    def tensors_in(self, arena: Region) -> dict[str, torch.Tensor]:
        """The inputs as they stand in the arena now, by path."""
        views = put_together([arena.raw(*place) for place in self._places], self._forms)
        by_id = dict(zip(map(id, self._tensors), views, strict=True))
        return {path: by_id[id(x)] for path, x in input_tensors(self._inputs).items() if id(x) in by_id}

    def has_stray_write(self, arena: Arena) -> bool:
        """Whether memory before or between the elements of the views has changed. It is the caller's too."""
        parts = [part for tensor in self._tensors for part in dense_parts(tensor)]
        if len(parts) == len(self._blocks) and all(
            x.nbytes == len(y) for x, y in zip(parts, self._blocks, strict=True)
        ):
            return False
        after = [shared.to(block.device, copy=True) for shared, block in self.copies(arena)]
        for view, original in zip(put_together(after, self._forms), self._tensors, strict=True):
            for part, wanted in zip(dense_parts(view), dense_parts(original), strict=True):
                part, wanted = (as_bits(x) if x.element_size() == 1 else x.detach() for x in (part, wanted))
                writable(part).copy_(writable(wanted))
        return not all(map(torch.equal, after, self._blocks))


class ArrivedInputs:
    """A call's inputs as a runner sees them. They can be made before the judge has written their values."""

    def __init__(self, encoded: Any, arena: Arena, *, copy: bool, shift: int = 0, guard: int = 0) -> None:
        """With `copy`, the model may keep them. A copy takes along `guard` bytes behind each block, there and back."""
        self.blocks: list[torch.Tensor] = []
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        for start, end, on_host in encoded["blocks"]:
            block = arena.raw(start + shift, end + shift)
            if copy or on_host != block.is_cpu:
                shared = arena.raw(start + shift, end + shift + guard)
                own = torch.empty_like(shared, device="cpu" if on_host else None)
                self._copies.append((own, shared))
                block = own[: end - start]
            self.blocks.append(block)
        self.inputs = Inputs(
            *unpack(base64.b64decode(encoded["structure"]), put_together(self.blocks, encoded["forms"]))
        )

    def load(self) -> None:
        for own, shared in self._copies:
            own.copy_(shared)

    def write_back(self) -> None:
        for own, shared in self._copies:
            shared.copy_(own)
