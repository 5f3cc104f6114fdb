"""The cross-entropy of a linear layer's output, and its gradients, from a few rows of logits at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

Epilogue = tuple[tuple[str, Any], ...]
"""What the model does to the product, such as soft-capping: each a method of a tensor, and its argument."""
Weights = tuple[torch.Tensor, torch.Tensor | None]

CHUNK_ELEMENTS = {"cuda": 2**27, "cpu": 2**21}
_FEWEST_ROWS = {"cuda": 256, "cpu": 32}
"""Each chunk reads the weight and writes its gradient, so few rows would be slow."""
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


class _ChunkedLoss(torch.autograd.Function):
    """The gradients are made with the loss, which saves making each chunk's logits twice."""

    @staticmethod
    def forward(
        ctx: Any, settings: LossSettings, chunk_function: Any, copies: Weights, target: Any, *tensors: Any
    ) -> Any:
        wanted, (weight, bias) = ctx.needs_input_grad[4:], copies
        device = "cuda" if weight.is_cuda else "cpu"
        rows = max(CHUNK_ELEMENTS[device] // len(weight) // 32 * 32, _FEWEST_ROWS[device])
        hidden, wide = tensors[0].to(weight.dtype), torch.promote_types(weight.dtype, torch.float32)
        sums_in = tensors[1].dtype if len(hidden) <= _MOST_NARROW_SUMS * rows else wide
        by_hidden = torch.empty_like(hidden) if wanted[0] else None
        by_weight = torch.zeros_like(weight, dtype=sums_in) if wanted[1] else None
        by_bias = weight.new_zeros(len(weight), dtype=wide) if wanted[2] else None
        total = weight.new_zeros((), dtype=wide)
        with torch.autocast(hidden.device.type, enabled=False):
            for start in range(0, len(hidden), rows):
                part = hidden[start : start + rows].detach()
                how = (settings.epilogue, settings.ignore_index, settings.label_smoothing)
                loss, gradient = chunk_function(F.linear(part, weight, bias), target[start : start + rows], *how)
                total += loss
                if by_hidden is not None:
                    by_hidden[start : start + rows] = gradient @ weight
                if by_weight is not None and sums_in == weight.dtype:
                    by_weight.addmm_(gradient.T, part)
                elif by_weight is not None:
                    by_weight += gradient.T @ part
                if by_bias is not None:
                    by_bias += gradient.sum(0, dtype=wide)
                del gradient
        count = (target != settings.ignore_index).sum() if settings.reduction == "mean" else total.new_ones(())
        ctx.settings, ctx.dtype = settings, weight.dtype
        ctx.save_for_backward(target, count, by_hidden, by_weight, by_bias, *tensors)
        return total / count

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        target, count, *saved = ctx.saved_tensors
        if not torch.is_grad_enabled():
            scale = upstream[0] / count.clamp(min=1)
            return None, None, None, None, *(each if each is None else each * scale for each in saved[:3])

        def plain(*tensors: Any) -> torch.Tensor:
            product = F.linear(*(each if each is None else each.to(ctx.dtype) for each in tensors))  # pyright: ignore
            epilogue, ignore_index, reduction, smoothing = ctx.settings
            logits = with_epilogue(product, epilogue).to(upstream[0].dtype)
            return F.cross_entropy(
                logits, target, ignore_index=ignore_index, reduction=reduction, label_smoothing=smoothing
            )

        return None, None, None, None, *gradients_through(plain, saved[3:], upstream[0])
