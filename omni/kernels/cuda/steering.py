"""Steering inside a graph, where every site must be ready for it: a row that isn't steered costs a few loads."""

import triton
import triton.language as tl
from torch import Tensor


def steer(rows: Tensor, weights: Tensor, indices: Tensor, vectors: Tensor, spared: Tensor) -> None:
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
