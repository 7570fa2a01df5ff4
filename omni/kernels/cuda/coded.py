"""Products with quantised weights of any `Scheme`.

A few rows take a kernel that widens each tile of weights in registers, so memory holds and moves only the codes. Many
rows would widen each tile many times, so then the weight is widened once, for cuBLAS.
"""

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from omni.kernels.cuda.tiles import dot, locate_tile
from omni.kernels.quantized import Coded
from omni.kernels.schemes import Scheme

_FEW_ROWS, _MAX_FUSED_ROWS = 32, 256
ROWS_OF_EACH_TILING = (1, _FEW_ROWS + 1, _MAX_FUSED_ROWS + 1)


class _Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    num_stages: int


def _choose_tiling(num_rows: int, dtype: torch.dtype) -> _Tiling:
    if dtype == torch.float32:  # IEEE products use no tensor cores, and hold their operands in registers
        return _Tiling(rows=16, outputs=32, inputs=32, num_stages=2)
    if num_rows <= _FEW_ROWS:  # few outputs a program, so that a weight of 4,096 outputs still fills the device
        return _Tiling(rows=16, outputs=16, inputs=256, num_stages=3)
    return _Tiling(rows=64, outputs=64, inputs=128, num_stages=3)


def coded_product(rows: Tensor, weight: Coded, starts: Tensor | None) -> Tensor:
    """With `starts`, the weight is a stack, as in `grouped_product`."""
    rows = rows.contiguous() if weight.order is None else rows.index_select(1, weight.order)
    (num_rows, inputs), outputs = rows.shape, weight.words.shape[-2]
    if starts is None and num_rows > _MAX_FUSED_ROWS:
        return F.linear(rows, _widened(weight, inputs, rows.dtype))
    num_groups = 1 if starts is None else len(weight.words)
    tiling = _choose_tiling(num_rows // num_groups, rows.dtype)
    num_tiles = triton.cdiv(num_rows, tiling.rows) if starts is None else num_rows // tiling.rows + num_groups
    out = rows.new_empty(num_rows, outputs)
    _multiply[num_tiles, triton.cdiv(outputs, tiling.outputs)](
        rows,
        weight.words,
        weight.factors,
        weight.outer,
        starts,
        out,
        num_rows,
        num_groups,
        outputs,
        CODING=_coding(weight.scheme, inputs),
        TILE_ROWS=tiling.rows,
        TILE_OUTPUTS=tiling.outputs,
        TILE_INPUTS=tiling.inputs,
        num_warps=4,
        num_stages=tiling.num_stages,
        enable_fp_fusion=True,
    )
    return out


def _widened(weight: Coded, inputs: int, dtype: torch.dtype) -> Tensor:
    """With its inputs in the order of its codes."""
    outputs, tile_outputs, tile_inputs = len(weight.words), 16, 256
    out = weight.words.new_empty(outputs, inputs, dtype=dtype)
    _widen[triton.cdiv(outputs, tile_outputs), triton.cdiv(inputs, tile_inputs)](
        weight.words,
        weight.factors,
        weight.outer,
        out,
        outputs,
        CODING=_coding(weight.scheme, inputs),
        TILE_OUTPUTS=tile_outputs,
        TILE_INPUTS=tile_inputs,
        num_warps=4,
        enable_fp_fusion=True,
    )
    return out


class _Coding(NamedTuple):
    """A `Scheme` and a weight's width, as constants of a kernel."""

    inputs: int
    bits: int
    period: int
    center: int
    group_size: int
    outer_size: int | None
    shift: str | None
    is_fp8: bool
    low_levels: int | None  # a byte for each of the first eight codes, holding its level plus `center`
    high_levels: int | None


@cache
def _coding(scheme: Scheme, inputs: int) -> _Coding:
    center, low, high = scheme.center, None, None
    if scheme.levels:
        center = -min(scheme.levels)
        table = bytes(level + center for level in scheme.levels)
        low, high = int.from_bytes(table[:8], "little"), int.from_bytes(table[8:], "little")
    sizes = scheme.group_size, scheme.outer_size
    return _Coding(inputs, scheme.bits, scheme.period, center, *sizes, scheme.shift, scheme.is_fp8, low, high)


@triton.jit(do_not_specialize=["starts", "num_rows", "num_groups", "num_outputs"])
def _multiply(
    rows: tl.tensor,
    words: tl.tensor,
    factors: tl.tensor,
    outer: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    num_rows: tl.int32,
    num_groups: tl.int32,
    num_outputs: tl.int32,
    CODING: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """The weights are the left operand, since tensor cores need that one to be tall, and the rows may be few."""
    INPUTS: tl.constexpr = CODING.inputs
    if starts is None:
        group, first, end = tl.zeros([], tl.int32), tl.program_id(0) * TILE_ROWS, num_rows
    else:
        group, tile = locate_tile(tl.program_id(0), starts, num_groups, 1, TILE_ROWS)
        first, end = tl.load(starts + group) + tile * TILE_ROWS, tl.load(starts + group + 1)
    if first >= end:  # so an expert that has no rows is never read
        return

    own = first.to(tl.int64) + tl.arange(0, TILE_ROWS)[None, :]
    outputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[:, None]
    weight_rows = group.to(tl.int64) * num_outputs + tl.minimum(outputs, num_outputs - 1)
    sums = tl.zeros([TILE_OUTPUTS, TILE_ROWS], tl.float32)
    for index in range(tl.cdiv(INPUTS, TILE_INPUTS)):
        inputs = index * TILE_INPUTS + tl.arange(0, TILE_INPUTS)[:, None]
        right = tl.load(rows + own * INPUTS + inputs, mask=(own < end) & (inputs < INPUTS), other=0.0)
        left = _weight_tile(words, factors, outer, weight_rows, index, CODING, TILE_INPUTS)
        sums = dot(left.to(right.dtype), right, sums)
    places = out + own * num_outputs + outputs
    tl.store(places, sums.to(out.dtype.element_ty), mask=(own < end) & (outputs < num_outputs))


@triton.jit(do_not_specialize=["num_outputs"])
def _widen(
    words: tl.tensor,
    factors: tl.tensor,
    outer: tl.tensor,
    out: tl.tensor,
    num_outputs: tl.int32,
    CODING: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    INPUTS: tl.constexpr = CODING.inputs
    outputs = tl.program_id(0).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[:, None]
    inputs = tl.program_id(1) * TILE_INPUTS + tl.arange(0, TILE_INPUTS)[None, :]
    weight_rows = tl.minimum(outputs, num_outputs - 1)
    tile = _weight_tile(words, factors, outer, weight_rows, tl.program_id(1), CODING, TILE_INPUTS)
    inside = (outputs < num_outputs) & (inputs < INPUTS)
    tl.store(out + outputs * INPUTS + inputs, tile.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _weight_tile(
    words: tl.tensor,
    factors: tl.tensor,
    outer: tl.tensor,
    weight_rows: tl.tensor,
    index: tl.tensor,
    CODING: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tl.tensor:
    """As `Scheme.widen`: tile `index` of these rows, as float32 `[rows, TILE_INPUTS]`. It is 0 past the last input."""
    NUM_ROWS: tl.constexpr = weight_rows.shape[0]
    quads = tl.zeros([NUM_ROWS, TILE_INPUTS // 4], tl.int32)
    for power in tl.static_range(4):
        if CODING.bits & (8 >> power):
            quads |= _plane(words, weight_rows, index, CODING, 8 >> power, TILE_INPUTS)
    pairs = tl.interleave(quads, quads >> 16)  # an interleaving stays in each thread's registers
    levels = tl.interleave(_level(pairs, 0, CODING), _level(pairs, 8, CODING))

    scales, offsets = _factors(factors, outer, weight_rows, index, CODING, TILE_INPUTS)
    values = levels.reshape(NUM_ROWS, scales.shape[1], TILE_INPUTS // scales.shape[1]) * scales[:, :, None]
    if CODING.shift is not None:
        values += offsets[:, :, None]
    return values.reshape(NUM_ROWS, TILE_INPUTS)


@triton.jit
def _plane(
    words: tl.tensor,
    weight_rows: tl.tensor,
    index: tl.tensor,
    CODING: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tl.tensor:
    """What the plane of this width adds to each quad of codes. See `Scheme.fields_of`."""
    LOW_BITS: tl.constexpr = CODING.bits - CODING.bits % (2 * WIDTH)  # which the wider planes hold
    OWN: tl.constexpr = CODING.period * WIDTH // 32  # of a period's words
    COUNT: tl.constexpr = TILE_INPUTS * WIDTH // 32
    places = index * COUNT + tl.arange(0, COUNT)[None, :]
    if CODING.bits != WIDTH:
        places = places // OWN * (CODING.period * CODING.bits // 32) + CODING.period * LOW_BITS // 32 + places % OWN
    ROW_WORDS: tl.constexpr = CODING.inputs * CODING.bits // 32
    if CODING.inputs % TILE_INPUTS:
        fields = tl.load(words + weight_rows * ROW_WORDS + places, mask=places < ROW_WORDS, other=0)
    else:
        fields = tl.load(words + weight_rows * ROW_WORDS + places)
    for power in tl.static_range(3):
        if 4 >> power >= WIDTH:
            fields = tl.interleave(fields, fields >> (4 >> power))
    if WIDTH < 8:
        fields &= ((1 << WIDTH) - 1) * 0x01010101
    return fields << LOW_BITS


@triton.jit
def _level(codes: tl.tensor, PLACE: tl.constexpr, CODING: tl.constexpr) -> tl.tensor:
    """The level of the code in the byte that begins at bit `PLACE`, as float32."""
    if CODING.is_fp8:  # its sign, exponent and mantissa go to a float32's places, whose exponent has another bias
        level = (codes << (24 - PLACE) >> 4 & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120
    elif CODING.low_levels is not None:
        low, high = tl.full([], CODING.low_levels, tl.uint64), tl.full([], CODING.high_levels, tl.uint64)
        table = tl.where(codes >> PLACE & 8 == 0, low, high)
        level = _byte((table >> ((codes >> PLACE & 7) * 8).to(tl.uint64)).to(tl.int32), 0, CODING.center)
    else:
        level = _byte(codes, PLACE, CODING.center)
    return level


@triton.jit
def _byte(words: tl.tensor, PLACE: tl.constexpr, CENTER: tl.constexpr) -> tl.tensor:
    """The byte at bit `PLACE`, less `CENTER`. Conversion is slow, so it is given an exponent where it lies."""
    POWER: tl.constexpr = 23 - PLACE
    return (words & (255 << PLACE) | (127 + POWER) << 23).to(tl.float32, bitcast=True) - (2.0**POWER + CENTER)


@triton.jit
def _factors(
    factors: tl.tensor,
    outer: tl.tensor,
    weight_rows: tl.tensor,
    index: tl.tensor,
    CODING: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """What multiplies the levels of each group in tile `index`, and what is then added. Past the last input, 0."""
    RUN: tl.constexpr = min(CODING.group_size, TILE_INPUTS)
    inputs = index * TILE_INPUTS + tl.arange(0, TILE_INPUTS // RUN)[None, :] * RUN
    scales, shifts = _load_factors(factors, weight_rows, inputs, CODING, CODING.group_size)
    if outer is not None:
        outer_scales, outer_shifts = _load_factors(outer, weight_rows, inputs, CODING, CODING.outer_size)
        scales, shifts = scales * outer_scales, shifts * outer_shifts
    if CODING.shift == "zeros":
        shifts *= -scales
    return scales, shifts


@triton.jit
def _load_factors(
    factors: tl.tensor, weight_rows: tl.tensor, inputs: tl.tensor, CODING: tl.constexpr, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    groups, inside = weight_rows * (CODING.inputs // SIZE) + inputs // SIZE, inputs < CODING.inputs
    if CODING.shift is None:
        scales = tl.load(factors + groups, mask=inside, other=0).to(tl.float32)
        shifts = tl.zeros_like(scales)
    else:
        both = tl.load(factors + 2 * groups[:, :, None] + tl.arange(0, 2), mask=inside[:, :, None], other=0)
        scales, shifts = both.to(tl.float32).split()
    return scales, shifts
