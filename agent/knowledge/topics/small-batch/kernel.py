import triton
import triton.language as tl

KNOBS = {"ROWS": [1, 2, 4, 8]}
ROWS = 4


@triton.jit
def gated(x, gate, up, out, N, K, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    rows, k = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    values = tl.load(x + tl.program_id(1) * K + k, k < K, 0.0)
    at, inside = rows[:, None] * K + k, (rows[:, None] < N) & (k < K)
    opened = tl.sum(tl.load(gate + at, inside, 0.0) * values, 1)
    lifted = tl.sum(tl.load(up + at, inside, 0.0) * values, 1)
    tl.store(out + tl.program_id(1) * N + rows, opened * tl.sigmoid(opened) * lifted, rows < N)


class ModelNew(Model):
    def forward(self, x):
        N, K = self.gate.weight.shape
        out, grid = x.new_empty(len(x), N), (triton.cdiv(N, ROWS), len(x))
        gated[grid](x.contiguous(), self.gate.weight, self.up.weight, out, N, K, ROWS, triton.next_power_of_2(K))
        return out
