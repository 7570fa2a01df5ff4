"""Products in narrower arithmetic: how rows are rounded, and the host's own dot products of bytes and of bfloat16.

Each strip of each row is rounded alone, so no result depends on the batch.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from omni.kernels.cpu.panels import Layout
from omni.kernels.cpu.simd import (
    BYTES,
    FEATURES,
    FLOATS,
    INT32,
    LANES,
    WORDS,
    Pointer,
    emit_call,
    emit_load,
    emit_multiply_add,
    emit_store,
    instruction,
)
from omni.kernels.cpu.team import Floats, claim_runs, job_of, kernel
from omni.kernels.cpu.widening import TABLE_CENTER, emit_halves, groups_per_strip
from omni.kernels.schemes import STRIP

HAS_BFLOAT16 = "avx512bf16" in FEATURES
_HAS_VNNI = "avx512vnni" in FEATURES if LANES == 16 else "avxvnni" in FEATURES

# A sum of bytes that starts from this float's bits is itself a float, this much too large, and needs no conversion.
BIAS, _BIAS_BITS = 1.5 * 2**23, 0x4B400000
# A strip that is rounded to bytes has its codes, and then these words for each group.
CODE_WORDS = STRIP // 4
START, SCALE, TOTAL, GROUP_WORDS = 0, 1, 2, 4

_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)
_floats = types.CPointer(types.float32)


def strip_words(layout: Layout) -> int:
    """Of a rounded row."""
    return CODE_WORDS + GROUP_WORDS * groups_per_strip(layout) if layout.scheme else STRIP // 2


def rounding_for(layout: Layout) -> tuple[int, int, int]:
    """The last fields of a job of `round_rows`."""
    if (scheme := layout.scheme) is None:
        return strip_words(layout), 0, 0
    center = (TABLE_CENTER if scheme.levels else scheme.center) - 128 * _moves_signs(layout)
    return strip_words(layout), groups_per_strip(layout), center


def _moves_signs(layout: Layout) -> bool:
    """Without VNNI, x86 adds two products in 16 bits, which whole unsigned bytes would overflow."""
    assert layout.scheme is not None
    return not _HAS_VNNI and "avx2" in FEATURES and (layout.scheme.bits == 8 or layout.scheme.levels is not None)


def emit_pair_dot(builder: Any, inputs: Any, weights: Any, sums: Any) -> Any:
    inputs = builder.bitcast(inputs, WORDS)
    if HAS_BFLOAT16:
        return emit_call(builder, f"llvm.x86.avx512bf16.dpbf16ps.{32 * LANES}", FLOATS, sums, weights, inputs)
    for left, right in zip(emit_halves(builder, weights), emit_halves(builder, inputs), strict=True):
        sums = emit_multiply_add(builder, left, right, sums)
    return sums


class ByteDot:
    """Emits a sum, over at most a strip, of the products of each lane's four unsigned codes and four signed inputs."""

    def __init__(self, builder: Any, layout: Layout, start: Any) -> None:
        self._builder, self._layout, self._sums = builder, layout, start
        self._pairs: Any = None  # sums in 16 bits that are not yet in `_sums`

    def add(self, codes: Any, inputs: Any) -> None:
        builder, scheme = self._builder, self._layout.scheme
        assert scheme is not None
        if _HAS_VNNI:
            self._sums = emit_call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, self._sums, codes, inputs)
        elif "avx2" not in FEATURES:
            for shift in (WORDS(each) for each in range(0, 32, 8)):
                code = builder.lshr(builder.shl(codes, shift), WORDS(24))
                value = builder.ashr(builder.shl(inputs, shift), WORDS(24))
                self._sums = builder.add(self._sums, builder.mul(code, value))
        else:
            pairs = self._emit_pairs(builder.bitcast(codes, BYTES), builder.bitcast(inputs, BYTES))
            self._pairs = pairs if self._pairs is None else builder.add(self._pairs, pairs)
            if scheme.bits > 4 or scheme.levels:
                self.total()
            else:  # a whole strip's sum fits in 16 bits. Empty assembly keeps LLVM from putting off every addition
                self._pairs = builder.asm(ir.FunctionType(_SHORTS, [_SHORTS]), "", "=v,0", [self._pairs], True)

    def total(self) -> Any:
        if self._pairs is not None:
            name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
            wide = emit_call(self._builder, name, WORDS, self._pairs, _SHORTS(1))
            self._sums, self._pairs = self._builder.add(self._sums, wide), None
        return self._sums

    def _emit_pairs(self, codes: Any, inputs: Any) -> Any:
        builder = self._builder
        if _moves_signs(self._layout):
            signed = builder.xor(codes, BYTES(-128))
            is_negative = builder.icmp_signed("<", signed, BYTES(0))
            codes = builder.select(is_negative, builder.sub(BYTES(0), signed), signed)
            if LANES == 8:
                inputs = emit_call(builder, "llvm.x86.avx2.psign.b", BYTES, inputs, signed)
            else:
                inputs = builder.select(is_negative, builder.sub(BYTES(0), inputs), inputs)
        name = "llvm.x86.avx512.pmaddubs.w.512" if LANES == 16 else "llvm.x86.avx2.pmadd.ub.sw"
        return emit_call(builder, name, _SHORTS, codes, inputs)


