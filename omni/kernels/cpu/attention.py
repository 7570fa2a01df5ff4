"""Causal attention straight from the pages, for prompts and single rows alike.

A context is cut into chunks at fixed positions. Each gets a summary with its own softmax, and those are merged in
order. So the result is the same to the bit however rows are batched and whichever threads compute the chunks.
Sequences that share pages read them once. Each sum still runs in order of position, so that changes no bit either.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from omni.kernels.cpu.attention_items import (
    BOUNDS,
    CHUNK,
    ITEM_QUERIES,
    ITEMS_A_THREAD,
    NUM_CHUNKS,
    NUM_RUNS,
    plan_items,
)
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
    stack_ints,
    store,
    store_first,
)
from omni.kernels.cpu.team import address, claim_each, job_of, kernel
from omni.kernels.cpu.tile import NUM_SIDES, TILE_WIDTH, column_sides, multiply_tile, tile_of
from omni.kernels.interface import BLOCK_SIZE, AttentionSpec, KVCache, PagedBatch, Rotary

_LOWEST = -3e38  # finite, so that a query that sees nothing of a chunk gets zero weights rather than NaN

# A summary of some positions for one query: the top score in every lane, the weights summed by lane, and the weighted
# sum of the values. Scores are scaled so that a weight is a power of two.
_TOP, _TOTALS, _VALUES = 0, LANES, 2 * LANES

_UNLIMITED = 1 << 40
_SCORES = CHUNK + TILE_WIDTH  # of a query, with room for the last tile to run over

_new_scores = stack_floats(TILE_ROWS * _SCORES)
_new_queries = stack_floats(ITEM_QUERIES * MAX_HEAD_DIM)
_new_integers = stack_ints(ITEM_QUERIES)
_new_tile_summaries = stack_floats(TILE_ROWS * (_VALUES + MAX_HEAD_DIM))
_new_item_summaries = stack_floats(ITEM_QUERIES * (_VALUES + MAX_HEAD_DIM))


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
def _end_of_shared(job: AttentionJob, tables: Pointer, positions: Pointer, height: int, start: int) -> int:
    """Where the pages end, in the chunk at `start`, that all of a tile's queries share and see whole."""
    if tables[0] == tables[height - 1]:
        return start
    end = start + CHUNK
    for query in range(height):
        own, first = job.block_tables + tables[query], job.block_tables + tables[0]
        page, end = start // BLOCK_SIZE, min(end, positions[query] + 1)
        if positions[query] + 1 - job.window > start:
            return start
        while (page + 1) * BLOCK_SIZE <= end and own[page] == first[page]:
            page += 1
        end = page * BLOCK_SIZE
    return end


@routine
def _parts(
    window: int, tables: Pointer, positions: Pointer, height: int, start: int, shared_end: int
) -> Iterator[tuple[int, int, int, int]]:
    """Queries that read the same positions of a chunk: the first of them, their count, and those positions' bounds."""
    if start < shared_end:
        yield 0, height, start, shared_end
    first = 0
    for stop in range(1, height + 1):
        if stop == height or tables[stop] != tables[first]:
            low, high = max(shared_end, positions[first] + 1 - window), min(start + CHUNK, positions[stop - 1] + 1)
            if low < high:
                yield first, stop - first, low, high
            first = stop


