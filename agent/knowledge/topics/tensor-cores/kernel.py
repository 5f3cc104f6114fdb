import triton
import triton.language as tl

KNOBS = {"TILE": [64, 128], "STAGES": [3, 4]}
TILE = 64
STAGES = 3


@triton.jit
def linear_relu(x, weight, bias, out, M, N, K: tl.constexpr, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, 64):
        k = start + tl.arange(0, 64)
        a = tl.load(x + rows * K + k[None, :], (rows < M) & (k[None, :] < K), 0.0)
        b = tl.load(weight + columns * K + k[:, None], (columns < N) & (k[:, None] < K), 0.0)
        total = tl.dot(a, b, total)
    total += tl.load(bias + columns, columns < N).to(tl.float32)
    tl.store(out + rows * N + columns, tl.maximum(total, 0), (rows < M) & (columns < N))


class ModelNew(Model):
    def forward(self, x):
        (M, K), N = x.shape, self.linear.out_features
        out, grid = x.new_empty(M, N), (triton.cdiv(M, TILE), triton.cdiv(N, TILE))
        linear_relu[grid](x.contiguous(), self.linear.weight, self.linear.bias, out, M, N, K, TILE, num_stages=STAGES)
        return out
