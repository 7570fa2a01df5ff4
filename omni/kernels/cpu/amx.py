"""The inner loop of bfloat16 products on Intel's matrix registers. A panel already lies as they want it."""

import platform
from functools import cache
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

from omni.kernels.cpu.panel_tiles import TILE, emit_paced_prefetch
from omni.kernels.cpu.panels import PANEL_WIDTH
from omni.kernels.cpu.simd import FEATURES, emit_offset
from omni.kernels.cpu.team import LINKED, compile_function
from omni.kernels.schemes import STRIP

TILE_ROWS = 16

_REGISTER_WORDS = 16  # of a row: that many outputs' sums, or pairs of inputs
_SUMS, _ROWS, _WEIGHTS = range(PANEL_WIDTH // _REGISTER_WORDS), 4, (6, 7)  # the registers' numbers
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@cache
def is_available() -> bool:
    """Linux gives a process the registers only when it asks."""
    has_registers = "amx-bf16" in FEATURES and platform.system() == "Linux"
    return has_registers and LINKED.syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0


@cache
def tile() -> int:
    """As `panel_tiles.tile_for`, for rows that are rounded to bfloat16."""
    binding.initialize_native_asmparser()
    return compile_function("amx", TILE, _emit_tile)


def _emit_tile(builder: Any, height: Any, *arguments: Any) -> None:
    num_streams, num_strips, rows, row_stride, panel, gap, sums, ahead, pace = arguments
    integer, panel_stride = height.type, height.type(4 * PANEL_WIDTH)

    def run(text: str, *operands: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [each.type for each in operands])
        builder.asm(signature, text, ",".join([*"r" * len(operands), "~{memory}"]), operands, side_effect=True)

    def at(pointer: Any, index: Any, stride: Any) -> Any:
        return builder.gep(pointer, [builder.mul(index, stride)])

    def part(pointer: Any, register: int) -> Any:
        return builder.gep(pointer, [integer(register * _REGISTER_WORDS)])

    run("ldtilecfg ($0)", _emit_shapes(builder, height))
    turn = builder.select(builder.icmp_signed("==", num_streams, integer(1)), num_strips, integer(1))
    with (
        cgutils.for_range_slice(builder, integer(0), num_strips, turn) as (first, _),
        cgutils.for_range(builder, num_streams) as streams,
    ):
        own_sums = at(sums, streams.index, builder.mul(height, integer(PANEL_WIDTH)))
        for register in _SUMS:
            run(f"tileloadd ($0,$1), %tmm{register}", part(own_sums, register), panel_stride)
        with cgutils.for_range(builder, turn) as strips:
            strip = builder.add(first, strips.index)
            cursor = emit_offset(builder, at(ahead, streams.index, gap), builder.mul(strip, pace))
            emit_paced_prefetch(builder, cursor, pace)
            weights = at(at(panel, streams.index, gap), strip, integer(STRIP // 2 * PANEL_WIDTH))
            inputs = at(rows, strip, integer(STRIP // 2))
            run(f"tileloadd ($0,$1), %tmm{_ROWS}", inputs, builder.mul(row_stride, integer(4)))
            for register in _SUMS:
                run(f"tileloadd ($0,$1), %tmm{_WEIGHTS[register % 2]}", part(weights, register), panel_stride)
                run(f"tdpbf16ps %tmm{_WEIGHTS[register % 2]}, %tmm{_ROWS}, %tmm{register}")
        for register in _SUMS:
            run(f"tilestored %tmm{register}, ($0,$1)", part(own_sums, register), panel_stride)
    run("tilerelease")  # torch's own kernels give the registers other shapes


def _emit_shapes(builder: Any, height: Any) -> Any:
    """What `ldtilecfg` reads: a palette, each register's bytes a row from byte 16 on, and its rows from 48 on."""
    byte, registers = ir.IntType(8), (*_SUMS, _ROWS, *_WEIGHTS)
    constant = [1] + [0] * 63
    for register in registers:
        constant[16 + 2 * register], constant[48 + register] = 4 * _REGISTER_WORDS, STRIP // 2
    shapes = ir.VectorType(byte, 64)(constant)
    for register in *_SUMS, _ROWS:
        shapes = builder.insert_element(shapes, builder.trunc(height, byte), ir.IntType(32)(48 + register))
    return cgutils.alloca_once_value(builder, shapes)
