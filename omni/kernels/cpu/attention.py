"""Causal attention straight from the pages, for prompts and single rows alike.

A context is cut into chunks at fixed positions. Each gets a summary with its own softmax, and those are merged in
order. So the result is the same to the bit however rows are batched and whichever threads compute the chunks.
A query is one head of one row.
"""

import numpy as np
import torch
from torch import Tensor

from omni.kernels.cpu.pages import MAX_HEAD_DIM, AttentionJob, page_shapes, rotate, write_pages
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
from omni.kernels.cpu.team import address, claim_each, claim_one, job_of, kernel
from omni.kernels.cpu.tile import NUM_SIDES, TILE_WIDTH, column_sides, multiply_tile
from omni.kernels.interface import BLOCK_SIZE, AttentionSpec, KVCache, PagedBatch, Rotary

_CHUNK = 16 * BLOCK_SIZE  # positions whose keys and values stay in the L2 cache while the queries pass over them

_LOWEST = -3e38  # finite, so that a query that sees nothing of a chunk gets zero weights rather than NaN

# A summary of some positions for one query: the top score in every lane, the weights summed by lane, and the weighted
# sum of the values. Scores are scaled so that a weight is a power of two.
_TOP, _TOTALS, _VALUES = 0, LANES, 2 * LANES

_new_scores = stack_floats(TILE_ROWS * _CHUNK)

_ITEM_QUERIES = 8 * TILE_ROWS  # queries in one item of work
_UNLIMITED = 1 << 40

_new_queries = stack_floats(_ITEM_QUERIES * MAX_HEAD_DIM)
_new_tile_summaries = stack_floats(TILE_ROWS * (_VALUES + MAX_HEAD_DIM))
_new_item_summaries = stack_floats(_ITEM_QUERIES * (_VALUES + MAX_HEAD_DIM))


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
def _pages(start: Pointer, table: Pointer, first: int, last: int, size: int) -> tuple[Pointer, ...]:
    """The sides of a tile, for these pages' keys. The last page stands in for any that are missing."""
    a, b, c = min(first + 1, last), min(first + 2, last), min(first + 3, last)
    return start + table[first] * size, start + table[a] * size, start + table[b] * size, start + table[c] * size


