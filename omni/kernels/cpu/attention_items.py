"""Cuts a batch's attention into items of work, so that the rows which read the same pages read them together.

A query is one head of one row. An item is a run of the queries of one KV head, with the rows in `job.order`.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from omni.kernels.cpu.pages import AttentionJob
from omni.kernels.cpu.simd import TILE_ROWS, Pointer, instruction, routine
from omni.kernels.cpu.team import claim_one, job_of, kernel, refuse
from omni.kernels.interface import BLOCK_SIZE

CHUNK = 16 * BLOCK_SIZE  # positions whose keys and values stay in the L2 cache while the queries pass over them
ITEM_QUERIES = 8 * TILE_ROWS  # at most
ITEMS_A_THREAD = 4  # with fewer, threads would wait for each other

# A plan has the number of runs of queries, into how many items a context is cut, and then the runs' bounds.
NUM_RUNS, NUM_CHUNKS, BOUNDS = range(3)


@instruction(types.void(types.CPointer(types.int32), types.CPointer(types.int32), types.int64))
def _move(builder: Any, target: Any, source: Any, count: Any) -> None:
    cgutils.raw_memmove(builder, target, source, count, 4)


@routine
def _stays_in_bounds(job: AttentionJob) -> bool:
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
def _comes_before(job: AttentionJob, sequence: int, other: int) -> bool:
    """By the first of their earlier pages that differs."""
    own, theirs = job.block_tables + sequence * job.table_width, job.block_tables + other * job.table_width
    for page in range(
        min(job.positions[job.query_starts[sequence]], job.positions[job.query_starts[other]]) // BLOCK_SIZE
    ):
        if own[page] != theirs[page]:
            return own[page] < theirs[page]
    return False


@routine
def _order_rows(job: AttentionJob) -> None:
    ranked, count = job.plan, 0  # which is not yet written
    for sequence in range(job.num_sequences):
        if job.query_starts[sequence] < job.query_starts[sequence + 1]:
            low, high = 0, count
            while low < high:
                middle = (low + high) // 2
                low, high = (low, middle) if _comes_before(job, sequence, ranked[middle]) else (middle + 1, high)
            _move(ranked + (low + 1), ranked + low, count - low)
            ranked[low] = sequence
            count += 1
    place = 0
    for rank in range(count):
        for row in range(job.query_starts[ranked[rank]], job.query_starts[ranked[rank] + 1]):
            job.order[place], job.sequences[place] = row, ranked[rank]
            place += 1


@kernel(
    AttentionJob,
    refusal="the batch's rows, positions, slots and block tables disagree, or reach past the cache or the RoPE table",
)
def plan_items(team: Pointer) -> None:
    job = job_of(team)
    if claim_one(team):
        return
    if not _stays_in_bounds(job):
        refuse(team)
        return
    _order_rows(job)
    group, num_chunks = job.num_heads // job.num_kv_heads, 1
    if job.num_rows <= job.max_split_rows:  # too few to give each thread its own, so threads share out the contexts
        for row in range(job.num_rows):
            num_chunks = max(num_chunks, job.positions[row] // CHUNK + 1)
    num_tiles = -(-job.num_rows * job.num_heads * num_chunks // (TILE_ROWS * ITEMS_A_THREAD * job.num_threads))
    most = min(ITEM_QUERIES, TILE_ROWS * num_tiles)

    bounds, num_runs = job.plan + BOUNDS, 0
    bounds[0] = 0
    for place in range(1, job.num_rows + 1):
        while place * group - bounds[num_runs] > most:
            bounds[num_runs + 1] = bounds[num_runs] + most
            num_runs += 1
        tables, width = job.block_tables, job.table_width
        if place == job.num_rows or tables[job.sequences[place] * width] != tables[job.sequences[place - 1] * width]:
            bounds[num_runs + 1] = place * group
            num_runs += 1
    job.plan[NUM_RUNS], job.plan[NUM_CHUNKS] = num_runs, num_chunks
