"""The residual add and the RMS norm that follows it, in one pass over the row."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def add_rms_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    if not residual.is_contiguous():
        raise ValueError(f"the residual has strides {residual.stride()}: it is updated in place, so make it contiguous")
    num_rows, width = residual.shape
    tile = triton.next_power_of_2(width)
    out = torch.empty_like(residual)
    _add_rms_norm[(num_rows,)](
        residual,
        None if update is None else update.contiguous(),
        weight,
        out,
        float(eps),
        WIDTH=width,
        TILE=tile,
        num_warps=min(max(tile // 256, 1), 8),
        enable_fp_fusion=True,
    )
    return out


@triton.jit
def _add_rms_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, mask=inside, other=0.0).to(tl.float32)
    row = tl.load(residual + offsets, mask=inside, other=0.0)
    if update is not None:
        # The norm reads the rounded sum, which is the hidden state that taps see.
        addend = tl.load(update + offsets, mask=inside, other=0.0)
        row = (row.to(tl.float32) + addend.to(tl.float32)).to(residual.dtype.element_ty)
        tl.store(residual + offsets, row, mask=inside)
    wide = row.to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide, axis=0) / WIDTH + eps) * gain
    tl.store(out + offsets, normed.to(out.dtype.element_ty), mask=inside)
