"""Emits the instructions that turn a panel's words into vectors, in registers."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch
from llvmlite import ir

from omni.kernels.cpu.panels import PANEL_WIDTH, Layout
from omni.kernels.cpu.simd import (
    BYTES,
    FEATURES,
    FLOATS,
    HAS_HALVES,
    LANES,
    WORDS,
    emit_call,
    emit_load,
    emit_multiply_add,
    emit_offset,
    emit_opaque,
)
from omni.kernels.schemes import STRIP

Vectors = list[Any]  # a value for each of a panel's vectors

TABLE_CENTER = 128  # added to the levels of a table, so that they are unsigned bytes as other codes are

_SHORTS = ir.VectorType(ir.IntType(16), LANES)


class StripReader:
    """Reads one strip of a panel, piece by piece. A piece is the shortest run of inputs whose code can repeat."""

    def __init__(self, builder: Any, layout: Layout, panel: Any, strip: Any) -> None:
        self._builder, self._layout, integer = builder, layout, strip.type
        per_record = integer(layout.record_inputs // STRIP)
        record = emit_offset(builder, panel, builder.mul(builder.udiv(strip, per_record), integer(layout.start_of(-1))))
        self._strip_bytes = (layout.start_of(-1) - layout.start_of(0)) * STRIP // layout.record_inputs
        self._record, self._strip = emit_opaque(builder, record), builder.urem(strip, per_record)
        within = builder.mul(self._strip, integer(self._strip_bytes))
        self._words = emit_offset(builder, self._record, builder.add(within, integer(layout.start_of(0))))

    def start_of(self, piece: Any) -> Any:
        size = self._strip_bytes * piece_inputs(self._layout) // STRIP
        return emit_offset(self._builder, self._words, self._builder.mul(piece, piece.type(size)))

    def words(self, start: Any, index: int) -> Vectors:
        return self._load(start, index, torch.int32)

    def quads(self, start: Any, count: int) -> Iterator[Vectors]:
        """The codes of four inputs at a time, as unsigned bytes. A table's codes become its levels."""
        builder, scheme = self._builder, self._layout.scheme
        assert scheme is not None
        for index in range(count):
            period, quad = divmod(index, scheme.period // 4)
            start = emit_opaque(builder, start)  # or words would be kept for the next quad, and registers spill
            fields = [
                [
                    builder.shl(builder.and_(builder.lshr(each, WORDS(place)), WORDS(mask)), WORDS(low_bits))
                    for each in self.words(start, period * scheme.period * scheme.bits // 32 + word)
                ]
                for word, place, mask, low_bits in scheme.fields_of(quad)
            ]
            vectors = [reduce(builder.or_, each) for each in zip(*fields, strict=True)]
            yield [_emit_lookup(builder, scheme.levels, each) for each in vectors] if scheme.levels else vectors

    def floats(self, start: Any) -> Iterator[Vectors]:
        """The weights of each input of a piece."""
        builder, scheme, count = self._builder, self._layout.scheme, piece_inputs(self._layout)
        if self._layout.storage is torch.bfloat16:
            for index in range(count // 2):
                yield from zip(*(emit_halves(builder, each) for each in self.words(start, index)), strict=True)
        elif scheme is None:
            yield from (self._load(start, index, self._layout.fields[0][0]) for index in range(count))
        else:
            center = TABLE_CENTER if scheme.levels and LANES < 16 else scheme.center
            for index, levels in enumerate(self._levels(start, count)):
                if index % scheme.group_size == 0:
                    scales, addends = self.factors(index // scheme.group_size)
                    addends = addends or [builder.fmul(scale, FLOATS(-float(center))) for scale in scales]
                yield [emit_multiply_add(builder, *each) for each in zip(levels, scales, addends, strict=True)]

    def _levels(self, start: Any, count: int) -> Iterator[Vectors]:
        builder, scheme = self._builder, self._layout.scheme
        assert scheme is not None
        if scheme.bits == 4 and LANES == 16:  # a vector holds all the levels, and a permutation ignores higher bits
            table = FLOATS([float(level) for level in scheme.levels or range(16)])
            for index in range(count):
                word, place, *_ = scheme.fields_of(index // 4 % 2)[0]
                codes = (
                    builder.lshr(each, WORDS(place + index % 4 * 8)) for each in self.words(start, index // 8 + word)
                )
                yield [emit_call(builder, "llvm.x86.avx512.permvar.sf.512", FLOATS, table, each) for each in codes]
            return
        for vectors in self.quads(start, count // 4):
            for shift in range(0, 32, 8):
                codes = (builder.and_(builder.lshr(each, WORDS(shift)), WORDS(0xFF)) for each in vectors)
                yield [_emit_fp8(builder, each) if scheme.is_fp8 else builder.sitofp(each, FLOATS) for each in codes]

    def factors(self, group: int) -> tuple[Vectors, Vectors]:
        """For a group of the strip: its scales, and what any shifts add to each weight."""
        builder, scheme, integer = self._builder, self._layout.scheme, self._strip.type
        assert scheme is not None
        count = 2 if scheme.shift else 1
        first_group = builder.udiv(builder.mul(self._strip, integer(STRIP)), integer(scheme.group_size))
        skipped = builder.mul(first_group, integer(count * PANEL_WIDTH * scheme.factor_dtype.itemsize))
        start = emit_offset(builder, self._record, builder.add(skipped, integer(self._layout.start_of(1))))
        factors = [self._load(start, group * count + index, scheme.factor_dtype) for index in range(count)]
        if scheme.outer_size:
            outer = [self._load(self._record, index, torch.float32) for index in range(count)]
            factors = [list(map(builder.fmul, *each)) for each in zip(factors, outer, strict=True)]
        if scheme.shift == "zeros":
            factors[1] = [builder.fneg(each) for each in map(builder.fmul, *factors)]
        return factors[0], factors[1] if scheme.shift else []

    def _load(self, start: Any, index: int, dtype: torch.dtype) -> Vectors:
        """Words as they are, and any other dtype as floats."""
        offsets = ((index * PANEL_WIDTH + lane) * dtype.itemsize for lane in range(0, PANEL_WIDTH, LANES))
        return [emit_widened(self._builder, emit_offset(self._builder, start, each), dtype) for each in offsets]


def groups_per_strip(layout: Layout) -> int:
    return max(1, STRIP // layout.scheme.group_size) if layout.scheme else 1


def piece_inputs(layout: Layout) -> int:
    if groups_per_strip(layout) > 1:
        return STRIP
    return max(8, layout.scheme.period) if layout.scheme else 8


def emit_halves(builder: Any, words: Any) -> list[Any]:
    """The two bfloat16 values of each word."""
    return [
        builder.bitcast(half, FLOATS) for half in (builder.shl(words, WORDS(16)), builder.and_(words, WORDS(-1 << 16)))
    ]


def emit_widened(builder: Any, pointer: Any, dtype: torch.dtype) -> Any:
    if dtype in (torch.int32, torch.float32):
        return emit_load(builder, pointer, WORDS if dtype is torch.int32 else FLOATS)
    if dtype is torch.int8:
        return builder.sitofp(emit_load(builder, pointer, ir.VectorType(ir.IntType(8), LANES)), FLOATS)
    if dtype is torch.float16 and HAS_HALVES:
        return builder.fpext(emit_load(builder, pointer, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    high = builder.shl(builder.zext(emit_load(builder, pointer, _SHORTS), WORDS), WORDS(16))
    if dtype is torch.bfloat16:
        return builder.bitcast(high, FLOATS)
    moved = builder.and_(builder.ashr(high, WORDS(3)), WORDS(~0x70000000))  # float16's fields, in float32's places
    return builder.fmul(builder.bitcast(moved, FLOATS), FLOATS(2.0**112))


def _emit_fp8(builder: Any, codes: Any) -> Any:
    """E4M3, without ever making a subnormal float, on which a product is a hundred times slower."""
    fields = builder.shl(builder.and_(codes, WORDS(0x7F)), WORDS(20))
    normal = builder.bitcast(builder.add(fields, WORDS(120 << 23)), FLOATS)
    subnormal = emit_multiply_add(builder, normal, FLOATS(2.0), FLOATS(-(2.0**-6)))  # the smaller just where it's right
    size = builder.select(builder.fcmp_ordered("<", subnormal, normal), subnormal, normal)
    sign = builder.shl(builder.and_(codes, WORDS(0x80)), WORDS(24))
    return builder.bitcast(builder.or_(builder.bitcast(size, WORDS), sign), FLOATS)


def _emit_lookup(builder: Any, levels: tuple[int, ...], quads: Any) -> Any:
    codes = builder.bitcast(quads, BYTES)
    table = [level % 256 - TABLE_CENTER for level in levels]  # the centered level's bits, as the signed byte LLVM wants
    if "avx2" in FEATURES:
        name = "llvm.x86.avx512.pshuf.b.512" if LANES == 16 else "llvm.x86.avx2.pshuf.b"
        return builder.bitcast(emit_call(builder, name, BYTES, BYTES(table * (LANES // 4)), codes), WORDS)
    found = BYTES(0)
    for code, level in enumerate(table):
        found = builder.select(builder.icmp_unsigned("==", codes, BYTES(code)), BYTES(level), found)
    return builder.bitcast(found, WORDS)
