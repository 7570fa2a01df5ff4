"""The inner loops of weight products: one for each layout and arithmetic, compiled when a model first needs it."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from numba import types
from numba.core import cgutils

from omni.kernels.cpu import narrow
from omni.kernels.cpu.panels import PANEL_VECTORS, PANEL_WIDTH, Layout
from omni.kernels.cpu.simd import (
    FLOATS,
    LANES,
    TILE_ROWS,
    WORDS,
    emit_load,
    emit_multiply_add,
    emit_offset,
    emit_opaque,
    emit_prefetch,
    emit_splat,
    emit_store,
)
from omni.kernels.cpu.team import compile_function, function_caller
from omni.kernels.cpu.widening import StripReader, groups_per_strip, piece_inputs
from omni.kernels.schemes import STRIP

_MAX_STORES = 12

_floats, _int = types.CPointer(types.float32), types.int64
TILE = types.void(_int, _int, _int, _floats, _int, _floats, _int, _floats, _floats, _int)
_WIDEN = types.void(_int, _int, _floats, _floats)
call_tile, call_widen = function_caller(TILE), function_caller(_WIDEN)


class _Strip(NamedTuple):
    """One strip of one panel, and the rows that meet it."""

    builder: Any
    layout: Layout
    reader: StripReader
    rows: list[Any]  # a pointer into each
    sums: list[list[Any]]  # a pointer for each row and vector
    prefetch: Callable[[Any, int], None]  # for this part of the strip, out of so many


@cache
def tile_for(layout: Layout, is_narrow: bool) -> int:
    """The address of `tile(height, num_streams, num_strips, rows, row_stride, panel, gap, sums, ahead, pace)`.

    It adds to `sums[num_streams, height, PANEL_WIDTH]` the products of the rows with panels that lie `gap` words
    apart, in turns, since a core reads memory faster from several places at once. Every sum runs in order of input, so
    a row's result doesn't depend on the height. Meanwhile it prefetches from `ahead`, at `pace` bytes a strip.
    """
    emit_strip = _emit_floats if not is_narrow else _emit_bytes if layout.scheme else _emit_pairs
    row_words = narrow.strip_words(layout) if is_narrow else STRIP

    def emit(builder: Any, height: Any, *arguments: Any) -> None:
        for case in range(1, rows_per_tile(layout, is_narrow) + 1):
            with builder.if_then(builder.icmp_signed("==", height, height.type(case))):
                _emit_tile(builder, layout, emit_strip, row_words, case, *arguments)

    return compile_function(f"tile {layout} {is_narrow}", TILE, emit)


def rows_per_tile(layout: Layout, is_narrow: bool) -> int:
    """Unpacking takes registers, but AVX-512's dot product of bytes needs few."""
    return TILE_ROWS if layout.scheme is None or (is_narrow and LANES == 16) else min(4, TILE_ROWS)


