"""The KV cache's pages, and what happens to queries and keys on their way in.

Keys are stored as [KV head, block, head_dim, BLOCK_SIZE] and values as [KV head, block, BLOCK_SIZE, head_dim], so a
page is the right side of a tile product as it lies. They are float32 or float16.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types

from omni.errors import LaunchError
from omni.kernels.cpu.memory import Arena
from omni.kernels.cpu.norm import rms_norm
from omni.kernels.cpu.simd import HAS_HALVES, Pointer, instruction, is_given, routine, stack_floats
from omni.kernels.cpu.team import Floats, Ints, claim_runs, job_of, kernel
from omni.kernels.interface import BLOCK_SIZE, AttentionSpec, KVCache

MAX_HEAD_DIM = 512  # bounds the scratch space on each thread's stack

_MAX_HALF = np.float32(65504)  # an infinity would spoil even the rows that give it no weight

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
    sinks: Floats
    # What `plan_items` writes.
    order: Ints  # [rows]: the rows, with those of sequences that share pages side by side
    sequences: Ints  # [rows]: whose each of those is
    plan: Ints
    chunk_summaries: Floats  # [rows, heads, chunks, summary_size], for when threads share a context
    max_split_rows: int  # that those have room for
    summary_size: int
    tile: int
    item_size: int  # of a key's or a value's numbers, in bytes
    num_threads: int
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


@instruction(types.void(types.CPointer(types.float32), types.int64, types.float32))
def _store_half(builder: Any, start: Any, index: Any, value: Any) -> None:
    if HAS_HALVES:  # otherwise LLVM couldn't link the conversion, and the launch refuses such pages
        halves = builder.bitcast(start, ir.HalfType().as_pointer())
        builder.store(builder.fptrunc(value, ir.HalfType()), builder.gep(halves, [index]))


@routine
def _write(job: AttentionJob, head: Pointer, pages: Pointer, first: int, stride: int) -> None:
    if job.item_size == 2:
        for index in range(job.head_dim):
            value = head[index]
            _store_half(
                pages, first + index * stride, np.copysign(_MAX_HALF, value) if abs(value) > _MAX_HALF else value
            )
    else:
        for index in range(job.head_dim):
            pages[first + index * stride] = head[index]


@kernel(AttentionJob)
def write_pages(team: Pointer) -> None:
    job, key = job_of(team), _new_head()
    for first, end in claim_runs(team, job.num_kv_heads * job.num_rows):
        for item in range(first, end):
            kv_head, row = divmod(item, job.num_rows)
            block, offset = divmod(job.slots[row], BLOCK_SIZE)
            page = (kv_head * job.num_blocks + block) * BLOCK_SIZE * job.head_dim
            rotate(job, row, job.num_heads + kv_head, job.key_norm, 1.0, key)
            _write(job, key, job.keys, page + offset, BLOCK_SIZE)
            value = _head_of(job, row, job.num_heads + job.num_kv_heads + kv_head)
            _write(job, value, job.values, page + offset * job.head_dim, 1)


def page_shapes(num_blocks: int, spec: AttentionSpec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    heads = (spec.num_kv_heads, num_blocks)
    return (*heads, spec.head_dim, BLOCK_SIZE), (*heads, BLOCK_SIZE, spec.head_dim)


def read_cache(cache: KVCache, slots: torch.Tensor) -> KVCache:
    by_position = cache.keys.transpose(2, 3), cache.values
    return KVCache(*(pages[:, slots // BLOCK_SIZE, slots % BLOCK_SIZE].float() for pages in by_position))


def allocate_cache(num_blocks: int, spec: AttentionSpec, dtype: torch.dtype) -> KVCache:
    if spec.head_dim > MAX_HEAD_DIM:
        raise LaunchError(f"head_dim {spec.head_dim} is too large: the CPU kernels take up to {MAX_HEAD_DIM}")
    if spec.head_dim * dtype.itemsize % 4:
        raise LaunchError(f"--kv-cache-dtype float16 needs an even head_dim, and this model's is {spec.head_dim}")
    key_shape, value_shape = page_shapes(num_blocks, spec)
    size = math.prod(key_shape)
    # Values come first: when head_dim isn't a multiple of the tile's width, a tile reads past them into unused lanes.
    values, keys = Arena(slab_bytes=0).empty((2, size), dtype)
    return KVCache(keys.view(key_shape), values.view(value_shape))
