"""The loss head's passes over memory, in Triton. Only a GPU imports this."""

# Triton compiles the kernels, and their types are not Python's.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportOperatorIssue=false
# pyright: reportAssignmentType=false, reportCallIssue=false
import torch
import triton
import triton.language as tl

_ROW_BLOCK, _SCALE_BLOCK = 16384, 4096


@triton.jit
def logits_of(product, before, after, CAPS: tl.constexpr):
    """Also their slope. Near zero the tanh is a series, since there the exponentials cancel."""
    x, slope = product.to(tl.float32) * before, before * after
    if CAPS:
        square = x * x
        series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
        x = tl.where(square < 0.0625, series, 2 * tl.sigmoid(2 * x) - 1)
        slope = slope * (1 - x * x)
    return x * after, slope


@triton.jit(do_not_specialize=["ignore_index"])
def loss_kernel(
    product, target, losses, classes, before, after, smoothing, ignore_index,
    CAPS: tl.constexpr, SMOOTHS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    product += row * classes
    chosen = tl.load(target + row)
    is_class = (chosen >= 0) & (chosen < classes)
    own, _ = logits_of(tl.load(product + chosen, is_class, other=float("nan")), before, after, CAPS)
    highest, total, plain_sum = -3.4e38, 0.0, 0.0
    for start in range(0, classes, BLOCK):
        at = start + tl.arange(0, BLOCK)
        logits, _slope = logits_of(tl.load(product + at, at < classes, other=0.0), before, after, CAPS)
        if SMOOTHS:
            plain_sum += tl.sum(logits)
        logits = tl.where(at < classes, logits, -float("inf"))
        higher = tl.maximum(highest, tl.max(logits))
        total = total * tl.exp(highest - higher) + tl.sum(tl.exp(logits - higher))
        highest = higher
    loss = highest - own + tl.log(total)
    if SMOOTHS:
        loss = (1 - smoothing) * loss + smoothing * (highest - plain_sum / classes + tl.log(total))
    counts = chosen != ignore_index
    tl.store(losses + row, tl.where(counts, loss, 0.0))
    tl.debug_barrier()  # Every thread has read the chosen logit.
    blocks = tl.cdiv(classes, BLOCK)
    for block in range(blocks):  # From the end, which is still in the cache.
        at = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
        logits, slope = logits_of(tl.load(product + at, at < classes, other=0.0), before, after, CAPS)
        gradient = tl.exp(logits - highest) * (1 / total) - tl.where(at == chosen, 1 - smoothing, 0.0)
        tl.store(product + at, tl.where(counts, (gradient - smoothing / classes) * slope, 0.0), at < classes)


@triton.jit
def scale_kernel(x, factor, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count).to(tl.float32) * tl.load(factor), at < count)


def loss_into_gradient(
    product: torch.Tensor,
    target: torch.Tensor,
    before: float,
    caps: bool,
    after: float,
    smoothing: float,
    ignore_index: int,
) -> torch.Tensor:
    """Returns the sum of the rows' losses, and leaves its gradient in `product`. Both arguments are contiguous.

    The logits are `after * tanh(before * product)`, or without `caps` the same less the tanh.
    """
    (rows, classes), losses = product.shape, product.new_empty(len(product), dtype=torch.float32)
    block = min(triton.next_power_of_2(classes), _ROW_BLOCK)
    with torch.cuda.device_of(product):
        loss_kernel[(rows,)](
            product, target, losses, classes, before, after, smoothing, ignore_index, caps, bool(smoothing), block,
            num_warps=max(block // 512, 1),
        )  # fmt: skip
    return losses.sum()


def scaled(x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """`x` is dense. torch's own product of a narrow tensor and a wider factor takes twice as long."""
    with torch.cuda.device_of(out := torch.empty_like(x)):
        scale_kernel[(triton.cdiv(x.numel(), _SCALE_BLOCK),)](x, factor, out, x.numel(), _SCALE_BLOCK)
    return out
