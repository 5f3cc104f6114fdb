"""One Triton program for each row. The log-probabilities are never stored."""

import torch.nn as nn
import triton
import triton.language as tl

KNOBS = {"WARPS": [4, 8, 16]}
WARPS = 8


@triton.jit
def loss_kernel(logits, labels, losses, classes, cap, smoothing, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < classes
    raw = tl.load(logits + row * classes + column, inside, other=0.0)
    capped = cap * (2.0 * tl.sigmoid(raw * (2.0 / cap)) - 1.0)
    # No capped logit exceeds the cap, so the row's maximum is not needed.
    log_total = cap + tl.log(tl.sum(tl.where(inside, tl.exp(capped - cap), 0.0)))
    target = smoothing / classes + tl.where(column == tl.load(labels + row), 1.0 - smoothing, 0.0)
    tl.store(losses + row, log_total - tl.sum(tl.where(inside, target * capped, 0.0)))


class ModelNew(nn.Module):
    def __init__(self, cap, smoothing):
        super().__init__()
        self.cap = cap
        self.smoothing = smoothing

    def forward(self, logits, labels):
        rows, classes = logits.shape
        losses, block = logits.new_empty(rows), triton.next_power_of_2(classes)
        loss_kernel[(rows,)](
            logits.contiguous(), labels.contiguous(), losses, classes, self.cap, self.smoothing, block, num_warps=WARPS
        )
        return losses