@cache
def widen_for(layout: Layout) -> int:
    """The address of `widen(first_strip, num_strips, panel, out)`, which writes those strips as float32."""

    def emit(builder: Any, first_strip: Any, num_strips: Any, panel: Any, out: Any) -> None:
        integer, size = num_strips.type, piece_inputs(layout)
        with cgutils.for_range(builder, num_strips) as strips:
            reader = StripReader(builder, layout, panel, builder.add(first_strip, strips.index))
            with cgutils.for_range(builder, integer(STRIP // size)) as pieces:
                first = builder.add(builder.mul(strips.index, integer(STRIP)), builder.mul(pieces.index, integer(size)))
                target = builder.gep(out, [builder.mul(first, integer(PANEL_WIDTH))])
                for index, vectors in enumerate(reader.floats(reader.start_of(pieces.index))):
                    for vector, weights in enumerate(vectors):
                        place = integer(index * PANEL_WIDTH + vector * LANES)
                        emit_store(builder, builder.gep(target, [place]), weights)

    return compile_function(f"widen {layout}", _WIDEN, emit)


def _emit_tile(
    builder: Any, layout: Layout, emit_strip: Callable[[_Strip], None], row_words: int, height: int, *arguments: Any
) -> None:
    num_streams, num_strips, rows, row_stride, panel, gap, sums, ahead, pace = arguments
    integer = pace.type

    def at(pointer: Any, index: Any, stride: Any) -> Any:
        return builder.gep(pointer, [builder.mul(index, stride)])

    def prefetch(cursor: Any, part: Any, num_parts: int) -> None:
        size = builder.udiv(pace, integer(num_parts))
        emit_paced_prefetch(builder, emit_opaque(builder, emit_offset(builder, cursor, builder.mul(part, size))), size)

    def emit_turn(strip: Any, stream: Any, own_sums: list[Any]) -> None:
        cursor = emit_offset(builder, at(ahead, stream, gap), builder.mul(strip, pace))
        first_row = emit_opaque(builder, at(rows, strip, integer(row_words)))
        own_rows = [emit_opaque(builder, at(first_row, integer(row), row_stride)) for row in range(height)]
        by_row = [own_sums[row * PANEL_VECTORS :][:PANEL_VECTORS] for row in range(height)]
        reader = StripReader(builder, layout, at(panel, stream, gap), strip)
        emit_strip(_Strip(builder, layout, reader, own_rows, by_row, partial(prefetch, cursor)))

    # Several streams take turns a strip at a time. A lone one keeps its float sums in registers to its end.
    turn = builder.select(builder.icmp_signed("==", num_streams, integer(1)), num_strips, integer(1))
    with (
        cgutils.for_range_slice(builder, integer(0), num_strips, turn) as (first, _),
        cgutils.for_range(builder, num_streams) as streams,
    ):
        own_sums = at(sums, streams.index, integer(height * PANEL_WIDTH))
        stored = kept = [at(own_sums, integer(index), integer(LANES)) for index in range(height * PANEL_VECTORS)]
        if emit_strip is not _emit_bytes:  # whose integer sums fill the registers
            kept = [cgutils.alloca_once_value(builder, emit_load(builder, each)) for each in stored]
        with cgutils.for_range(builder, turn) as strips:
            emit_turn(builder.add(first, strips.index), streams.index, kept)
        for target, total in zip(stored, kept, strict=True) if kept is not stored else ():
            emit_store(builder, target, builder.load(total))


def emit_paced_prefetch(builder: Any, start: Any, num_bytes: Any) -> None:
    with cgutils.for_range_slice(builder, num_bytes.type(0), num_bytes, num_bytes.type(64)) as (offset, _):
        emit_prefetch(builder, emit_opaque(builder, emit_offset(builder, start, offset)))


def _emit_pieces(strip: _Strip, num_words: int, weights_of: Callable[[Any], Any], dot: Callable[..., Any]) -> None:
    """For float sums. A piece takes `num_words` of each row, and `weights_of` its start gives the vectors for each."""
    builder, num_pieces = strip.builder, STRIP // piece_inputs(strip.layout)
    with cgutils.for_range(builder, cgutils.intp_t(num_pieces)) as pieces:
        strip.prefetch(pieces.index, num_pieces)
        first = builder.mul(pieces.index, cgutils.intp_t(num_words))
        for index, vectors in enumerate(weights_of(strip.reader.start_of(pieces.index))):
            for row, own in zip(strip.rows, strip.sums, strict=True):
                inputs = emit_splat(builder, builder.load(builder.gep(row, [builder.add(first, first.type(index))])))
                for weights, total in zip(vectors, own, strict=True):
                    builder.store(dot(builder, inputs, weights, builder.load(total)), total)


def _emit_floats(strip: _Strip) -> None:
    _emit_pieces(strip, piece_inputs(strip.layout), strip.reader.floats, emit_multiply_add)


def _emit_pairs(strip: _Strip) -> None:
    count = piece_inputs(strip.layout) // 2
    _emit_pieces(
        strip, count, lambda start: map(partial(strip.reader.words, start), range(count)), narrow.emit_pair_dot
    )


def _emit_bytes(strip: _Strip) -> None:
    """A tall tile takes half its vectors at a time, since a long run of stores holds up the next products."""
    size = PANEL_VECTORS // 2 if len(strip.rows) * PANEL_VECTORS > _MAX_STORES else PANEL_VECTORS
    for first in range(0, PANEL_VECTORS, size):
        strip.prefetch(cgutils.intp_t(first // size), PANEL_VECTORS // size)
        _emit_byte_vectors(strip, range(first, first + size))


def _emit_byte_vectors(strip: _Strip, vectors: range) -> None:
    builder, reader, num_groups = strip.builder, strip.reader, groups_per_strip(strip.layout)
    has_short_scales = strip.layout.fields[1][0].itemsize == 2 and len(strip.layout.fields) == 2

    def word(row: Any, index: int, kind: Any = FLOATS) -> Any:
        return builder.bitcast(emit_splat(builder, builder.load(builder.gep(row, [cgutils.intp_t(index)]))), kind)

    quads, num_quads = (
        reader.quads(reader.start_of(cgutils.intp_t(0)), narrow.CODE_WORDS),
        narrow.CODE_WORDS // num_groups,
    )
    for group in range(num_groups):
        header = narrow.CODE_WORDS + group * narrow.GROUP_WORDS
        starts = [word(row, header + narrow.START, WORDS) for row in strip.rows]
        dots = [{vector: narrow.ByteDot(builder, strip.layout, start) for vector in vectors} for start in starts]
        for index in range(group * num_quads, (group + 1) * num_quads):
            codes = next(quads)
            for row, own in zip(strip.rows, dots, strict=True):
                inputs = word(row, index, WORDS)
                for vector in vectors:
                    own[vector].add(codes[vector], inputs)
        scales, addends = reader.factors(group)
        excesses = [builder.fmul(each, FLOATS(-narrow.BIAS)) for each in scales]
        for row, own, targets in zip(strip.rows, dots, strip.sums, strict=True):
            row_scale = word(row, header + narrow.SCALE)
            for vector in vectors:
                biased = builder.bitcast(own[vector].total(), FLOATS)
                if has_short_scales:  # so their products with the bias are exact, and it can be taken off afterwards
                    scaled = emit_multiply_add(builder, biased, scales[vector], excesses[vector])
                else:
                    scaled = builder.fmul(builder.fsub(biased, FLOATS(narrow.BIAS)), scales[vector])
                total = emit_multiply_add(builder, scaled, row_scale, emit_load(builder, targets[vector]))
                if addends:
                    total = emit_multiply_add(builder, addends[vector], word(row, header + narrow.TOTAL), total)
                emit_store(builder, targets[vector], total)


FLOAT32 = Layout(torch.float32)
