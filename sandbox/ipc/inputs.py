"""A call's inputs on their way to a runner. They are the judge's own, so their structure may travel as a pickle."""

import base64
import pickle
from typing import Any

import torch

from kernelloop.errors import ProblemError

from ...problems.captured.storage import pack, unpack
from ...problems.task import Inputs
from ...problems.tensors.kinds import as_bits, dense_parts, is_narrow_float
from ...problems.tensors.memory import put_together, take_apart, writable
from ...problems.tensors.tree import input_tensors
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


class BurstLayout:
    """The inputs of many calls. Plain tensors of one shape, as most are, are described once and written at once."""

    def __init__(self, inputs: list[Inputs], start: int) -> None:
        self._inputs, self._start = inputs, start
        self._layouts = {0: InputLayout(inputs[0], start)}
        self.pitch = self._layouts[0].end - start
        form = _plain_form(inputs[0])
        self.is_uniform = form is not None and all(_plain_form(other) == form for other in inputs[1:])
        self._columns: list[torch.Tensor] = []
        if self.is_uniform:
            self.end = start + self.pitch * len(inputs)
            rows = ([x for x in each.args if isinstance(x, torch.Tensor)] for each in inputs)
            self._columns = [torch.stack(x) if len(x) > 1 else x[0][None] for x in map(list, zip(*rows, strict=True))]
            return
        for index, each in enumerate(inputs[1:], 1):
            self._layouts[index] = InputLayout(each, self._layouts[index - 1].end)
        self.end = self._layouts[len(inputs) - 1].end

    def __len__(self) -> int:
        return len(self._inputs)

    @property
    def encoded(self) -> list[Any]:
        return [self._layouts[index].encoded for index in range(1 if self.is_uniform else len(self))]

    def of_call(self, index: int) -> InputLayout:
        if index not in self._layouts:
            self._layouts[index] = InputLayout(self._inputs[index], self._start + index * self.pitch)
        return self._layouts[index]

    def copies(self, arena: Arena) -> list[tuple[torch.Tensor, torch.Tensor]]:
        if not self.is_uniform:
            return [pair for layout in self._layouts.values() for pair in layout.copies(arena)]
        columns = [column.reshape(len(self), -1) for column in self._columns]
        return [
            (arena.view(start, column.dtype, [*column.shape], [self.pitch // column.element_size(), 1]), column)
            for (start, _, _), column in zip(self._layouts[0].encoded["blocks"], columns, strict=True)
        ]


def _plain_form(inputs: Inputs) -> list[Any] | None:
    """None unless every argument is a number, a string, or a contiguous tensor that fills a storage of its own."""
    form, storages = [], set()
    for value in inputs.args:
        if isinstance(value, int | float | str | None):
            form.append(value)
            continue
        is_dense = type(value) is torch.Tensor and value.layout == torch.strided and value.is_contiguous()
        if not is_dense or value.storage_offset() or value.is_conj() or value.data_ptr() in storages:
            return None
        if not value.numel() or is_narrow_float(value.dtype) or value.requires_grad:
            return None
        storages.add(value.data_ptr())
        form.append((value.shape, value.dtype, value.device))
    return None if inputs.kwargs else form


class ArrivedInputs:
    """In a runner. They can be made before the judge has written their values."""

    def __init__(self, encoded: Any, arena: Arena, *, copy: bool, shift: int = 0) -> None:
        """With `copy`, the model may keep them."""
        shared = [(arena.raw(start + shift, end + shift), on_host) for start, end, on_host in encoded["blocks"]]
        self.blocks = [
            torch.empty_like(block, device="cpu" if on_host else None) if copy or on_host != block.is_cpu else block
            for block, on_host in shared
        ]
        self._copies = [(own, block) for own, (block, _) in zip(self.blocks, shared, strict=True) if own is not block]
        self.inputs = Inputs(
            *unpack(base64.b64decode(encoded["structure"]), put_together(self.blocks, encoded["forms"]))
        )

    def load(self) -> None:
        for own, shared in self._copies:
            own.copy_(shared)

    def write_back(self) -> None:
        for own, shared in self._copies:
            shared.copy_(own)
