"""The cross-entropy of a linear layer's output, and its gradients, from a few rows of logits at a time."""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .host_copies import HostCopies

Epilogue = tuple[tuple[str, Any], ...]
"""What the model does to the product, such as soft-capping: each a method of a tensor, and its argument."""
Weights = tuple[torch.Tensor, torch.Tensor | None]

CHUNK_ELEMENTS = {"cuda": 2**27, "cpu": 2**21}
_FEWEST_ROWS = {"cuda": 256, "cpu": 32}
"""Each chunk reads the weight and writes its gradient, so few rows would be slow."""
_ROUND_ROWS = 64
_MOST_NARROW_SUMS = 8
"""Up to so many chunks are added up in the weight's own type. More would lose too much in bf16."""


class LossSettings(NamedTuple):
    epilogue: Epilogue
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0


def with_epilogue(logits: torch.Tensor, epilogue: Epilogue) -> torch.Tensor:
    for name, value in epilogue:
        logits = getattr(logits, name)(*([] if value is None else [value]))
    return logits


def loss_and_gradient(
    product: torch.Tensor, target: torch.Tensor, epilogue: Epilogue, ignore_index: int, smoothing: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum of these rows' losses, and its gradient by the product. Inductor makes one kernel of it."""
    logits, slope = product.to(torch.promote_types(product.dtype, torch.float32)), 1.0
    for name, value in epilogue:
        if name == "tanh":
            logits = logits.tanh()
            slope = slope * (1 - logits * logits)
        elif name != "to":
            factor = value if name == "mul" else 1 / value
            logits, slope = logits * factor, slope * factor
    counts, log_probabilities = (target != ignore_index)[:, None], logits.log_softmax(-1)
    chosen, classes = torch.where(counts, target[:, None], 0), product.shape[-1]
    losses = -log_probabilities.gather(-1, chosen)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * log_probabilities.mean(-1, keepdim=True)
    is_chosen = torch.arange(classes, device=product.device) == chosen
    gradient = log_probabilities.exp_().add_(is_chosen, alpha=smoothing - 1).sub_(smoothing / classes).mul_(slope)
    return torch.where(counts, losses, 0).sum(), gradient.masked_fill_(~counts, 0).to(product.dtype)


def kernel_form(epilogue: Epilogue) -> tuple[float, bool, float] | None:
    """A factor, whether a tanh follows, and the factor after that. None if it is more than that."""
    factors = [1.0]
    for name, value in epilogue:
        if name == "tanh":
            factors.append(1.0)
        elif name != "to":
            factors[-1] *= value if name == "mul" else 1 / value
    return None if len(factors) > 2 else (factors[0], len(factors) == 2, [*factors, 1.0][1])


def _kernels_for(tensor: torch.Tensor) -> Any:
    has_kernels = tensor.is_cuda and tensor.dtype != torch.float64 and importlib.util.find_spec("triton")
    return importlib.import_module(".loss_kernels", __package__) if has_kernels else None


class _RowsThatCount:
    """Puts them first. Prompts and padding are often a third of a batch, and need no logits."""

    def __init__(self, target: torch.Tensor, ignore_index: int, classes: int) -> None:
        self.order = (target == ignore_index).argsort(stable=True)
        self._ignore_index, self._classes = ignore_index, classes
        self._labels = HostCopies(target)

    def count(self) -> int:
        """On a GPU it waits for the labels, and rounds up, since cuBLAS takes long to plan for each new size."""
        (labels,) = self._labels.wait()
        counted = labels[labels != self._ignore_index]
        if len(wrong := counted[(counted < 0) | (counted >= self._classes)]):
            raise IndexError(f"Target {int(wrong[0])} is out of bounds.")
        return -(-len(counted) // _ROUND_ROWS) * _ROUND_ROWS if self.order.is_cuda else len(counted)


def chunked_cross_entropy(
    hidden: torch.Tensor, weights: Weights, copies: Weights, target: torch.Tensor, settings: LossSettings,
    chunk_function: Callable[..., Any],
) -> torch.Tensor:  # fmt: skip
    """`copies` are the weights in the type of the product. `chunk_function` does what `loss_and_gradient` does."""
    loss: Any = _ChunkedLoss.apply(settings, chunk_function, copies, target, hidden, *weights)
    return loss


def gradients_through(function: Callable[..., Any], tensors: Sequence[Any], upstream: torch.Tensor) -> list[Any]:
    """By plain autograd, so that they can be differentiated again."""
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        # On aliases, or a tied weight's gradient would include its path through the input.
        aliases = [each if each is None else each.view_as(each) for each in tensors]
        wanted = [each is not None and each.requires_grad for each in aliases]
        sources: list[Any] = [each for each, is_wanted in zip(aliases, wanted, strict=True) if is_wanted]
        found = iter(torch.autograd.grad(function(*aliases), sources, upstream, create_graph=is_recorded))
    return [next(found) if is_wanted else None for is_wanted in wanted]


class _Gradients(NamedTuple):
    """Of the sum of the losses. None for one that is not wanted."""

    hidden: torch.Tensor | None
    weight: torch.Tensor | None
    bias: torch.Tensor | None


def _in_chunks(
    hidden: torch.Tensor, weights: Weights, target: torch.Tensor, chunk: Callable[..., Any], wanted: Sequence[bool],
    own_dtype: torch.dtype, count: Callable[[], int],
) -> tuple[torch.Tensor, _Gradients]:  # fmt: skip
    """`chunk` gives the loss and the gradient of some rows' products. `own_dtype` is that of the weight that trains.

    Only the first `count()` rows matter. That is asked after the first chunk, which keeps the GPU busy meanwhile.
    """
    (weight, bias), device = weights, "cuda" if hidden.is_cuda else "cpu"
    # The head copies its weight afterwards. On a GPU, a chunk of that size leaves its memory to the copy.
    rows = max(CHUNK_ELEMENTS[device] // len(weight) // 32 * 32, _FEWEST_ROWS[device], weight.shape[1] * hidden.is_cuda)
    wide = torch.promote_types(weight.dtype, torch.float32)
    sums_in = own_dtype if len(hidden) <= _MOST_NARROW_SUMS * rows else wide
    adds_in_product = sums_in == weight.dtype
    total, found = weight.new_zeros((), dtype=wide), _Gradients(
        hidden.new_zeros(hidden.shape) if wanted[0] else None,
        (torch.empty_like if adds_in_product else torch.zeros_like)(weight, dtype=sums_in) if wanted[1] else None,
        weight.new_zeros(len(weight), dtype=wide) if wanted[2] else None,
    )  # fmt: skip
    start, end = 0, len(hidden)
    while start < end:
        part = hidden[own := slice(start, min(start + rows, end))]
        loss, gradient = chunk(F.linear(part, weight, bias), target[own])
        total += loss
        if found.hidden is not None:
            torch.mm(gradient, weight, out=found.hidden[own])
        if found.weight is not None and adds_in_product:
            found.weight.addmm_(gradient.T, part, beta=int(start > 0))
        elif found.weight is not None:
            found.weight.add_(gradient.T @ part)
        if found.bias is not None:
            found.bias.add_(gradient.sum(0, dtype=wide))
        del gradient
        start, end = start + rows, end if start else min(count(), end)
    return total, found


class _ChunkedLoss(torch.autograd.Function):
    """The gradients are made with the loss, which saves making each chunk's logits twice."""

    @staticmethod
    def forward(
        ctx: Any, settings: LossSettings, chunk_function: Any, copies: Weights, target: Any, *tensors: Any
    ) -> Any:
        hidden = tensors[0].detach().to(copies[0].dtype)
        is_captured = target.is_cuda and torch.cuda.is_current_stream_capturing()  # Then nothing may wait.
        kept = None if is_captured else _RowsThatCount(target, settings.ignore_index, len(copies[0]))
        kernels, form = _kernels_for(hidden), kernel_form(settings.epilogue)
        if kept and not (kernels and form):  # Only our kernel is safe with a label that is out of bounds.
            kept.count()

        def chunk(product: torch.Tensor, labels: torch.Tensor) -> Any:
            if kernels and form:
                return kernels.loss_into_gradient(
                    product, labels, *form, settings.label_smoothing, settings.ignore_index
                ), product
            return chunk_function(product, labels, settings.epilogue, settings.ignore_index, settings.label_smoothing)

        rows, labels = (hidden, target) if kept is None else (hidden[kept.order], target[kept.order])
        counted = kept.count if kept else lambda: len(rows)
        with torch.autocast(hidden.device.type, enabled=False):
            total, found = _in_chunks(rows, copies, labels, chunk, ctx.needs_input_grad[4:], tensors[1].dtype, counted)
        if kept is not None and found.hidden is not None:
            found = found._replace(hidden=torch.empty_like(hidden).index_copy_(0, kept.order, found.hidden))
        count = (target != settings.ignore_index).sum() if settings.reduction == "mean" else total.new_ones(())
        ctx.settings, ctx.dtype = settings, hidden.dtype
        ctx.save_for_backward(target, count, *found, *tensors)
        return total / count

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        target, count, *saved = ctx.saved_tensors
        if not torch.is_grad_enabled():
            scale, kernels = upstream[0] / count.clamp(min=1), _kernels_for(upstream[0])
            scaled = kernels.scaled if kernels else torch.mul
            return None, None, None, None, *(each if each is None else scaled(each, scale) for each in saved[:3])

        def plain(*tensors: Any) -> torch.Tensor:
            product = F.linear(*(each if each is None else each.to(ctx.dtype) for each in tensors))  # pyright: ignore
            epilogue, ignore_index, reduction, smoothing = ctx.settings
            logits = with_epilogue(product, epilogue).to(upstream[0].dtype)
            return F.cross_entropy(
                logits, target, ignore_index=ignore_index, reduction=reduction, label_smoothing=smoothing
            )

        return None, None, None, None, *gradients_through(plain, saved[3:], upstream[0])
