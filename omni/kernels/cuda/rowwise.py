"""The passes over each row between two products: the residual add with its RMS norm, SwiGLU's gate, and steering."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_GATE_TILE = 1024  # 16 bytes of a 16-bit type for each thread of four warps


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


def silu_mul(gate_up: Tensor) -> Tensor:
    """`silu(gate) * up`, from contiguous rows that hold the gate and then the up projection."""
    num_rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(num_rows, width)
    _silu_mul[num_rows, triton.cdiv(width, _GATE_TILE)](
        gate_up, out, WIDTH=width, TILE=_GATE_TILE, num_warps=4, enable_fp_fusion=True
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


def steer(rows: Tensor, weights: Tensor, indices: Tensor, vectors: Tensor, spared: Tensor) -> None:
    """In a graph every site must be ready for it, so a row that isn't steered costs only a few loads."""
    num_rows, width = rows.shape
    tile = triton.next_power_of_2(width)
    _steer[(num_rows,)](
        rows,
        weights,
        indices,
        vectors,
        spared,
        *rows.stride(),
        weights.stride(0),
        indices.stride(0),
        ROUNDS=len(weights),
        WIDTH=width,
        VECTOR_STRIDE=vectors.stride(0),
        TILE=tile,
        num_warps=min(max(tile // 256, 1), 8),
        enable_fp_fusion=True,
    )


@triton.jit(do_not_specialize=["weights", "indices", "weights_stride", "indices_stride"])
def _steer(
    rows: tl.tensor,
    weights: tl.tensor,
    indices: tl.tensor,
    vectors: tl.tensor,
    spared: tl.tensor,
    row_stride: tl.int32,
    column_stride: tl.int32,
    weights_stride: tl.int32,
    indices_stride: tl.int32,
    ROUNDS: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    change = tl.zeros([], tl.float32)
    for round_index in tl.static_range(ROUNDS):
        own = weights + round_index * weights_stride + row * 3
        change += tl.abs(tl.load(own) - 1) + tl.abs(tl.load(own + 1)) + tl.abs(tl.load(own + 2))
    if change == 0:
        return

    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    places = rows + row * row_stride + columns * column_stride
    edited = tl.load(places, mask=inside, other=0.0).to(tl.float32)
    for round_index in tl.static_range(ROUNDS):
        own = weights + round_index * weights_stride + row * 3
        index = tl.load(indices + round_index * indices_stride + row)
        vector = tl.load(vectors + index * VECTOR_STRIDE + columns, mask=inside, other=0.0)
        along = tl.load(own + 2) * tl.sum(edited * vector, axis=0)
        keep = tl.maximum(tl.load(own), tl.load(spared + index * VECTOR_STRIDE + columns, mask=inside, other=0.0))
        edited = edited * keep + (tl.load(own + 1) - along) * vector
    tl.store(places, edited.to(rows.dtype.element_ty), mask=inside)
