"""The one inner loop behind every matrix product: a tile of sums that stays in registers."""

from collections.abc import Iterator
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

MAX_STREAMS = min(4, TILE_ROWS)  # more would spill registers
STREAM_ROWS = MAX_STREAMS // 2

_matrix = types.Tuple([types.CPointer(types.float32), types.int64])
_BYTES = ir.VectorType(ir.IntType(8), LANES)
_UNROLL = 8
_READ_INTO_L1 = INT32(0), INT32(3), INT32(1)


def _opaque(builder: Any, pointer: Any) -> Any:
    """The same pointer, through empty assembly. LLVM's rewriting of these addresses makes the loop spill registers."""
    return builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=False)


def tile_product(width: int, *, item_bytes: int = 4, streaming: bool = False) -> Any:
    """Make `multiply(height, depth, left, right, out, accumulate, ahead, gap)`.

    It sets, or adds to, `out[:height, :width]` the product `left[:height, :depth] @ right[:depth, :width]`, for a
    height of 1 to TILE_ROWS. Each matrix is a pointer and a row stride. Every sum runs in order of depth, so a row's
    result doesn't depend on the height. Meanwhile it prefetches from `ahead`, a pointer and the bytes to move a step.

    `item_bytes` says whether `right` is float32, bfloat16 or int8. A bfloat16 row is LANES words that hold column i in
    the low half and LANES + i in the high.

    With `streaming`, the registers that a height of up to STREAM_ROWS leaves free take more right sides:
    `MAX_STREAMS // height` of them, `gap` floats apart, fill `out` side by side. A core reads memory faster from
    several places at once.
    """
    steps_per_line = max(1, 64 // (width * item_bytes))
    # LLVM moves a pass's prefetches to its start, and a burst for several lines of every stream stalls the core.
    unroll = steps_per_line if streaming else _UNROLL

    def load_right(builder: Any, row: Any) -> list[Any]:
        if item_bytes == 4:
            return [emit_load(builder, builder.gep(row, [INT32(column)])) for column in range(0, width, LANES)]
        if item_bytes == 1:
            starts = [builder.gep(row, [INT32(column // 4)]) for column in range(0, width, LANES)]
            return [builder.sitofp(emit_load(builder, start, _BYTES), FLOATS) for start in starts]
        pairs = emit_load(builder, row, WORDS)
        halves = builder.shl(pairs, WORDS(16)), builder.and_(pairs, WORDS(-1 << 16))
        return [builder.bitcast(half, FLOATS) for half in halves]

    def emit_tile(
        builder: Any, height: int, depth: Any, left: Any, right: Any, out: Any, accumulate: Any, ahead: Any, gap: Any
    ) -> None:
        integer, streams = depth.type, MAX_STREAMS // height if streaming else 1

        def row_of(matrix: Any, index: Any) -> Any:
            pointer, stride = cgutils.unpack_tuple(builder, matrix)
            return builder.gep(pointer, [builder.mul(index, stride)])

        left_rows = [_opaque(builder, row_of(left, integer(row))) for row in range(height)]
        offsets = [builder.mul(gap, integer(stream)) for stream in range(streams)]
        vectors = range(streams * width // LANES)
        sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in vectors] for _ in left_rows]
        ahead_start, ahead_stride = cgutils.unpack_tuple(builder, ahead)
        cursor = cgutils.alloca_once_value(builder, ahead_start)

        def sums_and_targets() -> Iterator[tuple[Any, Any]]:
            for row, totals in enumerate(sums):
                for vector, total in enumerate(totals):
                    yield total, builder.gep(row_of(out, integer(row)), [integer(vector * LANES)])

        def emit_step(index: Any) -> None:
            right_row = row_of(right, index)
            columns = [column for offset in offsets for column in load_right(builder, builder.gep(right_row, [offset]))]
            for left_row, totals in zip(left_rows, sums, strict=True):
                factor = emit_splat(builder, builder.load(builder.gep(left_row, [index])))
                for column, total in zip(columns, totals, strict=True):
                    builder.store(emit_multiply_add(builder, factor, column, builder.load(total)), total)

        def emit_prefetch() -> None:
            pointer = builder.load(cursor)
            for offset in offsets:
                line = builder.bitcast(builder.gep(pointer, [offset]), cgutils.voidptr_t)
                emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), line, *_READ_INTO_L1)
            distance = builder.mul(ahead_stride, integer(steps_per_line))
            moved = builder.gep(builder.bitcast(pointer, cgutils.voidptr_t), [distance])
            builder.store(_opaque(builder, builder.bitcast(moved, pointer.type)), cursor)

        with builder.if_then(accumulate):
            for total, target in sums_and_targets():
                builder.store(emit_load(builder, target), total)
        unrolled = builder.and_(depth, integer(-unroll))
        with cgutils.for_range_slice(builder, integer(0), unrolled, integer(unroll)) as (first, _):
            for step in range(unroll):
                if step % steps_per_line == 0:
                    emit_prefetch()
                emit_step(builder.add(first, integer(step)))
        with cgutils.for_range(builder, builder.and_(depth, integer(unroll - 1))) as rest:
            emit_step(builder.add(unrolled, rest.index))
        for total, target in sums_and_targets():
            emit_store(builder, target, builder.load(total))

    @instruction(types.void(types.int64, types.int64, _matrix, _matrix, _matrix, types.boolean, _matrix, types.int64))
    def multiply(builder: Any, height: Any, *arguments: Any) -> None:
        for case in range(1, (STREAM_ROWS if streaming else TILE_ROWS) + 1):
            with builder.if_then(builder.icmp_signed("==", height, height.type(case))):
                emit_tile(builder, case, *arguments)

    return multiply
