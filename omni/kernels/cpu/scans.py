"""Recurrences over packed rows. Each sequence goes on from its own state in a pool, and updates it in place.

A state has the size that transformers gives it, in a layout of our own.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni.kernels.cpu.simd import LANES, Pointer, first_lane, lane_sum, load, multiply_add, routine, splat, store
from omni.kernels.cpu.team import Floats, Ints, Kernel, Longs, address, claim_each, job_of, kernel, refuse

WIDTH_MULTIPLE = LANES  # of the axis that a kernel reads as vectors
KEY_MULTIPLE = 4  # of the delta rule's keys
_CHANNELS_AT_ONCE = 32 * LANES
_REFUSAL = "a sequence's rows or its recurrent state lie outside their tensors"


class Sequences(NamedTuple):
    """Of a batch. Any that are empty come last."""

    starts: Tensor  # int32 [sequences + 1]
    states: Tensor  # int64 [sequences]: each one's place in a pool


class _Scan(NamedTuple):
    starts: Ints
    indices: Longs
    num_sequences: int
    num_rows: int
    pool: Floats
    pool_size: int
    out: Floats
    values: Floats
    queries: Floats
    keys: Floats  # or a convolution's weights
    decays: Floats
    rates: Floats  # for the delta rule only
    num_heads: int
    num_key_heads: int
    key_dim: int  # or a convolution's length
    value_dim: int


@routine
def _claim_spans(team: Pointer, num_parts: int) -> Iterator[tuple[int, int, int, int]]:
    """Each item as its sequence's place in the pool, its first row and its end, and its part."""
    job, count = job_of(team), 0
    while count < job.num_sequences and job.starts[count] < job.num_rows:
        count += 1
    for item in claim_each(team, count * num_parts):
        sequence, part = divmod(item, num_parts)
        first, end, index = job.starts[sequence], job.starts[sequence + 1], job.indices[sequence]
        if 0 <= first <= end <= job.num_rows and 0 <= index < job.pool_size:
            yield index, first, end, part
        else:
            refuse(team)


@routine
def _recall(state: Pointer, key: Pointer, key_dim: int) -> Any:
    """Four sums, since each must wait for the one before it."""
    a = b = c = d = splat(0.0)
    for index in range(0, key_dim, KEY_MULTIPLE):
        a = multiply_add(splat(key[index]), load(state + index * LANES), a)
        b = multiply_add(splat(key[index + 1]), load(state + (index + 1) * LANES), b)
        c = multiply_add(splat(key[index + 2]), load(state + (index + 2) * LANES), c)
        d = multiply_add(splat(key[index + 3]), load(state + (index + 3) * LANES), d)
    return (a + b) + (c + d)


@routine
def _update(state: Pointer, index: int, key: Pointer, query: Pointer, decay: Any, change: Any, total: Any) -> Any:
    updated = multiply_add(splat(key[index]), change, load(state + index * LANES) * decay)
    store(state + index * LANES, updated)
    return multiply_add(splat(query[index]), updated, total)


