"""The gate of a SwiGLU feed-forward layer."""

import triton
import triton.language as tl
from torch import Tensor

_TILE = 1024  # 16 bytes of a 16-bit type for each thread of four warps


def silu_mul(gate_up: Tensor) -> Tensor:
    """`silu(gate) * up`, from contiguous rows that hold the gate and then the up projection."""
    num_rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(num_rows, width)
    _silu_mul[num_rows, triton.cdiv(width, _TILE)](
        gate_up, out, WIDTH=width, TILE=_TILE, num_warps=4, enable_fp_fusion=True
    )
    return out


@triton.jit
def _silu_mul(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    source = gate_up + row * (2 * WIDTH) + columns
    gate = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(source + WIDTH, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty), mask=inside)
