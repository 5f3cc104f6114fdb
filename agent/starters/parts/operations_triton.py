"""Fused parts of a transformer, for fp32, fp16 and bf16. All arithmetic is done in fp32."""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

linear = torch.nn.functional.linear


@functools.cache
def overlaps(device):
    """From Hopper on, a kernel can start while the one before it runs. These take less time to run than to start."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9


compiled = {}


def launch(kernel, grid, tensors, numbers, constants, **options):
    """Triton's own lookup of a compiled kernel takes longer than these run. No number may be specialised on."""
    addresses = [None if x is None else x.data_ptr() for x in tensors]
    kinds = [x is None or (x.dtype, x.get_device(), at % 16) for x, at in zip(tensors, addresses, strict=True)]
    if (found := compiled.get(key := (id(kernel), constants, *kinds))) is None:
        compiled[key] = kernel[grid](*tensors, *numbers, *constants, **options)
        return
    stream = torch._C._cuda_getCurrentRawStream(kinds[0][1])
    found.run(*grid, stream, found.function, found.packed_metadata, None, None, None, *addresses, *numbers, *constants)


@triton.jit
def prefetch(start, first, count, total):
    """Up to 16 KB into the L2 cache. That is safe even while the kernel before this one writes there."""
    steps = tl.arange(0, 128) * (1024 // start.dtype.element_ty.primitive_bitwidth)
    at = tl.minimum(first + tl.minimum(steps, count - 1), total - 1)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [(start + at).to(tl.int64)], tl.int32, False, 1)


@triton.jit
def take_turn():
    """Nothing may be loaded or stored before this."""
    gdc_wait()
    gdc_launch_dependents()