@kernel(_Scan, _REFUSAL)
def scan_delta_rule(team: Pointer) -> None:
    """Each vector of a head's values is a recurrence of its own, whose `[key_dim, LANES]` stay in the L1 cache."""
    job = job_of(team)
    for place, first, end, head in _claim_spans(team, job.num_heads):
        for column in range(0, job.value_dim, LANES):
            state = job.pool + ((place * job.num_heads + head) * job.value_dim + column) * job.key_dim
            for row in range(first, end):
                own = row * job.num_heads + head
                shared = (row * job.num_key_heads + head * job.num_key_heads // job.num_heads) * job.key_dim
                query, key, decay = job.queries + shared, job.keys + shared, splat(job.decays[own])
                value = load(job.values + own * job.value_dim + column)
                change = (value - _recall(state, key, job.key_dim) * decay) * splat(job.rates[own])
                a = b = c = d = splat(0.0)
                for index in range(0, job.key_dim, KEY_MULTIPLE):
                    a = _update(state, index, key, query, decay, change, a)
                    b = _update(state, index + 1, key, query, decay, change, b)
                    c = _update(state, index + 2, key, query, decay, change, c)
                    d = _update(state, index + 3, key, query, decay, change, d)
                store(job.out + own * job.value_dim + column, (a + b) + (c + d))


@kernel(_Scan, _REFUSAL)
def scan_state_space(team: Pointer) -> None:
    job = job_of(team)
    for place, first, end, head in _claim_spans(team, job.num_heads):
        for row in range(first, end):
            own = row * job.num_heads + head
            shared = (row * job.num_key_heads + head * job.num_key_heads // job.num_heads) * job.key_dim
            query, key, decay = job.queries + shared, job.keys + shared, splat(job.decays[own])
            for channel in range(job.value_dim):
                state = job.pool + ((place * job.num_heads + head) * job.value_dim + channel) * job.key_dim
                value, out = splat(job.values[own * job.value_dim + channel]), splat(0.0)
                for index in range(0, job.key_dim, LANES):
                    updated = multiply_add(value, load(key + index), load(state + index) * decay)
                    store(state + index, updated)
                    out = multiply_add(updated, load(query + index), out)
                job.out[own * job.value_dim + channel] = first_lane(lane_sum(out))


@routine
def _input_at(job: _Scan, state: Pointer, first: int, row: int) -> Pointer:
    """A row before the sequence's first is among the last few, which its state holds."""
    return job.values + row * job.value_dim if row >= first else state + (row - first + job.key_dim) * job.value_dim


@kernel(_Scan, _REFUSAL)
def convolve(team: Pointer) -> None:
    job = job_of(team)
    length, width = job.key_dim, job.value_dim
    for place, first, end, part in _claim_spans(team, -(-width // _CHANNELS_AT_ONCE)):
        state = job.pool + place * length * width
        low, high = part * _CHANNELS_AT_ONCE, min(width, (part + 1) * _CHANNELS_AT_ONCE)
        for row in range(first, end):
            out = job.out + row * width
            for tap in range(length):
                source, weights = _input_at(job, state, first, row + tap + 1 - length), job.keys + tap * width
                for channel in range(low, high, LANES):
                    total = load(out + channel) if tap else splat(0.0)
                    store(out + channel, multiply_add(load(source + channel), load(weights + channel), total))
        for tap in range(length):
            source = _input_at(job, state, first, end + tap - length)
            for channel in range(low, high, LANES):
                store(state + tap * width + channel, load(source + channel))


def delta_rule(
    sequences: Sequences, pool: Tensor, queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor, rates: Tensor
) -> Tensor:
    """A state is `[heads, key_dim, value_dim]`, and the others are `[rows, heads, ...]`."""
    state_shape = values.shape[1], keys.shape[2], values.shape[2]
    return _scan(scan_delta_rule, sequences, pool, state_shape, values, queries, keys, decays, rates)


def state_space(
    sequences: Sequences, pool: Tensor, inputs: Tensor, writes: Tensor, reads: Tensor, decays: Tensor
) -> Tensor:
    """Mamba 2's scan. A state is `[heads, head_dim, state_dim]`. Its B, `writes`, acts as the keys, and its C, `reads`,
    as the queries."""
    state_shape = *inputs.shape[1:], writes.shape[2]
    return _scan(scan_state_space, sequences, pool, state_shape, inputs, reads, writes, decays, None)


def convolution(sequences: Sequences, pool: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Causal, and of each channel alone. `weights` is `[length, channels]`, and a state is `[channels, length]`."""
    out, (length, width) = torch.empty_like(rows), weights.shape
    sources = address("rows", rows, (len(rows), width)), 0, address("weights", weights, (length, width)), 0, 0
    job = *_first_fields(sequences, pool, (width, length), out), *sources, 0, 0, length, width
    convolve(job, work=rows.numel() * length)
    return out


def _scan(scan: Kernel, sequences: Sequences, pool: Tensor, state_shape: tuple[int, ...], *tensors: Any) -> Tensor:
    values, queries, keys, decays, rates = tensors
    num_rows, num_heads, value_dim = values.shape
    _, num_key_heads, key_dim = keys.shape
    out = torch.empty_like(values)
    sources = (
        address("values", values, out.shape),
        address("queries", queries, (num_rows, num_key_heads, key_dim)),
        address("keys", keys, queries.shape),
        address("decays", decays, (num_rows, num_heads)),
        address("rates", rates, (num_rows, num_heads)),
    )
    job = *_first_fields(sequences, pool, state_shape, out), *sources, num_heads, num_key_heads, key_dim, value_dim
    scan(job, work=values.numel() * key_dim)
    return out


def _first_fields(sequences: Sequences, pool: Tensor, state_shape: tuple[int, ...], out: Tensor) -> tuple[int, ...]:
    count = len(sequences.states)
    return (
        address("starts", sequences.starts, (count + 1,), torch.int32),
        address("the states' places", sequences.states, (count,), torch.int64),
        count,
        len(out),
        address("the pool", pool, (len(pool), *state_shape)),
        len(pool),
        out.data_ptr(),
    )
