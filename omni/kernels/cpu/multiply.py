"""The kernels that take rows through panels. They reach each layout's inner loops by address."""

from typing import Any, NamedTuple

import numpy as np

from omni.kernels.cpu.panel_tiles import call_tile, call_widen
from omni.kernels.cpu.panels import PANEL_WIDTH
from omni.kernels.cpu.simd import (
    FEATURES,
    LANES,
    LOG2_E,
    TILE_ROWS,
    Pointer,
    exp2,
    first_lane,
    floats_at,
    is_given,
    lane_max,
    load,
    maximum,
    prefetch_to_write,
    routine,
    splat,
    stack_floats,
    store,
    store_first,
)
from omni.kernels.cpu.team import (
    Floats,
    Ints,
    Longs,
    claim_each,
    claim_one,
    claim_runs,
    job_of,
    kernel,
    refuse,
    team_size,
)
from omni.kernels.schemes import STRIP

_BLOCK_WORDS = 160_000  # of input rows, to stay in the L2 cache while the panels pass over them
_MIN_BLOCK_ROWS, MAX_BLOCK_ROWS = 64, 264
_WIDE_STRIPS = 4  # that are widened at once, to stay in the L1 cache
# Most cores read memory fastest from several places at once. AMD's with AVX-512 do from one, prefetched far ahead.
_MAX_STREAMS = 1 if {"sse4a", "avx512bw"} <= FEATURES else 4
_STREAM_LEAD = 1024 // _MAX_STREAMS  # words by which the prefetch is ahead of each stream

_new_sums = stack_floats((MAX_BLOCK_ROWS + TILE_ROWS) * PANEL_WIDTH)
_new_wide = stack_floats(_WIDE_STRIPS * STRIP * PANEL_WIDTH)


class Weight(NamedTuple):
    """The fields that a weight's jobs end with."""

    panels: Floats
    num_panels: int
    num_strips: int
    strip_words: int  # of a panel
    out_features: int
    widen: int
    bias: Floats
    gated: int
    keeps_halves: int  # if so, a gate's outputs and then its `up`'s go out as they are
    tile: int
    tile_rows: int
    wide_tile: int  # if many rows should share one widening of the weights


class _Rows(NamedTuple):
    rows: Floats
    row_stride: int
    num_rows: int
    out: Floats
    out_stride: int
    starts: Ints  # for a stack of weights, the first row of each, and then the end
    num_groups: int
    addends: Longs  # for each row, the address of what is added to it before any activation, or 0
    first_column: int
    least: float  # if finite, `out` holds a lone row's upper bounds, and only panels that reach this are multiplied


Product = NamedTuple("Product", [*_Rows.__annotations__.items(), *Weight.__annotations__.items()])  # type: ignore[misc]


@routine
def _finish(job: Any, sums: Pointer, first_row: int, height: int, panel: int) -> None:
    width = PANEL_WIDTH // 2 if job.gated else PANEL_WIDTH
    column = panel * width
    room = min(width, job.out_features - column)
    for row in range(first_row, first_row + height):
        own, out = sums + (row - first_row) * PANEL_WIDTH, job.out + row * job.out_stride + job.first_column + column
        if is_given(job.addends) and job.addends[row]:
            addend = floats_at(job.addends[row]) + job.first_column + column
            for half in range(1 + job.gated):
                for lane in range(room):
                    own[half * width + lane] += addend[half * job.out_features + lane]
        for lane in range(0, room, LANES):
            values = load(own + lane)
            if job.keeps_halves:
                store_first(out + job.out_features + lane, load(own + width + lane), room - lane)
            elif job.gated:
                values = values * load(own + width + lane) / (splat(1.0) + exp2(values * splat(-LOG2_E)))
            else:
                values = values + load(job.bias + column + lane)
            store_first(out + lane, values, room - lane)


@routine
def _prefetch_outputs(job: Any, first_row: int, height: int, panel: int) -> None:
    """Stores retire in order, so one that missed the cache would hold up the next tile's."""
    width = PANEL_WIDTH // 2 if job.gated else PANEL_WIDTH
    for row in range(first_row, first_row + height):
        for lane in range(0, width, 16):
            prefetch_to_write(job.out + row * job.out_stride + job.first_column + panel * width + lane)


@routine
def _falls_short(bounds: Pointer, least: float) -> bool:
    top = load(bounds)
    for lane in range(LANES, PANEL_WIDTH, LANES):
        top = maximum(top, load(bounds + lane))
    return first_lane(lane_max(top)) < least


@routine
def clear(sums: Pointer, num_rows: int) -> None:
    for index in range(0, num_rows * PANEL_WIDTH, LANES):
        store(sums + index, splat(0.0))


