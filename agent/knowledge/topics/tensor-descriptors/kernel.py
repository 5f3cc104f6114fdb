import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

KNOBS = {"COLUMNS": [128, 256], "STAGES": [3, 4]}
COLUMNS = 128
STAGES = 3
ROWS, DEPTH = 128, 64


@triton.jit
def linear_silu(x, weight, out, M, N, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    down, across = tl.cdiv(M, ROWS), tl.cdiv(N, COLUMNS)
    row, column = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, down, across, 8)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, K, DEPTH):
        total = tl.dot(x.load([row * ROWS, k]), weight.load([column * COLUMNS, k]).T, total)
    out.store([row * ROWS, column * COLUMNS], (total * tl.sigmoid(total)).to(tl.float16))


class ModelNew(Model):
    def forward(self, x):
        (M, K), N = x.shape, self.linear.out_features
        out = x.new_empty(M, N)
        a = TensorDescriptor.from_tensor(x.contiguous(), [ROWS, DEPTH])
        b = TensorDescriptor.from_tensor(self.linear.weight, [COLUMNS, DEPTH])
        c = TensorDescriptor.from_tensor(out, [ROWS, COLUMNS])
        grid = (triton.cdiv(M, ROWS) * triton.cdiv(N, COLUMNS),)
        linear_silu[grid](a, b, c, M, N, K, ROWS, COLUMNS, DEPTH, num_warps=8, num_stages=STAGES)
        return out
