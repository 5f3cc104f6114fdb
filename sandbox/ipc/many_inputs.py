"""The inputs of many calls. Plain tensors of one shape, as most are, are kept, described and written as one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...problems.task import Inputs
from ...runtime.tensors.kinds import is_narrow_float
from .arena import Arena
from .inputs import InputLayout


class _TensorForm(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class StackedInputs(Sequence[Inputs]):
    """One column for each tensor argument. Apart, thousands of small tensors would take as many trips to the driver."""

    def __init__(self, form: list[Any], columns: list[torch.Tensor], count: int) -> None:
        self.form, self.columns, self._count = form, columns, count
        self._unstacked: dict[int, Inputs] = {}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        """One call's inputs are as they were drawn, each in a storage of its own. A slice shares our memory."""
        chosen = range(self._count)[index]
        if isinstance(chosen, range):
            return StackedInputs(self.form, [column[index] for column in self.columns], len(chosen))
        if chosen not in self._unstacked:
            rows = (column[chosen] for column in self.columns)
            args = [_unstacked(next(rows), each) if isinstance(each, _TensorForm) else each for each in self.form]
            self._unstacked[chosen] = Inputs(tuple(args), {})
        return self._unstacked[chosen]


def stacked(inputs: list[Inputs]) -> Sequence[Inputs]:
    """The list itself, unless all are plain and alike."""
    form = _plain_form(inputs[0])
    if form is None or any(_plain_form(other) != form for other in inputs[1:]):
        return inputs
    rows = ([x for x in each.args if isinstance(x, torch.Tensor)] for each in inputs)
    columns = [torch.stack(x) if len(x) > 1 else x[0][None] for x in map(list, zip(*rows, strict=True))]
    return StackedInputs(form, columns, len(inputs))


def joined(parts: list[Sequence[Inputs]]) -> Sequence[Inputs]:
    if len(parts) == 1:
        return parts[0]
    stacks = [part for part in parts if isinstance(part, StackedInputs)]
    if len(stacks) < len(parts) or any(stack.form != stacks[0].form for stack in stacks):
        return [inputs for part in parts for inputs in part]
    columns = [torch.cat(pieces) for pieces in zip(*(stack.columns for stack in stacks), strict=True)]
    return StackedInputs(stacks[0].form, columns, sum(map(len, stacks)))


class BurstLayout:
    """Gives each call's inputs a place from `start` on."""

    def __init__(self, inputs: Sequence[Inputs], start: int) -> None:
        self._inputs, self._start = inputs, start
        self._layouts = {0: InputLayout(inputs[0], start)}
        self.pitch = self._layouts[0].end - start
        self.is_uniform = isinstance(inputs, StackedInputs)
        if self.is_uniform:
            self.end = start + self.pitch * len(inputs)
            return
        for index, each in enumerate(inputs[1:], 1):
            self._layouts[index] = InputLayout(each, self._layouts[index - 1].end)
        self.end = self._layouts[len(inputs) - 1].end

    @property
    def encoded(self) -> list[Any]:
        return [self._layouts[index].encoded for index in range(1 if self.is_uniform else len(self._inputs))]

    def of_call(self, index: int) -> InputLayout:
        if index not in self._layouts:
            self._layouts[index] = InputLayout(self._inputs[index], self._start + index * self.pitch)
        return self._layouts[index]

    def copies(self, arena: Arena) -> list[tuple[torch.Tensor, torch.Tensor]]:
        if not isinstance(self._inputs, StackedInputs):
            return [pair for layout in self._layouts.values() for pair in layout.copies(arena)]
        columns = [column.reshape(len(column), -1) for column in self._inputs.columns]
        return [
            (arena.view(start, column.dtype, [*column.shape], [self.pitch // column.element_size(), 1]), column)
            for (start, _, _), column in zip(self._layouts[0].encoded["blocks"], columns, strict=True)
        ]


def _unstacked(row: torch.Tensor, form: _TensorForm) -> torch.Tensor:
    """Stacking may have changed the strides of dimensions of length 1, by which torch chooses a memory format."""
    own = row if row.untyped_storage().nbytes() == row.nbytes else row.clone(memory_format=torch.contiguous_format)
    return own.as_strided(form.shape, form.stride)


def _plain_form(inputs: Inputs) -> list[Any] | None:
    """None unless every argument is a number, a string, or a contiguous tensor that fills a storage of its own."""
    form, storages = [], set()
    for value in inputs.args:
        if isinstance(value, int | float | str | None):
            form.append(value)
            continue
        is_dense = type(value) is torch.Tensor and value.layout == torch.strided and value.is_contiguous()
        if not is_dense or value.storage_offset() or value.is_conj() or value.is_neg() or value.data_ptr() in storages:
            return None
        if not value.numel() or is_narrow_float(value.dtype) or value.requires_grad:
            return None
        storages.add(value.data_ptr())
        form.append(_TensorForm(value.shape, value.stride(), value.dtype, value.device))
    return None if inputs.kwargs else form
