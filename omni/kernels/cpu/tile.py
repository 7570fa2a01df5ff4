"""The one inner loop behind every matrix product: a tile of sums that stays in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from omni.kernels.cpu.simd import (
    FLOATS,
    INT32,
    LANES,
    TILE_ROWS,
    WORDS,
    emit_call,
    emit_load,
    emit_multiply_add,
    emit_splat,
    emit_store,
    instruction,
)

_floats = types.CPointer(types.float32)
_matrix = types.Tuple([_floats, types.int64])
_UNROLL = 2


def tile_product(width: int, *, bfloat16: bool = False) -> Any:
    """Make `multiply(height, depth, left, right, out, accumulate, ahead)`.

    It sets, or adds to, `out[:height, :width]` the product `left[:height, :depth] @ right[:depth, :width]`, for a
    height of 1 to TILE_ROWS. Each matrix is a pointer and a row stride. Every sum runs in order of depth, so a row's
    result doesn't depend on the height. Meanwhile it prefetches from `ahead`, a pointer and a stride in bytes.

    With `bfloat16`, a row of `right` is LANES words that hold column i in the low half and LANES + i in the high.
    """

    def load_right(builder: Any, row: Any) -> list[Any]:
        if not bfloat16:
            return [emit_load(builder, builder.gep(row, [INT32(column)])) for column in range(0, width, LANES)]
        pairs = emit_load(builder, row, WORDS)
        halves = builder.shl(pairs, WORDS(16)), builder.and_(pairs, WORDS(-1 << 16))
        return [builder.bitcast(half, FLOATS) for half in halves]

    def emit_tile(
        builder: Any, height: int, depth: Any, left: Any, right: Any, out: Any, accumulate: Any, ahead: Any
    ) -> None:
        integer = depth.type

        def row_of(matrix: Any, index: Any) -> Any:
            pointer, stride = cgutils.unpack_tuple(builder, matrix)
            return builder.gep(pointer, [builder.mul(index, stride)])

        left_rows = [row_of(left, integer(row)) for row in range(height)]
        sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(width // LANES)] for _ in left_rows]
        targets = [
            (total, builder.gep(row_of(out, integer(row)), [integer(column * LANES)]))
            for row in range(height)
            for column, total in enumerate(sums[row])
        ]
        with builder.if_then(accumulate):
            for total, target in targets:
                builder.store(emit_load(builder, target), total)

        def emit_step(index: Any) -> None:
            columns = load_right(builder, row_of(right, index))
            for left_row, totals in zip(left_rows, sums, strict=True):
                factor = emit_splat(builder, builder.load(builder.gep(left_row, [index])))
                for column, total in zip(columns, totals, strict=True):
                    builder.store(emit_multiply_add(builder, factor, column, builder.load(total)), total)

        ahead_pointer, ahead_stride = cgutils.unpack_tuple(builder, ahead)
        ahead_bytes = builder.bitcast(ahead_pointer, cgutils.voidptr_t)
        unrolled = builder.and_(depth, integer(-_UNROLL))
        with cgutils.for_range_slice(builder, integer(0), unrolled, integer(_UNROLL)) as (first, _):
            for step in range(_UNROLL):
                index = builder.add(first, integer(step))
                if step % (2 if bfloat16 and LANES == 8 else 1) == 0:
                    address = builder.gep(ahead_bytes, [builder.mul(index, ahead_stride)])
                    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(3), INT32(1))
                emit_step(index)
        with cgutils.for_range(builder, builder.and_(depth, integer(_UNROLL - 1))) as rest:
            emit_step(builder.add(unrolled, rest.index))
        for total, target in targets:
            emit_store(builder, target, builder.load(total))

    @instruction(types.void(types.int64, types.int64, _matrix, _matrix, _matrix, types.boolean, _matrix))
    def multiply(builder: Any, height: Any, *arguments: Any) -> None:
        for case in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", height, height.type(case))):
                emit_tile(builder, case, *arguments)

    return multiply