def _byte_rounding(size: int) -> Any:
    single = FLOATS.element
    floats, words = ir.VectorType(single, size), ir.VectorType(INT32, size)

    @instruction(types.void(_floats, _floats, _floats, types.int32))
    def round_group(builder: Any, source: Any, codes: Any, header: Any, center: Any) -> None:
        values = emit_load(builder, source, floats)
        # As integers, sizes keep their order, and NaN comes out on top and spoils the result as it should.
        sizes = builder.and_(builder.bitcast(values, words), words(0x7FFFFFFF))
        top = builder.bitcast(emit_call(builder, f"llvm.vector.reduce.umax.v{size}i32", INT32, sizes), single)
        scale = builder.fadd(builder.fmul(top, single(1 / 127)), single(1e-36))
        inverse = builder.insert_element(floats(ir.Undefined), builder.fdiv(single(1.0), scale), INT32(0))
        scaled = builder.fmul(values, builder.shuffle_vector(inverse, inverse, words(None)))
        levels = builder.sub(builder.bitcast(builder.fadd(scaled, floats(BIAS)), words), words(_BIAS_BITS))
        total = emit_call(builder, f"llvm.vector.reduce.add.v{size}i32", INT32, levels)
        emit_store(builder, codes, builder.trunc(levels, ir.VectorType(ir.IntType(8), size)))
        start = builder.sub(INT32(_BIAS_BITS), builder.mul(center, total))
        scaled_total = builder.fmul(builder.sitofp(total, single), scale)
        for word, value in (START, start), (SCALE, scale), (TOTAL, scaled_total):
            emit_store(builder, builder.gep(header, [INT32(word)]), value)

    return round_group


_round_strip, _round_half_strip = _byte_rounding(STRIP), _byte_rounding(STRIP // 2)


@instruction(types.void(_floats, _floats))
def _round_to_bfloat16(builder: Any, source: Any, target: Any) -> None:
    words = ir.VectorType(INT32, STRIP)
    bits = emit_load(builder, source, words)
    to_even = builder.add(builder.and_(builder.lshr(bits, words(16)), words(1)), words(0x7FFF))
    rounded = builder.lshr(builder.add(bits, to_even), words(16))
    emit_store(builder, target, builder.trunc(rounded, ir.VectorType(ir.IntType(16), STRIP)))


class _Rounding(NamedTuple):
    rows: Floats
    out: Floats
    num_strips: int
    strip_words: int
    num_groups: int  # of a strip, or 0 for bfloat16
    center: int  # what `ByteDot` leaves to be taken from each code


@kernel(_Rounding)
def round_rows(team: Pointer) -> None:
    job = job_of(team)
    for first, end in claim_runs(team, job.num_strips):
        for strip in range(first, end):
            source, out = job.rows + strip * STRIP, job.out + strip * job.strip_words
            if job.num_groups == 0:
                _round_to_bfloat16(source, out)
            elif job.num_groups == 1:
                _round_strip(source, out, out + CODE_WORDS, job.center)
            else:
                for half in range(2):
                    codes, header = out + half * CODE_WORDS // 2, out + CODE_WORDS + half * GROUP_WORDS
                    _round_half_strip(source + half * STRIP // 2, codes, header, job.center)
