"""The inner loop of attention's and adapters' products: a tile of sums that stays in registers."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from numba import types
from numba.core import cgutils

from omni.kernels.cpu.simd import (
    FLOATS,
    LANES,
    TILE_ROWS,
    Pointer,
    emit_load,
    emit_multiply_add,
    emit_opaque,
    emit_prefetch,
    emit_splat,
    emit_store,
    routine,
)
from omni.kernels.cpu.team import compile_function, function_caller
from omni.kernels.cpu.widening import emit_widened
from omni.kernels.interface import BLOCK_SIZE

NUM_SIDES = 4 if LANES == 16 else 1  # as many as the registers take
TILE_WIDTH = NUM_SIDES * BLOCK_SIZE

_floats = types.CPointer(types.float32)
_matrix = types.Tuple([_floats, types.int64])
_sides = types.UniTuple(_floats, 4)
_TILE = types.void(types.int64, types.int64, _matrix, _sides, types.int64, _matrix, types.int64, _sides)
_UNROLL = 8 // NUM_SIDES


def _emit_tile(builder: Any, dtype: torch.dtype, height: int, *arguments: Any) -> None:
    depth, left, rights, right_stride, out, accumulate, aheads = arguments
    integer = depth.type
    rights, aheads = (cgutils.unpack_tuple(builder, each)[:NUM_SIDES] for each in (rights, aheads))

    def row_of(matrix: Any, index: int) -> Any:
        pointer, stride = cgutils.unpack_tuple(builder, matrix)
        return builder.gep(pointer, [builder.mul(integer(index), stride)])

    left_rows = [emit_opaque(builder, row_of(left, row)) for row in range(height)]
    sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(TILE_WIDTH // LANES)] for _ in left_rows]

    def sums_and_targets() -> Iterator[tuple[Any, Any]]:
        for row, totals in enumerate(sums):
            for vector, total in enumerate(totals):
                yield total, builder.gep(row_of(out, row), [integer(vector * LANES)])

    def emit_step(index: Any) -> None:
        start = builder.mul(index, right_stride)
        offsets = [builder.add(start, integer(lane * dtype.itemsize // 4)) for lane in range(0, BLOCK_SIZE, LANES)]
        columns = [emit_widened(builder, builder.gep(right, [offset]), dtype) for right in rights for offset in offsets]
        for ahead in aheads:
            emit_prefetch(builder, builder.gep(ahead, [start]))
        for left_row, totals in zip(left_rows, sums, strict=True):
            factor = emit_splat(builder, builder.load(builder.gep(left_row, [index])))
            for column, total in zip(columns, totals, strict=True):
                builder.store(emit_multiply_add(builder, factor, column, builder.load(total)), total)

    with builder.if_then(cgutils.is_true(builder, accumulate)):
        for total, target in sums_and_targets():
            builder.store(emit_load(builder, target), total)
    unrolled = builder.and_(depth, integer(-_UNROLL))
    with cgutils.for_range_slice(builder, integer(0), unrolled, integer(_UNROLL)) as (first, _):
        for step in range(_UNROLL):
            emit_step(builder.add(first, integer(step)))
    with cgutils.for_range(builder, builder.and_(depth, integer(_UNROLL - 1))) as rest:
        emit_step(builder.add(unrolled, rest.index))
    for total, target in sums_and_targets():
        emit_store(builder, target, builder.load(total))


def _emit_tiles(dtype: torch.dtype, builder: Any, height: Any, *arguments: Any) -> None:
    for case in range(1, TILE_ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", height, height.type(case))):
            _emit_tile(builder, dtype, case, *arguments)


@cache
def tile_of(dtype: torch.dtype) -> int:
    """The address of `tile(height, depth, left, rights, right_stride, out, accumulate, aheads)`, for `multiply_tile`.

    It sets, or adds to, `out[:height, :TILE_WIDTH]` the products of `left[:height, :depth]` with the first NUM_SIDES of
    `rights`, each `[depth, BLOCK_SIZE]` of this dtype. `left` and `out` are each a pointer and a row stride, and
    strides count words of four bytes. The height is 1 to TILE_ROWS. Every sum runs in order of depth, so a row's result
    doesn't depend on the height. Meanwhile it prefetches `aheads`, which are as `rights`.
    """
    return compile_function(f"sides {dtype}", _TILE, partial(_emit_tiles, dtype))


multiply_tile = function_caller(_TILE)


@routine
def column_sides(start: Pointer, first: int, width: int, step: int = BLOCK_SIZE) -> tuple[Pointer, ...]:
    """The sides of a tile, `step` words apart, from this word of a matrix's rows on. The last side stands in for any
    that are missing."""
    last = (width - 1) // step * step
    a, b, c = min(first + step, last), min(first + 2 * step, last), min(first + 3 * step, last)
    return start + first, start + a, start + b, start + c