@triton.jit
def wide(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def norm_kernel(x, residual, weight, out, totals, width, eps, offset, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    row = wide(x + at, inside)
    if residual is not None:
        row += wide(residual + at, inside)
        tl.store(totals + at, row, inside)
    scale = tl.rsqrt(tl.sum(row * row) / width + eps)
    tl.store(out + at, row * scale * (wide(weight + column, inside) + offset), inside)


def rms_norm(x, residual, weight, eps, offset):
    """With a residual, the sum is normalised, and returned too."""
    out, totals, width = torch.empty_like(x), x if residual is None else torch.empty_like(x), x.shape[-1]
    block = 1 << (width - 1).bit_length()
    launch(norm_kernel, (x.numel() // width, 1, 1), (x, residual, weight, out, totals), (), (width, eps, offset, block))
    return out, totals


@triton.jit
def products(
    x, norm, weight, bias, line, lines, eps, offset, WIDTH: tl.constexpr, LINES: tl.constexpr, STEP: tl.constexpr
):
    """The norm's scale is common to the whole row, so it is applied to the sums."""
    sums, squares = tl.zeros([LINES, STEP], tl.float32), tl.zeros([STEP], tl.float32)
    for start in range(0, WIDTH, STEP):
        column = start + tl.arange(0, STEP)
        row = wide(x + column, column < WIDTH)
        if norm is not None:
            squares += row * row
            row *= wide(norm + column, column < WIDTH) + offset
        tile = weight + line[:, None].to(tl.int64) * WIDTH + column[None, :]
        sums += wide(tile, (line < lines)[:, None] & (column < WIDTH)[None, :]) * row[None, :]
    result = tl.sum(sums, 1)
    if norm is not None:
        result *= tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    if bias is not None:
        result += wide(bias + line, line < lines)
    return result


@triton.jit
def project_kernel(
    x, out, w0, w1, w2, b0, b1, b2, norm, residual, counter, eps, offset,
    N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr, LINES: tl.constexpr, STEP: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    # The blocks of one weight's lines are next to each other for all rows, so that they share it in the cache.
    row, block = tl.program_id(0), tl.program_id(1)
    x += row * WIDTH
    line = block * LINES + tl.arange(0, LINES)
    second: tl.constexpr = (N0 + LINES - 1) // LINES * LINES
    third: tl.constexpr = second + (N1 + LINES - 1) // LINES * LINES
    if OVERLAPS:
        first = block.to(tl.int64) * LINES
        if first < second:
            prefetch(w0, first * WIDTH, LINES * WIDTH, N0 * WIDTH)
            if ACTIVATION:
                prefetch(w1, first * WIDTH, LINES * WIDTH, N1 * WIDTH)
        elif first < third:
            prefetch(w1, (first - second) * WIDTH, LINES * WIDTH, N1 * WIDTH)
        else:
            prefetch(w2, (first - third) * WIDTH, LINES * WIDTH, N2 * WIDTH)
        take_turn()
    if ACTIVATION:
        gate = products(x, norm, w0, b0, line, N0, eps, offset, WIDTH, LINES, STEP)
        if ACTIVATION == 1:
            gate *= tl.sigmoid(gate)
        elif ACTIVATION == 2:
            gate *= tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate))
        else:
            gate *= 0.5 + 0.5 * tl.erf(gate * 0.7071067812)
        result = gate * products(x, norm, w1, b1, line, N0, eps, offset, WIDTH, LINES, STEP)
        at, inside = row * N0 + line, line < N0
    else:
        if block * LINES < second:
            result = products(x, norm, w0, b0, line, N0, eps, offset, WIDTH, LINES, STEP)
            at, inside = line, line < N0
        elif block * LINES < third:
            result = products(x, norm, w1, b1, line - second, N1, eps, offset, WIDTH, LINES, STEP)
            at, inside = N0 + line - second, line - second < N1
        else:
            result = products(x, norm, w2, b2, line - third, N2, eps, offset, WIDTH, LINES, STEP)
            at, inside = N0 + N1 + line - third, line - third < N2
        at += row * (N0 + N1 + N2)
    if residual is not None:
        result += wide(residual + at, inside)
    tl.store(out + at, result, inside)
    if counter is not None:  # noqa: SIM102 (only this test is settled when the kernel is compiled)
        if row + block == 0:
            tl.store(counter, tl.load(counter) + 1)


def projector(weights, biases, norm, eps, offset, activation):
    """Returns a function for a few rows times each weight."""
    width, sizes, missing = weights[0].shape[1], [each.shape[0] for each in weights], 3 - len(weights)
    columns = sizes[0] if activation else sum(sizes)
    # Enough blocks to fill the GPU, and no more than a grid can hold.
    lines, step = (4, 2048) if columns <= 4096 else (16, 256)
    blocks = sum(-(-size // lines) for size in (sizes[:1] if activation else sizes))
    held, early = (*weights, *weights[:1] * missing, *biases, *[None] * missing, norm), overlaps(weights[0].device)
    step = min(step, 1 << (width - 1).bit_length())
    constants = (eps, offset, *sizes, *[0] * missing, width, activation, lines, step, early)

    def project(x, residual, counter):
        *rows, found = x.shape
        if found != width:
            raise ValueError(f"The input has {found} columns, and the weights have {width}.")
        out, grid = x.new_empty((*rows, columns)), (x.numel() // width, blocks, 1)
        launch(project_kernel, grid, (x, out, *held, residual, counter), (), constants, launch_pdl=early)
        return out

    return project


@triton.jit
def rotated(head, norm, cos, sin, eps, offset, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    partner, inside = (i + SIZE // 2) % SIZE, i < SIZE
    own, other = wide(head + i, inside), wide(head + partner, inside)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(own * own) / SIZE + eps)
        own *= scale * (wide(norm + i, inside) + offset)
        other *= scale * (wide(norm + partner, inside) + offset)
    return own * wide(cos + i, inside) + tl.where(i < SIZE // 2, -other, other) * wide(sin + i, inside)


@triton.jit(do_not_specialize=["past", "turn_stride", "mask_stride"])
def attend_kernel(
    qkv, cos, sin, keys, values, new_keys, new_values, out, position, mask, q_norm, k_norm,
    eps, offset, scale, past, turn_stride, mask_stride,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
    IS_BOOLEAN: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    batch, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    group, writes = head // (HEADS // GROUPS), head % (HEADS // GROUPS) == 0
    if OVERLAPS:
        first, share = (batch * GROUPS + group) * past * SIZE, past * SIZE // (HEADS // GROUPS) + 1
        prefetch(keys, first + head % (HEADS // GROUPS) * share, share, first + past * SIZE)
        prefetch(values, first + head % (HEADS // GROUPS) * share, share, first + past * SIZE)
        take_turn()
    if position is not None:
        place, length = tl.load(position).to(tl.int32), past
    else:
        place, length = past, past + 1
    qkv += batch * (HEADS + 2 * GROUPS) * SIZE
    cos, sin = cos + batch * turn_stride, sin + batch * turn_stride
    i = tl.arange(0, BLOCK)
    query = rotated(qkv + head * SIZE, q_norm, cos, sin, eps, offset, SIZE, BLOCK) * scale
    key = rotated(qkv + (HEADS + group) * SIZE, k_norm, cos, sin, eps, offset, SIZE, BLOCK).to(qkv.dtype.element_ty)
    value = tl.load(qkv + (HEADS + GROUPS + group) * SIZE + i, i < SIZE, other=0.0)
    old, new = (batch * GROUPS + group) * past * SIZE, (batch * GROUPS + group) * length * SIZE

    highest, total, mixed = -3.4e38, 0.0, tl.zeros([BLOCK], tl.float32)
    start = 0
    while start < length:
        t = start + tl.arange(0, STEP)
        tile, is_new = t[:, None] * SIZE + i[None, :], (t == place)[:, None]
        inside = (t < length)[:, None] & (i < SIZE)[None, :]
        # The new token comes from registers, so no head waits for the one that writes it.
        k = tl.where(is_new, key[None, :], tl.load(keys + old + tile, inside & ~is_new, other=0.0))
        v = tl.where(is_new, value[None, :], tl.load(values + old + tile, inside & ~is_new, other=0.0))
        stored = inside & writes
        if position is not None:
            stored &= is_new
        tl.store(new_keys + new + tile, k, stored)
        tl.store(new_values + new + tile, v, stored)
        scores, counts = tl.sum(k.to(tl.float32) * query[None, :], 1), t < length
        if mask is not None:
            if IS_BOOLEAN:
                counts &= tl.load(mask + batch * mask_stride + t, counts, other=0) != 0
            else:
                scores += wide(mask + batch * mask_stride + t, counts)
        scores = tl.where(counts, scores, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores))
        shares, fading = tl.exp(scores - higher), tl.exp(highest - higher)
        total = total * fading + tl.sum(shares)
        mixed = mixed * fading + tl.sum(shares[:, None] * v.to(tl.float32), 0)
        highest = higher
        start += STEP
    tl.store(out + (batch * HEADS + head) * SIZE + i, mixed / tl.where(total == 0, 1.0, total), i < SIZE)


def attend(qkv, cos, sin, keys, values, position, mask, q_norm, k_norm, eps, offset, scale):
    """One new token. With a `position` the cache is written there. Without one, longer copies of it are returned."""
    batch, groups, past, size = keys.shape
    heads, block = qkv.shape[-1] // size - 2 * groups, 1 << (size - 1).bit_length()
    new_keys, new_values = keys, values
    if position is None:
        new_keys, new_values = keys.new_empty(longer := (batch, groups, past + 1, size)), keys.new_empty(longer)
    out, early = qkv.new_empty((batch, 1, heads * size)), past > 0 and overlaps(qkv.device)
    mask_stride = mask.shape[-1] if mask is not None and mask.shape[0] > 1 else 0
    launch(
        attend_kernel, (batch, heads, 1),
        (qkv, cos, sin, keys, values, new_keys, new_values, out, position, mask, q_norm, k_norm),
        (eps, offset, scale, past, size if cos.shape[0] > 1 else 0, mask_stride),
        (heads, groups, size, block, 16384 // block, mask is not None and mask.dtype == torch.bool, early),
        launch_pdl=early, num_warps=8,
    )  # fmt: skip
    return out, new_keys, new_values