@routine
def _summarize_chunk(
    job: AttentionJob,
    kv_head: int,
    chunk: int,
    queries: Pointer,
    tables: Pointer,
    positions: Pointer,
    height: int,
    out: Pointer,
) -> None:
    """For a tile of queries, each with its position, and with the place of its table among the block tables."""
    head_dim, start, scores = job.head_dim, chunk * CHUNK, _new_scores()
    side_words, head_words = BLOCK_SIZE * job.item_size // 4, head_dim * job.item_size // 4
    page_words = BLOCK_SIZE * head_words
    keys, values = job.keys + kv_head * job.num_blocks * page_words, job.values + kv_head * job.num_blocks * page_words
    shared_end = _end_of_shared(job, tables, positions, height, start)

    origin, end = start + CHUNK, start
    for query, count, low, high in _parts(job.window, tables, positions, height, start, shared_end):
        table, first, last = job.block_tables + tables[query], low // BLOCK_SIZE, (high - 1) // BLOCK_SIZE
        origin, end = min(origin, first * BLOCK_SIZE), max(end, (last + 1) * BLOCK_SIZE)
        for page in range(first, last + 1, NUM_SIDES):
            is_last = page + NUM_SIDES > last
            aheads = _pages(
                values if is_last else keys, table, first if is_last else page + NUM_SIDES, last, page_words
            )
            left, rights = (queries + query * head_dim, head_dim), _pages(keys, table, page, last, page_words)
            target = scores + query * _SCORES + (page * BLOCK_SIZE - start), _SCORES
            multiply_tile(job.tile, count, head_dim, left, rights, side_words, target, False, aheads)

    for query in range(height):
        summary, seen = out + query * job.summary_size, positions[query] + 1 - origin
        _clear(summary, job.summary_size)
        own = scores + query * _SCORES + (origin - start)
        _soften(own, end - origin, seen - job.window, seen, job.softcap, summary)

    for query, count, low, high in _parts(job.window, tables, positions, height, start, shared_end):
        table, last, position = job.block_tables + tables[query], (high - 1) // BLOCK_SIZE, low
        while position < high:  # slots outside the range may hold NaN, which a zero weight wouldn't cancel
            page = stop = position // BLOCK_SIZE
            while stop < last and table[stop + 1] == table[stop] + 1:  # pages that follow each other in memory are one
                stop += 1
            depth = min(high, (stop + 1) * BLOCK_SIZE) - position
            weights = scores + query * _SCORES + (position - start)
            source = values + table[page] * page_words + position % BLOCK_SIZE * head_words
            following = values + table[min(page + NUM_SIDES, last)] * page_words
            for column in range(0, head_dim, TILE_WIDTH):
                rights = column_sides(source, column * job.item_size // 4, head_words, side_words)
                aheads = column_sides(following, column * job.item_size // 4, head_words, side_words)
                target = out + query * job.summary_size + _VALUES + column, job.summary_size
                multiply_tile(job.tile, count, depth, (weights, _SCORES), rights, head_words, target, True, aheads)
            position += depth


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
    total, kept = lane_sum(load(summary + _TOTALS)), splat(1.0)
    if is_given(job.sinks):
        sink = splat(job.sinks[head] * LOG2_E)
        top = maximum(load(summary + _TOP), sink)
        kept = exp2(load(summary + _TOP) - top)
        total = total * kept + exp2(sink - top)
    factor = kept / total
    for index in range(0, job.head_dim, LANES):
        store_first(out + index, load(summary + _VALUES + index) * factor, job.head_dim - index)


@routine
def _attend_item(job: AttentionJob, kv_head: int, first: int, count: int, only_chunk: int) -> None:
    group, size, num_chunks = job.num_heads // job.num_kv_heads, job.summary_size, job.plan[NUM_CHUNKS]
    queries, summaries, tile = _new_queries(), _new_item_summaries(), _new_tile_summaries()
    tables, positions, first_chunk, last_chunk = _new_integers(), _new_integers(), _UNLIMITED, 0
    for index in range(count):
        place, member = divmod(first + index, group)
        row, head = job.order[place], kv_head * group + member
        tables[index], positions[index] = job.sequences[place] * job.table_width, job.positions[row]
        first_chunk = min(first_chunk, max(0, positions[index] + 1 - job.window) // CHUNK)
        last_chunk = max(last_chunk, positions[index] // CHUNK)
        rotate(job, row, head, job.query_norm, job.scale * LOG2_E, queries + index * job.head_dim)
    if num_chunks > 1:
        first_chunk = last_chunk = only_chunk

    for chunk in range(first_chunk, last_chunk + 1):
        for index in range(0, count, TILE_ROWS):
            height = min(TILE_ROWS, count - index)
            running, own = summaries + index * size, queries + index * job.head_dim
            out = running if chunk == first_chunk else tile
            _summarize_chunk(job, kv_head, chunk, own, tables + index, positions + index, height, out)
            for offset in range(0, height * size * (chunk > first_chunk), size):
                _merge(running + offset, tile + offset, size)

    for index in range(count):
        place, member = divmod(first + index, group)
        row, head = job.order[place], kv_head * group + member
        if num_chunks > 1:
            target = job.chunk_summaries + ((row * job.num_heads + head) * num_chunks + only_chunk) * size
            for field in range(size):
                target[field] = summaries[index * size + field]
        else:
            _emit(job, summaries + index * size, row, head)


@kernel(AttentionJob)
def attend(team: Pointer) -> None:
    job = job_of(team)
    bounds, num_runs, num_chunks = job.plan + BOUNDS, job.plan[NUM_RUNS], job.plan[NUM_CHUNKS]
    # A head at a time, so that the pages of a shared prefix stay in the L2 cache from one item to the next.
    for item in claim_each(team, job.num_kv_heads * num_chunks * num_runs):
        kv_head, chunk = divmod(item // num_runs, num_chunks)
        run = num_runs - 1 - item % num_runs  # backwards, so that a prompt's short items come last and fill the gaps
        _attend_item(job, kv_head, bounds[run], bounds[run + 1] - bounds[run], chunk)


@kernel(AttentionJob)
def merge_chunks(team: Pointer) -> None:
    job = job_of(team)
    size, num_chunks, summary = job.summary_size, job.plan[NUM_CHUNKS], _new_tile_summaries()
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
    summary_size = _VALUES + head_dim + -head_dim % TILE_WIDTH
    dtype, num_threads = cache.keys.dtype, torch.get_num_threads()
    max_split_rows = (ITEMS_A_THREAD * num_threads - 1) // num_kv_heads
    summaries = qkv.new_empty(max_split_rows * num_heads * -(-table_width * BLOCK_SIZE // CHUNK) * summary_size)
    plan_size = BOUNDS + 1 + num_rows * (1 + num_heads // num_kv_heads)
    order, sequences, plan = (batch.positions.new_empty(size) for size in (num_rows, num_rows, plan_size))
    job = (
        address("qkv", qkv, (num_rows, (num_heads + 2 * num_kv_heads) * head_dim)),
        out.data_ptr(),
        address("the key cache", cache.keys, key_shape, dtype),
        address("the value cache", cache.values, value_shape, dtype),
        address("positions", batch.positions, (num_rows,), torch.int32),
        address("slots", batch.slots, (num_rows,), torch.int32),
        address("query_starts", batch.query_starts, (num_sequences + 1,), torch.int32),
        address("block_tables", batch.block_tables, (num_sequences, table_width), torch.int32),
        address("cos_sin", cos_sin, (max_positions, head_dim)),
        address("query_norm", query_norm, (head_dim,)),
        address("key_norm", key_norm, (head_dim,)),
        address("sinks", spec.sinks, (num_heads,)),
        *map(Tensor.data_ptr, (order, sequences, plan, summaries)),
        max_split_rows,
        summary_size,
        tile_of(dtype),
        dtype.itemsize,
        num_threads,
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
    plan_items(job, work=0)
    write_pages(job, work=num_rows * num_kv_heads * head_dim * 64)  # a key touches a cache line for each of its floats
    attend(job, work=num_rows * num_heads * head_dim * CHUNK)
    merge_chunks(job, work=summaries.numel())
    return out
