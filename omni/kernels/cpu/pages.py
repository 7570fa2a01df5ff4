"""The KV cache's pages, and what happens to queries and keys on their way in.

Keys are stored as [KV head, block, head_dim, BLOCK_SIZE] and values as [KV head, block, BLOCK_SIZE, head_dim], so a
page is the right side of a tile product as it lies.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from omni.errors import LaunchError
from omni.kernels.cpu.memory import Arena
from omni.kernels.cpu.norm import rms_norm
from omni.kernels.cpu.simd import Pointer, is_given, routine, stack_floats
from omni.kernels.cpu.team import Floats, Ints, claim_runs, job_of, kernel, refuse
from omni.kernels.interface import BLOCK_SIZE, AttentionSpec, KVCache

MAX_HEAD_DIM = 512  # bounds the scratch space on each thread's stack

_new_head = stack_floats(MAX_HEAD_DIM)


class AttentionJob(NamedTuple):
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
    chunk_summaries: Floats  # [rows, heads, chunks, summary_size], if threads may share a context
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
def _head_of(job: AttentionJob, row: int, head: int) -> Pointer:
    return job.qkv + (row * (job.num_heads + 2 * job.num_kv_heads) + head) * job.head_dim


@routine
def rotate(job: AttentionJob, row: int, head: int, norm: Pointer, scale: float, out: Pointer) -> None:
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


@kernel(
    AttentionJob,
    refusal="the batch's rows, positions, slots and block tables disagree, or reach past the cache or the RoPE table",
)
def write_pages(team: Pointer) -> None:
    job = job_of(team)
    if not _stays_in_bounds(job):
        refuse(team)
        return
    key = _new_head()
    for first, end in claim_runs(team, job.num_kv_heads * job.num_rows):
        for item in range(first, end):
            kv_head, row = divmod(item, job.num_rows)
            block, offset = divmod(job.slots[row], BLOCK_SIZE)
            page = (kv_head * job.num_blocks + block) * BLOCK_SIZE * job.head_dim
            rotate(job, row, job.num_heads + kv_head, job.key_norm, 1.0, key)
            for index in range(job.head_dim):
                job.keys[page + index * BLOCK_SIZE + offset] = key[index]
            value = _head_of(job, row, job.num_heads + job.num_kv_heads + kv_head)
            for index in range(job.head_dim):
                job.values[page + offset * job.head_dim + index] = value[index]


def page_shapes(num_blocks: int, spec: AttentionSpec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    heads = (spec.num_kv_heads, num_blocks)
    return (*heads, spec.head_dim, BLOCK_SIZE), (*heads, BLOCK_SIZE, spec.head_dim)


def read_cache(cache: KVCache, slots: torch.Tensor) -> KVCache:
    by_position = cache.keys.transpose(2, 3), cache.values
    return KVCache(*(pages[:, slots // BLOCK_SIZE, slots % BLOCK_SIZE] for pages in by_position))


def allocate_cache(num_blocks: int, spec: AttentionSpec) -> KVCache:
    if spec.head_dim > MAX_HEAD_DIM:
        raise LaunchError(f"head_dim {spec.head_dim} is too large: the CPU kernels take up to {MAX_HEAD_DIM}")
    key_shape, value_shape = page_shapes(num_blocks, spec)
    size = math.prod(key_shape)
    # Values come first: when head_dim isn't a multiple of the tile's width, a tile reads past them into unused lanes.
    values, keys = Arena(slab_bytes=0).empty((2, size), torch.float32)
    return KVCache(keys.view(key_shape), values.view(value_shape))
