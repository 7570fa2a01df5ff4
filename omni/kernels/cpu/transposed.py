"""Gradients times a weight, from the panels that its own product reads. So a backward pass needs no second copy.

A piece of the weight is widened and turned over in the cache, and then is a float32 panel like any other.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from omni.kernels.cpu.multiply import MAX_BLOCK_ROWS, clear
from omni.kernels.cpu.panel_tiles import call_tile, call_widen
from omni.kernels.cpu.panels import PANEL_WIDTH
from omni.kernels.cpu.simd import (
    INT32,
    LANES,
    TILE_ROWS,
    WORDS,
    Pointer,
    emit_load,
    emit_store,
    instruction,
    is_given,
    load,
    routine,
    stack_floats,
    store,
)
from omni.kernels.cpu.team import Floats, Ints, claim_each, job_of, kernel, refuse
from omni.kernels.schemes import STRIP

_INPUTS, _OUTPUTS = 2 * STRIP, 4 * STRIP  # of a piece
_NUM_SOURCES = _OUTPUTS // PANEL_WIDTH  # the weight's panels that a piece lies in

_new_sums = stack_floats(MAX_BLOCK_ROWS * _INPUTS)
_new_wide, _new_turned = stack_floats(_INPUTS * PANEL_WIDTH), stack_floats(_INPUTS * _OUTPUTS)
_floats = types.CPointer(types.float32)


class Transposed(NamedTuple):
    gradients: Floats  # with a column for each output of each panel, and zeros up to a whole strip
    num_columns: int
    num_rows: int
    out: Floats  # `[rows, num_strips * STRIP]`
    starts: Ints  # for a stack of weights, the first row of each, and then the end
    num_groups: int
    panels: Floats
    num_panels: int
    num_strips: int
    strip_words: int
    widen: int
    tile: int  # of float32 panels


@instruction(types.void(_floats, _floats))
def _turn_square(builder: Any, source: Any, target: Any) -> None:
    """Transposes LANES vectors. On both sides they are PANEL_WIDTH apart."""
    places = [INT32(index * PANEL_WIDTH) for index in range(LANES)]
    vectors = [emit_load(builder, builder.gep(source, [place])) for place in places]
    zips = [WORDS([first + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for first in (0, LANES // 2)]
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[: LANES // 2], vectors[LANES // 2 :], strict=True)
        vectors = [builder.shuffle_vector(*pair, lanes) for pair in pairs for lanes in zips]
    for place, vector in zip(places, vectors, strict=True):
        emit_store(builder, builder.gep(target, [place]), vector)


@routine
def _turn_piece(job: Any, panels: Pointer, strip: int, width: int, column: int, wide: Pointer, turned: Pointer) -> None:
    """Into panels of `_OUTPUTS` inputs, which together have `width` outputs."""
    for start in range(0, min(_OUTPUTS, job.num_columns - column), PANEL_WIDTH):
        panel = min((column + start) // PANEL_WIDTH, job.num_panels - 1)  # any will do against the zeros
        call_widen(job.widen, strip, width // STRIP, panels + panel * job.num_strips * job.strip_words, wide)
        for first in range(0, width, LANES):
            target = turned + (first // PANEL_WIDTH * _OUTPUTS + start) * PANEL_WIDTH + first % PANEL_WIDTH
            for lane in range(0, PANEL_WIDTH, LANES):
                _turn_square(wide + first * PANEL_WIDTH + lane, target + lane * PANEL_WIDTH)


@routine
def _multiply_block(job: Any, panels: Pointer, first_row: int, num_rows: int, strip: int, scratch: Any) -> None:
    """For the `_INPUTS` inputs that begin with this strip."""
    sums, wide, turned = scratch
    width, panel_words = min(_INPUTS, (job.num_strips - strip) * STRIP), job.num_strips * job.strip_words
    # Each tile fetches a share of the next piece, so that memory works at an even pace behind the arithmetic.
    num_tiles = -(-num_rows // TILE_ROWS) * -(-width // PANEL_WIDTH)
    share_words = -(-width // STRIP * job.strip_words // max(1, num_tiles // _NUM_SOURCES))
    clear(sums, num_rows * (_INPUTS // PANEL_WIDTH))
    for column in range(0, job.num_columns, _OUTPUTS):
        _turn_piece(job, panels, strip, width, column, wide, turned)
        count, turn = min(_OUTPUTS, job.num_columns - column) // STRIP, 0
        following = panels + (column + _OUTPUTS) // PANEL_WIDTH * panel_words + strip * job.strip_words
        for first in range(0, width, PANEL_WIDTH):
            for row in range(0, num_rows, TILE_ROWS):
                rows = job.gradients + (first_row + row) * job.num_columns + column
                own, weights = sums + first * num_rows + row * PANEL_WIDTH, turned + first * _OUTPUTS
                ahead = following + turn % _NUM_SOURCES * panel_words + turn // _NUM_SOURCES * share_words
                height, turn = min(TILE_ROWS, num_rows - row), turn + 1
                call_tile(job.tile, height, 1, count, rows, job.num_columns, weights, 0, own, ahead, share_words)
    for row in range(num_rows):
        out = job.out + ((first_row + row) * job.num_strips + strip) * STRIP
        for lane in range(0, width, LANES):
            first = lane - lane % PANEL_WIDTH
            store(out + lane, load(sums + first * num_rows + row * PANEL_WIDTH + lane % PANEL_WIDTH))


@kernel(Transposed, refusal="the groups' rows lie outside the batch")
def multiply_transposed(team: Pointer) -> None:
    job, scratch = job_of(team), (_new_sums(), _new_wide(), _new_turned())
    num_pieces = -(-job.num_strips * STRIP // _INPUTS)
    for item in claim_each(team, job.num_groups * num_pieces):
        group, piece = divmod(item, num_pieces)
        first_row, end_row = np.int64(0), job.num_rows
        if is_given(job.starts):
            first_row, end_row = np.int64(job.starts[group]), np.int64(job.starts[group + 1])
        if not 0 <= first_row <= end_row <= job.num_rows:
            refuse(team)
            return
        panels = job.panels + group * job.num_panels * job.num_strips * job.strip_words
        for row in range(first_row, end_row, MAX_BLOCK_ROWS):
            _multiply_block(job, panels, row, min(MAX_BLOCK_ROWS, end_row - row), piece * _INPUTS // STRIP, scratch)
