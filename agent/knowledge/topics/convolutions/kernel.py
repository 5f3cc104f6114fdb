import torch
import triton
import triton.language as tl

KNOBS = {"PIXELS": [64, 128]}
PIXELS = 64


@triton.jit
def conv_relu_pool(
    x, weight, bias, out, pixels, H, W, C: tl.constexpr, K: tl.constexpr, PIXELS: tl.constexpr, BLOCK_K: tl.constexpr
):
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    k = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    c = tl.arange(0, C)  # With many channels, or no power of 2, loop over masked blocks of them.
    image, top, left = pixel // (W // 2) // (H // 2), pixel // (W // 2) % (H // 2) * 2, pixel % (W // 2) * 2
    best = tl.full((PIXELS, BLOCK_K), -float("inf"), tl.float32)
    for place in range(4):
        total = tl.zeros((PIXELS, BLOCK_K), tl.float32)
        for tap in range(9):
            row, column = top + place // 2 + tap // 3 - 1, left + place % 2 + tap % 3 - 1
            inside = (pixel < pixels) & (row >= 0) & (row < H) & (column >= 0) & (column < W)
            a = tl.load(x + ((image * H + row) * W + column) * C + c[None, :], inside, 0.0)
            b = tl.load(weight + (k * 9 + tap) * C + c[:, None], k < K, 0.0)
            total = tl.dot(a, b, total)
        best = tl.maximum(best, total)
    # The bias and relu keep the order of values, so they can follow the pool.
    best += tl.load(bias + k, k < K, 0.0).to(tl.float32)
    tl.store(out + pixel * K + k, tl.maximum(best, 0), (pixel < pixels) & (k < K))


class ModelNew(Model):
    def forward(self, x):
        (N, C, H, W), K = x.shape, self.conv.out_channels
        x, weight = (each.contiguous(memory_format=torch.channels_last) for each in (x, self.conv.weight))
        out, pixels = x.new_empty(N, H // 2, W // 2, K), N * (H // 2) * (W // 2)
        grid = (triton.cdiv(pixels, PIXELS), triton.cdiv(K, 32))
        conv_relu_pool[grid](x, weight, self.conv.bias, out, pixels, H, W, C, K, PIXELS, 32)
        return out.permute(0, 3, 1, 2)
