"""Forward and backward passes of a model, in each of the ways in which people use autograd."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ...runtime.tensors.tree import map_tensors, tensors
from ..task import Inputs
from ..tensors.contents import input_tensors

Tensors = list[torch.Tensor]
_PADDING = 16
"""Elements beside each row of a slice. So many keep its alignment."""


@dataclass(frozen=True)
class ForwardPass:
    output: Any
    sources: dict[str, torch.Tensor]
    """The floating-point inputs and the parameters that require a gradient, by label."""

    def gradients(self, upstream: Tensors, **how: bool) -> Tensors:
        outputs, sources = [*floating(tensors(self.output)).values()], [*self.sources.values()]
        if [output.shape for output in outputs] != [gradient.shape for gradient in upstream]:
            got, wanted = ([list(x.shape) for x in side] for side in (outputs, upstream))
            raise RuntimeError(f"The floating-point outputs have shapes {got}, and should have {wanted}.")
        linked = [index for index, output in enumerate(outputs) if output.requires_grad]
        if not linked:
            advice = "A custom kernel needs a torch.autograd.Function with a backward."
            raise RuntimeError(f"No output has a gradient. {advice}")
        found = torch.autograd.grad(
            [outputs[at] for at in linked], sources, [upstream[at] for at in linked], allow_unused=True, **how
        )
        return [torch.zeros_like(source) if x is None else x for source, x in zip(sources, found, strict=True)]

    def labelled(self, gradients: Tensors, kind: str = "gradient") -> dict[str, torch.Tensor]:
        return {f"{kind} of {label}": x.detach() for label, x in zip(self.sources, gradients, strict=True)}


@dataclass(frozen=True)
class Passes:
    """Each public method is one use, and returns the tensors to compare."""

    call: Callable[[Inputs], Any]
    parameters: dict[str, torch.Tensor]
    inputs: Inputs
    upstream: Tensors

    def once(self) -> dict[str, Any]:
        made = self._forward(self.inputs)
        gradients = made.gradients(self.upstream)
        return {"forward": map_tensors(torch.Tensor.detach, made.output), **made.labelled(gradients)}

    def with_layout(self, layout: str) -> dict[str, Any]:
        """The gradients for an upstream gradient of this layout, added to the plain ones.

        Alone, an expanded one often cancels and leaves only rounding.
        """
        plain = _copies(self._forward(self.inputs).gradients(self.upstream))
        made = self._forward(self.inputs)
        found = made.gradients([LAYOUTS[layout](x) if x.ndim and x.numel() else x for x in self.upstream])
        return made.labelled([one + other for one, other in zip(plain, found, strict=True)])

    def with_retained_graph(self) -> dict[str, Any]:
        made = self._forward(self.inputs)
        first = _copies(made.gradients(self.upstream, retain_graph=True))
        second = made.gradients([x * -2 for x in self.upstream])
        return made.labelled(first) | made.labelled(second, "second backward's gradient")

    def with_other_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        first, second = self._forward(self.inputs), self._forward(Inputs(args, kwargs))
        found = first.labelled(_copies(first.gradients(self.upstream)), "first call's gradient")
        return found | second.labelled(second.gradients(self.upstream), "second call's gradient")

    def with_frozen(self, labels: Sequence[str]) -> dict[str, Any]:
        with _frozen([x for label, x in self.parameters.items() if label in labels]):
            made = self._forward(self.inputs, labels)
            gradients = made.gradients(self.upstream)
        return {"forward": map_tensors(torch.Tensor.detach, made.output), **made.labelled(gradients)}

    def with_penalty(self) -> dict[str, Any]:
        """The gradients of a loss with a term that depends on the first gradients."""
        made, upstream = self._forward(self.inputs), [x.detach().requires_grad_() for x in self.upstream]
        first = made.gradients(upstream, create_graph=True)
        leaves = [*made.sources.values(), *upstream]
        before = [leaf.grad for leaf in leaves]
        try:
            for leaf, start in zip(leaves, [*first, *upstream], strict=True):
                leaf.grad = start.detach().clone()
            # Not `autograd.grad`, which passes over the node by which `once_differentiable` refuses.
            if linked := [x for x in first if x.requires_grad]:
                torch.autograd.backward(linked, [_fixed_pattern(x) for x in linked])
            labels = [*made.sources, *(f"upstream gradient {number}" for number in range(len(upstream)))]
            return {f"second derivative for {label}": x.grad for label, x in zip(labels, leaves, strict=True)}
        finally:
            for leaf, gradient in zip(leaves, before, strict=True):
                leaf.grad = gradient

    def _forward(self, given: Inputs, frozen: Sequence[str] = ()) -> ForwardPass:
        inputs = map_tensors(lambda x: x.detach().requires_grad_(_is_floating(x)), given)
        sources = floating(input_tensors(inputs)) | self.parameters
        for label in frozen:
            sources.pop(label).requires_grad_(False)
        return ForwardPass(self.call(inputs), sources)


def floating(named: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in named.items() if _is_floating(tensor)}


def _is_floating(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _copies(gradients: Tensors) -> Tensors:
    """Clones the gradients. Whether a later pass may overwrite a result is judged separately."""
    return [x.clone() for x in gradients]


def _fixed_pattern(like: torch.Tensor) -> torch.Tensor:
    """Exact in every type, and takes nothing from the generators."""
    return ((torch.arange(like.numel(), device=like.device) % 7 - 3) / 4).reshape(like.shape).to(like.dtype)


@contextmanager
def _frozen(parameters: Tensors) -> Iterator[None]:
    try:
        for parameter in parameters:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_()


def _transposed(gradient: torch.Tensor) -> torch.Tensor:
    if gradient.ndim == 1:
        return torch.stack([gradient, -gradient], 1)[:, 0]
    backwards = [*reversed(range(gradient.ndim))]
    return gradient.permute(backwards).contiguous().permute(backwards)


def _sliced(gradient: torch.Tensor) -> torch.Tensor:
    return torch.cat([gradient.new_ones(*gradient.shape[:-1], _PADDING), gradient], -1)[..., _PADDING:]


# An expanded gradient is a view of a whole one, so a kernel that takes it for dense is wrong and does not crash.
LAYOUTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "transposed": _transposed,
    "a slice of wider rows, as after torch.cat": _sliced,
    "expanded from one value, as after .sum()": lambda x: x[(0,) * x.ndim].expand_as(x),
    "expanded along its first dimension, as after .sum(0)": lambda x: x[:1].expand_as(x),
}