@routine
def _stream(job: Any, panels: Pointer, first_row: int, height: int, panel: int, apart: int, sums: Pointer) -> None:
    """For the rows of one tile, whose pace is set by memory: this panel, and those at multiples of `apart` after it."""
    size, num_streams = job.num_strips * job.strip_words, -(-(job.num_panels - panel) // apart)
    weights, rows = panels + panel * size, job.rows + first_row * job.row_stride
    clear(sums, num_streams * height)
    gap, ahead, pace = apart * size, weights + _STREAM_LEAD, 4 * job.strip_words
    call_tile(job.tile, height, num_streams, job.num_strips, rows, job.row_stride, weights, gap, sums, ahead, pace)
    for stream in range(num_streams):
        _finish(job, sums + stream * height * PANEL_WIDTH, first_row, height, panel + stream * apart)


@routine
def _multiply_block(
    job: Any, panels: Pointer, first_row: int, num_rows: int, panel: int, sums: Pointer, wide: Pointer
) -> None:
    widens = job.wide_tile != 0 and num_rows > 2 * job.tile_rows
    at_once, tile = (_WIDE_STRIPS, job.wide_tile) if widens else (job.num_strips, job.tile)
    num_tiles = -(-num_rows // (TILE_ROWS if widens else job.tile_rows))
    low_pairs, num_taller = divmod(-(-num_rows // 2), num_tiles)  # LLVM spills registers at some odd heights
    # Each tile fetches a share of what comes next, so that memory works at an even pace behind the arithmetic.
    pace = -(-4 * job.strip_words // num_tiles)
    for strip in range(0, job.num_strips, at_once):
        count, row = min(at_once, job.num_strips - strip), 0
        weights = panels + panel * job.num_strips * job.strip_words
        following = weights + (strip + count) * job.strip_words
        if widens:
            call_widen(job.widen, strip, count, weights, wide)
            weights = wide
        for index in range(num_tiles):
            height = min(2 * (low_pairs + (index < num_taller)), num_rows - row)
            own = sums + (row * PANEL_WIDTH if widens else 0)
            rows = job.rows + (first_row + row) * job.row_stride + strip * STRIP
            if strip == 0:
                clear(own, height)
            if strip + count == job.num_strips:
                _prefetch_outputs(job, first_row + row, height, panel)
            ahead = following + index * pace * count // 4
            call_tile(tile, height, 1, count, rows, job.row_stride, weights, 0, own, ahead, pace)
            if strip + count == job.num_strips:
                _finish(job, own, first_row + row, height, panel)
            row += height


@kernel(Product)
def multiply(team: Pointer) -> None:
    job, sums, wide = job_of(team), _new_sums(), _new_wide()
    is_screened, is_streamed = job.least > -np.inf, job.num_rows <= job.tile_rows
    num_blocks = -(-job.num_rows // min(max(_MIN_BLOCK_ROWS, _BLOCK_WORDS // job.row_stride), MAX_BLOCK_ROWS))
    threads = team_size(team)
    if num_blocks * job.num_panels < 16 * threads and job.num_rows >= _MIN_BLOCK_ROWS * threads:
        num_blocks += -num_blocks % threads  # or one of a few large items would be left over
    block_rows = -(-job.num_rows // (num_blocks * TILE_ROWS)) * TILE_ROWS
    num_items = -(-job.num_rows // block_rows) * job.num_panels
    if is_streamed and not is_screened:
        num_items = min(job.num_panels, -(-job.num_panels // (_MAX_STREAMS * threads)) * threads)
    for first, end in claim_runs(team, num_items):
        for item in range(first, end):
            if is_screened and _falls_short(job.out + item * PANEL_WIDTH, job.least):
                continue
            if is_streamed:
                _stream(job, job.panels, 0, job.num_rows, item, num_items, sums)
            else:
                block, panel = divmod(item, job.num_panels)
                first_row = block * block_rows
                _multiply_block(
                    job, job.panels, first_row, min(block_rows, job.num_rows - first_row), panel, sums, wide
                )


@kernel(Product, refusal="the groups' rows lie outside the batch")
def multiply_groups(team: Pointer) -> None:
    """Each group of rows by its own weight of a stack. A weight that has no rows is never read."""
    job, sums, wide, num_used = job_of(team), _new_sums(), _new_wide(), 0
    for group in range(job.num_groups):
        if not 0 <= job.starts[group] <= job.starts[group + 1] <= job.num_rows:
            refuse(team)
            return
        num_used += job.starts[group] < job.starts[group + 1]
    num_parts = min(job.num_panels, -(-4 * team_size(team) // max(1, num_used)))  # an item is a part of one weight
    item, passed = claim_one(team), 0
    for group in range(job.num_groups):
        first_row, end_row = np.int64(job.starts[group]), np.int64(job.starts[group + 1])
        panels, num_rows = job.panels + group * job.num_panels * job.num_strips * job.strip_words, end_row - first_row
        while num_rows and item < passed + num_parts:
            part = item - passed
            for panel in range(part * job.num_panels // num_parts, (part + 1) * job.num_panels // num_parts):
                if num_rows <= job.tile_rows:
                    _stream(job, panels, first_row, num_rows, panel, job.num_panels, sums)
                    continue
                for row in range(first_row, end_row, MAX_BLOCK_ROWS):
                    _multiply_block(job, panels, row, min(MAX_BLOCK_ROWS, end_row - row), panel, sums, wide)
            item = claim_one(team)
        passed += num_parts * (num_rows > 0)


class _Ids(NamedTuple):
    ids: Ints
    num_ids: int
    out: Floats


_Lookup = NamedTuple("_Lookup", [*_Ids.__annotations__.items(), *Weight.__annotations__.items()])  # type: ignore[misc]


@kernel(_Lookup, refusal="a token id is outside the embedding table")
def look_up(team: Pointer) -> None:
    """Rows of the weight itself, so that a tied embedding table needs no copy of its own."""
    job, wide = job_of(team), _new_wide()
    for index in claim_each(team, job.num_ids):
        if not 0 <= job.ids[index] < job.out_features:
            refuse(team)
            continue
        panel, lane = divmod(job.ids[index], PANEL_WIDTH)
        for strip in range(0, job.num_strips, _WIDE_STRIPS):
            count, out = min(_WIDE_STRIPS, job.num_strips - strip), job.out + (index * job.num_strips + strip) * STRIP
            call_widen(job.widen, strip, count, job.panels + panel * job.num_strips * job.strip_words, wide)
            for column in range(count * STRIP):
                out[column] = wide[column * PANEL_WIDTH + lane]