@routine
def _summarize_chunk(
    job: AttentionJob, table: Pointer, kv_head: int, chunk: int, queries: Pointer, query: int, height: int, out: Pointer
) -> bool:
    """Summarize a chunk for a tile of queries. False if none of them sees it.

    `query` numbers the tile's first: its position times the group size, plus its head's place in the group.
    """
    group, head_dim = job.num_heads // job.num_kv_heads, job.head_dim
    first = max(chunk * _CHUNK, query // group + 1 - job.window)
    end = min((chunk + 1) * _CHUNK, (query + height - 1) // group + 1)
    if first >= end:
        return False
    page_size = BLOCK_SIZE * head_dim
    head_start = kv_head * job.num_blocks * page_size
    keys, values = job.keys + head_start, job.values + head_start
    table = table + first // BLOCK_SIZE
    origin = first - first % BLOCK_SIZE
    num_pages = -(-(end - origin) // BLOCK_SIZE)
    scores = _new_scores()

    for page in range(0, num_pages, NUM_SIDES):
        is_last, last = page + NUM_SIDES >= num_pages, num_pages - 1
        following = _pages(values if is_last else keys, table, 0 if is_last else page + NUM_SIDES, last, page_size)
        rights, target = _pages(keys, table, page, last, page_size), (scores + page * BLOCK_SIZE, _CHUNK)
        multiply_tile(height, head_dim, (queries, head_dim), rights, BLOCK_SIZE, target, False, following)

    for row in range(height):
        seen = (query + row) // group + 1 - origin
        summary = out + row * job.summary_size
        _soften(scores + row * _CHUNK, num_pages * BLOCK_SIZE, seen - job.window, seen, job.softcap, summary)

    for page in range(num_pages):
        # Slots outside the range may hold NaN, which a zero weight wouldn't cancel.
        skipped = max(first - origin - page * BLOCK_SIZE, 0)
        depth = min(end - origin - page * BLOCK_SIZE, BLOCK_SIZE) - skipped
        weights = (scores + page * BLOCK_SIZE + skipped, _CHUNK)
        source = values + table[page] * page_size + skipped * head_dim
        following = values + table[min(page + NUM_SIDES, num_pages - 1)] * page_size
        for column in range(0, head_dim, TILE_WIDTH):
            rights, aheads = column_sides(source, column, head_dim), column_sides(following, column, head_dim)
            target = (out + _VALUES + column, job.summary_size)
            multiply_tile(height, depth, weights, rights, head_dim, target, page > 0, aheads)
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
def _emit(job: AttentionJob, summary: Pointer, row: int, head: int) -> None:
    out = job.out + (row * job.num_heads + head) * job.head_dim
    factor = splat(1.0) / lane_sum(load(summary + _TOTALS))
    for index in range(0, job.head_dim, LANES):
        store_first(out + index, load(summary + _VALUES + index) * factor, job.head_dim - index)


@routine
def _num_shared_chunks(job: AttentionJob) -> int:
    """Into how many items a context is cut. It is decided here, since a replay meets longer contexts."""
    last_position = 0
    if is_given(job.chunk_summaries):
        for row in range(job.num_rows):
            last_position = max(last_position, job.positions[row])
    return last_position // _CHUNK + 1


@routine
def _attend_item(
    job: AttentionJob, sequence: int, kv_head: int, first: int, count: int, only_chunk: int, num_chunks: int
) -> None:
    """Attend for `count` of the sequence's queries that share a KV head, starting from its `first`."""
    group, size = job.num_heads // job.num_kv_heads, job.summary_size
    first_row = job.query_starts[sequence]
    query = job.positions[first_row] * group + first
    first_chunk, last_chunk = max(0, query // group + 1 - job.window) // _CHUNK, (query + count - 1) // group // _CHUNK
    shared = num_chunks > 1
    if shared:
        first_chunk = last_chunk = only_chunk

    queries, summaries, tile = _new_queries(), _new_item_summaries(), _new_tile_summaries()
    for index in range(count):
        row, member = divmod(first + index, group)
        target = queries + index * job.head_dim
        rotate(job, first_row + row, kv_head * group + member, job.query_norm, job.scale * LOG2_E, target)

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
            target = job.chunk_summaries + ((row * job.num_heads + head) * num_chunks + only_chunk) * size
            for field in range(size):
                target[field] = summaries[index * size + field]
        else:
            _emit(job, summaries + index * size, row, head)


@kernel(AttentionJob)
def attend(team: Pointer) -> None:
    job = job_of(team)
    group, num_chunks = job.num_heads // job.num_kv_heads, _num_shared_chunks(job)
    item = claim_one(team)
    passed = 0
    # A head at a time, so that the pages of a shared prefix stay in the L2 cache from one sequence to the next.
    for kv_head in range(job.num_kv_heads):
        for sequence in range(job.num_sequences):
            num_queries = (job.query_starts[sequence + 1] - job.query_starts[sequence]) * group
            num_runs = -(-num_queries // _ITEM_QUERIES)
            num_items = num_runs * num_chunks
            while item < passed + num_items:
                # Backwards, so that the short items come last and fill the gaps.
                chunk, run = divmod(passed + num_items - 1 - item, num_runs)
                first = run * _ITEM_QUERIES
                _attend_item(job, sequence, kv_head, first, min(_ITEM_QUERIES, num_queries - first), chunk, num_chunks)
                item = claim_one(team)
            passed += num_items


@kernel(AttentionJob)
def merge_chunks(team: Pointer) -> None:
    job = job_of(team)
    size, num_chunks, summary = job.summary_size, _num_shared_chunks(job), _new_tile_summaries()
    if num_chunks == 1:
        return
    for item in claim_each(team, job.num_rows * job.num_heads):
        _clear(summary, size)
        for chunk in range(num_chunks):
            _merge(summary, job.chunk_summaries + (item * num_chunks + chunk) * size, size)
        _emit(job, summary, item // job.num_heads, item % job.num_heads)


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
    key_shape, value_shape = page_shapes(num_blocks, spec)
    summary_size, summaries = _VALUES + head_dim + -head_dim % TILE_WIDTH, None
    # Too few queries to give each thread its own: the threads share out the chunks of their contexts instead.
    if num_rows * num_kv_heads < 4 * torch.get_num_threads():
        summaries = qkv.new_empty(num_rows * num_heads * -(-table_width * BLOCK_SIZE // _CHUNK) * summary_size)
    job = AttentionJob(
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
        0 if summaries is None else summaries.data_ptr(),
        summary_size,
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
    write_pages(job, work=num_rows * num_kv_heads * head_dim * 64)  # a key touches a cache line for each of its floats
    attend(job, work=num_rows * num_heads * head_dim * _CHUNK)
    if summaries is not None:
        merge_chunks(job, work=summaries.numel())
    return out
