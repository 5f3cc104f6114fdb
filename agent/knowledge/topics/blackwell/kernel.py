import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

KNOBS = {"TILE": [64, 128], "STAGES": [3, 4]}
TILE = 64
STAGES = 3


@triton.jit
def linear_relu(
    x, weight, bias, out, N, K: tl.constexpr, TILES: tl.constexpr, BLOCKS: tl.constexpr, TILE: tl.constexpr
):
    for turn in range(0, TILES, BLOCKS):
        # Past the last tile, a block does that one again.
        tile = tl.minimum(turn + tl.program_id(0), TILES - 1)
        top, left = tile // tl.cdiv(N, TILE) * TILE, tile % tl.cdiv(N, TILE) * TILE
        total = tl.zeros((TILE, TILE), tl.float32)
        for k in range(0, K, TILE):
            total = tl.dot(x.load([top, k]), tl.trans(weight.load([left, k])), total)
        columns = left + tl.arange(0, TILE)[None, :]
        total += tl.load(bias + columns, columns < N, 0.0).to(tl.float32)
        out.store([top, left], tl.maximum(total, 0).to(tl.float16))


class ModelNew(Model):
    def forward(self, x):
        (M, K), N = x.shape, self.linear.out_features
        out, tiles = x.new_empty(M, N), triton.cdiv(M, TILE) * triton.cdiv(N, TILE)
        blocks = min(tiles, torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 5)
        a, b, c = (
            TensorDescriptor.from_tensor(each, [TILE, TILE]) for each in (x.contiguous(), self.linear.weight, out)
        )
        linear_relu[(blocks,)](a, b, self.linear.bias, c, N, K, tiles, blocks, TILE, num_stages=STAGES)
        return out
