"""Recurrences, a row at a time. One head's state stays in the cache for its whole span, and is updated in place."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni.kernels.cpu.simd import LANES, Pointer, first_lane, lane_sum, load, splat, store
from omni.kernels.cpu.team import Floats, Kernel, address, claim_each, job_of, kernel

WIDTH_MULTIPLE = LANES  # of a state's last axis


class _Scan(NamedTuple):
    states: Floats
    queries: Floats
    keys: Floats
    values: Floats
    decays: Floats
    rates: Floats  # for the delta rule only
    out: Floats
    num_sequences: int
    length: int
    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int


@kernel(_Scan)
def scan_delta_rule(team: Pointer) -> None:
    job = job_of(team)
    for item in claim_each(team, job.num_sequences * job.num_heads):
        sequence, head = divmod(item, job.num_heads)
        state = job.states + item * job.key_dim * job.value_dim
        for row in range(sequence * job.length, (sequence + 1) * job.length):
            own = row * job.num_heads + head
            shared = (row * job.num_key_heads + head * job.num_key_heads // job.num_heads) * job.key_dim
            query, key, decay = job.queries + shared, job.keys + shared, splat(job.decays[own])
            # Each column of the state is a recurrence of its own.
            for column in range(0, job.value_dim, LANES):
                recalled, out = splat(0.0), splat(0.0)
                for index in range(job.key_dim):
                    recalled = recalled + splat(key[index]) * load(state + index * job.value_dim + column)
                change = (load(job.values + own * job.value_dim + column) - recalled * decay) * splat(job.rates[own])
                for index in range(job.key_dim):
                    cell = state + index * job.value_dim + column
                    updated = load(cell) * decay + splat(key[index]) * change
                    store(cell, updated)
                    out = out + splat(query[index]) * updated
                store(job.out + own * job.value_dim + column, out)


@kernel(_Scan)
def scan_state_space(team: Pointer) -> None:
    job = job_of(team)
    for item in claim_each(team, job.num_sequences * job.num_heads):
        sequence, head = divmod(item, job.num_heads)
        for row in range(sequence * job.length, (sequence + 1) * job.length):
            own = row * job.num_heads + head
            shared = (row * job.num_key_heads + head * job.num_key_heads // job.num_heads) * job.key_dim
            query, key, decay = job.queries + shared, job.keys + shared, splat(job.decays[own])
            for channel in range(job.value_dim):
                state = job.states + (item * job.value_dim + channel) * job.key_dim
                value, out = splat(job.values[own * job.value_dim + channel]), splat(0.0)
                for index in range(0, job.key_dim, LANES):
                    updated = load(state + index) * decay + value * load(key + index)
                    store(state + index, updated)
                    out = out + updated * load(query + index)
                job.out[own * job.value_dim + channel] = first_lane(lane_sum(out))


def delta_rule(states: Tensor, queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor, rates: Tensor) -> Tensor:
    """`states` is `[sequences, heads, key_dim, value_dim]`, and the rest are `[sequences, length, heads, ...]`."""
    return _run(scan_delta_rule, (keys.shape[3], values.shape[3]), states, queries, keys, values, decays, rates)


def state_space(states: Tensor, inputs: Tensor, writes: Tensor, reads: Tensor, decays: Tensor) -> Tensor:
    """Mamba 2's scan. `states` is `[sequences, heads, head_dim, state_dim]`. Its B, `writes`, acts as the keys, and
    its C, `reads`, as the queries."""
    return _run(scan_state_space, (inputs.shape[3], writes.shape[3]), states, reads, writes, inputs, decays, None)


def _run(scan: Kernel, state_shape: tuple[int, int], *tensors: Any) -> Tensor:
    """`tensors` are the first fields of a `_Scan`."""
    states, queries, keys, values, decays, rates = tensors
    num_sequences, length, num_heads, value_dim = values.shape
    num_key_heads, key_dim = keys.shape[2:]
    out = torch.empty_like(values)
    job = _Scan(
        address("states", states, (num_sequences, num_heads, *state_shape)),
        address("queries", queries, (num_sequences, length, num_key_heads, key_dim)),
        address("keys", keys, queries.shape),
        address("values", values, out.shape),
        address("decays", decays, out.shape[:3]),
        address("rates", rates, out.shape[:3]),
        out.data_ptr(),
        num_sequences,
        length,
        num_heads,
        num_key_heads,
        key_dim,
        value_dim,
    )
    scan(job, work=values.numel() * key_dim)
    return out
