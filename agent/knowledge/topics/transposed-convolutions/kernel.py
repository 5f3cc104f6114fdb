import torch
import triton
import triton.language as tl

KNOBS = {"PIXELS": [64, 128]}
PIXELS = 64
WINDOW, STRIDE, PADDING = tl.constexpr(3), tl.constexpr(2), tl.constexpr(1)


@triton.jit
def upsample_sigmoid(
    x, weight, bias, out, pixels, H, W, C: tl.constexpr, K: tl.constexpr, PIXELS: tl.constexpr, BLOCK_K: tl.constexpr
):
    # Here the output is exactly STRIDE times the input, so each phase has one output for each input pixel.
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    k, c = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :], tl.arange(0, C)
    phase_y, phase_x = tl.program_id(2) // STRIDE, tl.program_id(2) % STRIDE
    image, y, x_at = pixel // W // H, pixel // W % H, pixel % W
    total = tl.zeros((PIXELS, BLOCK_K), tl.float32)
    for step_y in range((WINDOW + STRIDE - 1) // STRIDE):
        for step_x in range((WINDOW + STRIDE - 1) // STRIDE):
            tap_y = (phase_y + PADDING) % STRIDE + step_y * STRIDE
            tap_x = (phase_x + PADDING) % STRIDE + step_x * STRIDE
            if (tap_y < WINDOW) & (tap_x < WINDOW):
                row, column = y + (phase_y + PADDING) // STRIDE - step_y, x_at + (phase_x + PADDING) // STRIDE - step_x
                inside = (pixel < pixels) & (row >= 0) & (row < H) & (column >= 0) & (column < W)
                a = tl.load(x + ((image * H + row) * W + column) * C + c[None, :], inside, 0.0)
                b = tl.load(weight + ((tap_y * WINDOW + tap_x) * K + k) * C + c[:, None], k < K, 0.0)
                total = tl.dot(a, b, total)
    total += tl.load(bias + k, k < K, 0.0).to(tl.float32)
    place = ((image * H + y) * STRIDE + phase_y) * W * STRIDE + x_at * STRIDE + phase_x
    tl.store(out + place * K + k, tl.sigmoid(total), (pixel < pixels) & (k < K))


class ModelNew(Model):
    def forward(self, x):
        (N, C, H, W), K, stride = x.shape, self.conv.out_channels, STRIDE.value
        x, weight = x.contiguous(memory_format=torch.channels_last), self.conv.weight.permute(2, 3, 1, 0).contiguous()
        out = x.new_empty(N, H * stride, W * stride, K)
        grid = (triton.cdiv(N * H * W, PIXELS), triton.cdiv(K, 32), stride * stride)
        upsample_sigmoid[grid](x, weight, self.conv.bias, out, N * H * W, H, W, C, K, PIXELS, 32)
        return out.permute(0, 3, 1, 2)
