"""Causal attention straight from the pages, for prompts and single rows alike.

Keys are stored as [KV head, block, head_dim, BLOCK_SIZE] and values as [KV head, block, BLOCK_SIZE, head_dim], so a
page is the right side of a tile product as it lies. A query is one head of one row. A context is cut into chunks at
fixed positions, each with its own softmax, and the chunks are merged in order. So the result is the same to the bit
however rows are batched and whichever threads compute the chunks.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni.errors import LaunchError
from omni.kernels.cpu.memory import Arena
from omni.kernels.cpu.norm import rms_norm
from omni.kernels.cpu.recording import perform
from omni.kernels.cpu.simd import (
    LANES,
    LOG2_E,
    TILE_ROWS,
    Pointer,
    exp2,
    is_given,
    lane_max,
    lane_sum,
    load,
    maximum,
    routine,
    splat,
    splice,
    stack_floats,
    store,
    store_first,
)
from omni.kernels.cpu.team import Floats, Ints, address, claim_one, claim_run, job_of, kernel, refuse
from omni.kernels.cpu.tile import tile_product
from omni.kernels.interface import BLOCK_SIZE, AttentionSpec, KVCache, PagedBatch, Rotary

CHUNK = 16 * BLOCK_SIZE  # positions whose keys and values stay in the L2 cache while the queries pass over them
MAX_HEAD_DIM = 512  # bounds the scratch space on each thread's stack
_ITEM_QUERIES = 8 * TILE_ROWS  # queries in one item of work
_UNLIMITED = 1 << 40

_LOWEST = -3e38  # finite, so that a query that sees nothing of a chunk gets zero weights rather than NaN

# A summary of some positions for one query: the top score in every lane, the weights summed by lane, and the weighted
# sum of the values. Scores are scaled so that a weight is a power of two.
_TOP, _TOTALS, _VALUES = 0, LANES, 2 * LANES

_multiply = tile_product(BLOCK_SIZE)
_new_head = stack_floats(MAX_HEAD_DIM)
_new_queries = stack_floats(_ITEM_QUERIES * MAX_HEAD_DIM)
_new_scores = stack_floats(TILE_ROWS * CHUNK)
_new_tile_summaries = stack_floats(TILE_ROWS * (_VALUES + MAX_HEAD_DIM))
_new_item_summaries = stack_floats(_ITEM_QUERIES * (_VALUES + MAX_HEAD_DIM))


class _Attention(NamedTuple):
    qkv: Floats
    out: Floats
    keys: Floats
    values: Floats
    positions: Ints
    slots: Ints
    query_starts: Ints
    block_tables: Ints
    cos_sin: Floats
    query_norm: Floats
    key_norm: Floats
    chunk_summaries: Floats  # [rows, heads, num_chunks, summary_size], when threads share a context
    num_chunks: int
    summary_size: int
    num_rows: int
    num_sequences: int
    table_width: int
    num_blocks: int
    max_positions: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int
    scale: float
    softcap: float
    eps: float


@routine
def _stays_in_bounds(job: _Attention) -> bool:
    if job.query_starts[0] != 0 or job.query_starts[job.num_sequences] != job.num_rows:
        return False
    for sequence in range(job.num_sequences):
        first, end = job.query_starts[sequence], job.query_starts[sequence + 1]
        if not first <= end <= job.num_rows:
            return False
        if first == end:
            continue
        start = job.positions[first]
        length = start + end - first
        if start < 0 or length > job.max_positions or length > job.table_width * BLOCK_SIZE:
            return False
        for row in range(first, end):
            if job.positions[row] != start + row - first or not 0 <= job.slots[row] < job.num_blocks * BLOCK_SIZE:
                return False
        for page in range(max(0, start + 1 - job.window) // BLOCK_SIZE, -(-length // BLOCK_SIZE)):
            if not 0 <= job.block_tables[sequence * job.table_width + page] < job.num_blocks:
                return False
    return True


@routine
def _head_of(job: _Attention, row: int, head: int) -> Pointer:
    return job.qkv + (row * (job.num_heads + 2 * job.num_kv_heads) + head) * job.head_dim


@routine
def _rotate(job: _Attention, row: int, head: int, norm: Pointer, scale: float, out: Pointer) -> None:
    source, factor = _head_of(job, row, head), np.float32(scale)
    if is_given(norm):
        normalized = _new_head()
        rms_norm(source, norm, normalized, job.head_dim, job.eps)
        source = normalized
    if not is_given(job.cos_sin):
        for index in range(job.head_dim):
            out[index] = source[index] * factor
        return
    half = job.head_dim // 2
    angles = job.cos_sin + job.positions[row] * job.head_dim
    for index in range(half):
        out[index] = (source[index] * angles[index] - source[half + index] * angles[half + index]) * factor
    for index in range(half):
        out[half + index] = (source[half + index] * angles[index] + source[index] * angles[half + index]) * factor


@kernel(_Attention)
def write_pages(team: Pointer) -> None:
    job = job_of(team)
    if not _stays_in_bounds(job):
        refuse(team)
        return
    key = _new_head()
    while True:
        first, end = claim_run(team, job.num_kv_heads * job.num_rows)
        if first >= end:
            return
        for item in range(first, end):
            kv_head, row = divmod(item, job.num_rows)
            block, offset = divmod(job.slots[row], BLOCK_SIZE)
            page = (kv_head * job.num_blocks + block) * BLOCK_SIZE * job.head_dim
            _rotate(job, row, job.num_heads + kv_head, job.key_norm, 1.0, key)
            for index in range(job.head_dim):
                job.keys[page + index * BLOCK_SIZE + offset] = key[index]
            value = _head_of(job, row, job.num_heads + job.num_kv_heads + kv_head)
            for index in range(job.head_dim):
                job.values[page + offset * job.head_dim + index] = value[index]


@routine
def _soften(scores: Pointer, width: int, first: int, end: int, softcap: float, summary: Pointer) -> None:
    """Turn `scores[first:end]` into softmax weights, not yet divided by their sum, and the rest into zeros."""
    if softcap:
        for index in range(0, width, LANES):
            growth = exp2(load(scores + index) * splat(2 / softcap))
            tanh = splat(1.0) - splat(2.0) / (growth + splat(1.0))
            store(scores + index, tanh * splat(softcap * LOG2_E))
    for index in range(0, min(first, width), LANES):
        store(scores + index, splice(first - index, splat(-np.inf), load(scores + index)))
    for index in range(max(end, 0) // LANES * LANES, width, LANES):
        store(scores + index, splice(end - index, load(scores + index), splat(-np.inf)))
    top = splat(_LOWEST)
    for index in range(0, width, BLOCK_SIZE):
        top = maximum(top, maximum(load(scores + index), load(scores + (index + BLOCK_SIZE - LANES))))
    top, totals = lane_max(top), splat(0.0)
    for index in range(0, width, LANES):
        weights = exp2(load(scores + index) - top)
        store(scores + index, weights)
        totals = totals + weights
    store(summary + _TOP, top)
    store(summary + _TOTALS, totals)


@routine
def _summarize_chunk(
    job: _Attention, table: Pointer, kv_head: int, chunk: int, queries: Pointer, query: int, height: int, out: Pointer
) -> bool:
    """Summarize a chunk for a tile of queries. False if none of them sees it.

    `query` numbers the tile's first: its position times the group size, plus its head's place in the group.
    """
    group, head_dim = job.num_heads // job.num_kv_heads, job.head_dim
    first = max(chunk * CHUNK, query // group + 1 - job.window)
    end = min((chunk + 1) * CHUNK, (query + height - 1) // group + 1)
    if first >= end:
        return False
    page_size = BLOCK_SIZE * head_dim
    head_start = kv_head * job.num_blocks * page_size
    keys, values = job.keys + head_start, job.values + head_start
    table = table + first // BLOCK_SIZE
    origin = first - first % BLOCK_SIZE
    num_pages = -(-(end - origin) // BLOCK_SIZE)
    scores = _new_scores()

    for page in range(num_pages):
        following = keys + table[page + 1] * page_size if page + 1 < num_pages else values + table[0] * page_size
        right, target = (keys + table[page] * page_size, BLOCK_SIZE), (scores + page * BLOCK_SIZE, CHUNK)
        _multiply(height, head_dim, (queries, head_dim), right, target, False, (following, 4 * BLOCK_SIZE), 0)

    for row in range(height):
        seen = (query + row) // group + 1 - origin
        summary = out + row * job.summary_size
        _soften(scores + row * CHUNK, num_pages * BLOCK_SIZE, seen - job.window, seen, job.softcap, summary)

    for page in range(num_pages):
        # Slots outside the range may hold NaN, which a zero weight wouldn't cancel.
        skipped = max(first - origin - page * BLOCK_SIZE, 0)
        depth = min(end - origin - page * BLOCK_SIZE, BLOCK_SIZE) - skipped
        weights = (scores + page * BLOCK_SIZE + skipped, CHUNK)
        source = values + table[page] * page_size + skipped * head_dim
        following = values + table[min(page + 1, num_pages - 1)] * page_size
        for column in range(0, head_dim, BLOCK_SIZE):
            target, ahead = (
                (out + _VALUES + column, job.summary_size),
                (following + column * BLOCK_SIZE, 4 * BLOCK_SIZE),
            )
            _multiply(height, depth, weights, (source + column, head_dim), target, page > 0, ahead, 0)
    return True


@routine
def _clear(summary: Pointer, size: int) -> None:
    store(summary + _TOP, splat(_LOWEST))
    for index in range(_TOTALS, size, LANES):
        store(summary + index, splat(0.0))


@routine
def _merge(summary: Pointer, addition: Pointer, size: int) -> None:
    top = maximum(load(summary + _TOP), load(addition + _TOP))
    kept, added = exp2(load(summary + _TOP) - top), exp2(load(addition + _TOP) - top)
    store(summary + _TOP, top)
    for index in range(_TOTALS, size, LANES):
        store(summary + index, load(summary + index) * kept + load(addition + index) * added)


@routine
def _emit(job: _Attention, summary: Pointer, row: int, head: int) -> None:
    out = job.out + (row * job.num_heads + head) * job.head_dim
    factor = splat(1.0) / lane_sum(load(summary + _TOTALS))
    for index in range(0, job.head_dim, LANES):
        store_first(out + index, load(summary + _VALUES + index) * factor, job.head_dim - index)


@routine
def _attend_item(job: _Attention, sequence: int, kv_head: int, first: int, count: int, only_chunk: int) -> None:
    """Attend for `count` of the sequence's queries that share a KV head, starting from its `first`."""
    group, size = job.num_heads // job.num_kv_heads, job.summary_size
    first_row = job.query_starts[sequence]
    query = job.positions[first_row] * group + first
    first_chunk, last_chunk = max(0, query // group + 1 - job.window) // CHUNK, (query + count - 1) // group // CHUNK
    shared = is_given(job.chunk_summaries)
    if shared:
        first_chunk = last_chunk = only_chunk

    queries, summaries, tile = _new_queries(), _new_item_summaries(), _new_tile_summaries()
    for index in range(count):
        row, member = divmod(first + index, group)
        target = queries + index * job.head_dim
        _rotate(job, first_row + row, kv_head * group + member, job.query_norm, job.scale * LOG2_E, target)

    table = job.block_tables + sequence * job.table_width
    for chunk in range(first_chunk, last_chunk + 1):
        for index in range(0, count, TILE_ROWS):
            height = min(TILE_ROWS, count - index)
            running = summaries + index * size
            out = running if chunk == first_chunk else tile
            seen = _summarize_chunk(
                job, table, kv_head, chunk, queries + index * job.head_dim, query + index, height, out
            )
            for offset in range(0, height * size, size):
                if seen and chunk > first_chunk:
                    _merge(running + offset, tile + offset, size)
                elif not seen and chunk == first_chunk:
                    _clear(running + offset, size)

    for index in range(count):
        row, member = divmod(first + index, group)
        row, head = first_row + row, kv_head * group + member
        if shared:
            target = job.chunk_summaries + ((row * job.num_heads + head) * job.num_chunks + only_chunk) * size
            for field in range(size):
                target[field] = summaries[index * size + field]
        else:
            _emit(job, summaries + index * size, row, head)


@kernel(_Attention)
def attend(team: Pointer) -> None:
    job = job_of(team)
    group = job.num_heads // job.num_kv_heads
    item = claim_one(team)
    passed = 0
    for sequence in range(job.num_sequences):
        num_queries = (job.query_starts[sequence + 1] - job.query_starts[sequence]) * group
        num_runs = -(-num_queries // _ITEM_QUERIES)
        num_items = job.num_kv_heads * num_runs * job.num_chunks
        while item < passed + num_items:
            # Backwards, so that the short items come last and fill the gaps.
            rest, run = divmod(passed + num_items - 1 - item, num_runs)
            kv_head, chunk = divmod(rest, job.num_chunks)
            first = run * _ITEM_QUERIES
            _attend_item(job, sequence, kv_head, first, min(_ITEM_QUERIES, num_queries - first), chunk)
            item = claim_one(team)
        passed += num_items


@kernel(_Attention)
def merge_chunks(team: Pointer) -> None:
    job = job_of(team)
    size, summary = job.summary_size, _new_tile_summaries()
    item = claim_one(team)
    while item < job.num_rows * job.num_heads:
        _clear(summary, size)
        for chunk in range(job.num_chunks):
            _merge(summary, job.chunk_summaries + (item * job.num_chunks + chunk) * size, size)
        _emit(job, summary, item // job.num_heads, item % job.num_heads)
        item = claim_one(team)


def _page_shapes(num_blocks: int, spec: AttentionSpec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    heads = (spec.num_kv_heads, num_blocks)
    return (*heads, spec.head_dim, BLOCK_SIZE), (*heads, BLOCK_SIZE, spec.head_dim)


def allocate_cache(num_blocks: int, spec: AttentionSpec) -> KVCache:
    if spec.head_dim > MAX_HEAD_DIM:
        raise LaunchError(f"head_dim {spec.head_dim} is too large: the CPU kernels take up to {MAX_HEAD_DIM}")
    key_shape, value_shape = _page_shapes(num_blocks, spec)
    size = math.prod(key_shape)
    # Values come first: when head_dim isn't a multiple of the tile's width, a tile reads past them into unused lanes.
    values, keys = Arena(slab_bytes=0).empty((2, size), torch.float32)
    return KVCache(keys.view(key_shape), values.view(value_shape))


def attention(qkv: Tensor, cache: KVCache, batch: PagedBatch, spec: AttentionSpec, rotary: Rotary | None) -> Tensor:
    num_heads, num_kv_heads, head_dim = spec.num_heads, spec.num_kv_heads, spec.head_dim
    if head_dim > MAX_HEAD_DIM or num_heads % num_kv_heads or (rotary is not None and head_dim % 2):
        raise ValueError(f"{spec} needs whole groups of heads, and a head_dim up to {MAX_HEAD_DIM}, even for RoPE")
    num_rows, num_blocks = qkv.shape[0], cache.keys.shape[1]
    num_sequences, table_width = batch.block_tables.shape
    out = qkv.new_empty(num_rows, num_heads * head_dim)
    if not num_rows:
        return out

    cos_sin, query_norm, key_norm = (rotary.cos_sin, rotary.query_norm, rotary.key_norm) if rotary else (None,) * 3
    max_positions = _UNLIMITED if cos_sin is None else cos_sin.shape[0]
    key_shape, value_shape = _page_shapes(num_blocks, spec)
    job = _Attention(
        address("qkv", qkv, (num_rows, (num_heads + 2 * num_kv_heads) * head_dim)),
        out.data_ptr(),
        address("the key cache", cache.keys, key_shape),
        address("the value cache", cache.values, value_shape),
        address("positions", batch.positions, (num_rows,), torch.int32),
        address("slots", batch.slots, (num_rows,), torch.int32),
        address("query_starts", batch.query_starts, (num_sequences + 1,), torch.int32),
        address("block_tables", batch.block_tables, (num_sequences, table_width), torch.int32),
        address("cos_sin", cos_sin, (max_positions, head_dim)),
        address("query_norm", query_norm, (head_dim,)),
        address("key_norm", key_norm, (head_dim,)),
        0,
        1,
        _VALUES + head_dim + -head_dim % BLOCK_SIZE,
        num_rows,
        num_sequences,
        table_width,
        num_blocks,
        max_positions,
        num_heads,
        num_kv_heads,
        head_dim,
        spec.window or _UNLIMITED,
        spec.scale,
        spec.softcap or 0.0,
        rotary.eps if rotary else 0.0,
    )
    perform(_AttentionCall(job, batch.positions.numpy()))
    return out


class _AttentionCall:
    """Chooses how to share out the work each time it runs, since a replay meets longer contexts."""

    def __init__(self, job: _Attention, positions: np.ndarray) -> None:
        self._job = job
        # Too few queries to give each thread its own: the threads share out the chunks of their contexts instead.
        self._positions = positions if job.num_rows * job.num_kv_heads < 4 * torch.get_num_threads() else None
        # Writing one key touches a cache line for each of its floats.
        self._write = write_pages.prepare(job, work=job.num_rows * job.num_kv_heads * job.head_dim * 64)
        self._num_chunks = 0
        self._calls: list[Callable[[], bool]] = []

    def __call__(self) -> None:
        if not self._write():
            raise ValueError(
                "the batch's rows, positions, slots and block tables disagree, or reach past the cache's "
                f"{self._job.num_blocks} blocks or the RoPE table"
            )
        num_chunks = 1 if self._positions is None else max(self._positions.tolist()) // CHUNK + 1
        if num_chunks != self._num_chunks:
            self._share_out(num_chunks)
        for call in self._calls:
            call()

    def _share_out(self, num_chunks: int) -> None:
        job, merges = self._job, []
        if num_chunks > 1:
            self._summaries = np.empty(job.num_rows * job.num_heads * num_chunks * job.summary_size, np.float32)
            job = job._replace(chunk_summaries=self._summaries.ctypes.data, num_chunks=num_chunks)
            merges = [merge_chunks.prepare(job, work=self._summaries.size)]
        self._calls = [attend.prepare(job, work=job.num_rows * job.num_heads * job.head_dim * CHUNK), *merges]
        self._num_chunks = num_chunks
