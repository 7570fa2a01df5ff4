"""Runs many kernel calls in one trip to the threads, with no Python between them."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types

from omni.kernels.cpu.simd import Pointer, emit_prefetch, instruction, routine
from omni.kernels.cpu.team import (
    ENTRY,
    JOB,
    LINKED,
    MIN_SHARED_WORK,
    REFUSED,
    RUN,
    STATE,
    THREADS,
    Kernel,
    Longs,
    fetch_add,
    job_of,
    kernel,
)

_LINE_WORDS = 8  # so that two calls' counters never share a cache line
_CLOSED = 1 << 20  # in a call's state, below which it counts the threads inside: all its items have been claimed
# After about 0.1 ms, the awaited thread may have lost its core to another process. Sleeping offers it this one.
_SPINS = 200_000
_SLEEP_MICROSECONDS = 50
_SLEEP = ctypes.cast(getattr(LINKED, "usleep", 0), ctypes.c_void_p).value or 0

_longs = types.CPointer(types.int64)


class _Calls(NamedTuple):
    teams: Longs
    first: int
    stop: int
    stride: int
    refused: Longs  # one more than the index of a call that refused its job
    sleep: int  # the address of a function


def _emit_indirect_call(builder: Any, address: Any, argument: Any) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [argument.type])
    builder.call(builder.inttoptr(address, function_type.as_pointer()), [argument])


_call_kernel = instruction(types.void(types.int64, _longs))(_emit_indirect_call)
_call_sleep = instruction(types.void(types.int64, types.uint32))(_emit_indirect_call)
_prefetch = instruction(types.void(_longs))(emit_prefetch)


@instruction(types.int64(_longs))
def _load_acquire(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(counter, "acquire", 8)


@routine
def _wait_until_done(state: Pointer, sleep: int) -> None:
    seen, spins = _load_acquire(state), 0
    while seen < _CLOSED or seen % _CLOSED > 0:
        seen, spins = _load_acquire(state), spins + 1
        if spins > _SPINS and sleep:
            _call_sleep(sleep, _SLEEP_MICROSECONDS)


@kernel(_Calls)
def run_in_order(team: Pointer) -> None:
    """A kernel returns when all its items are claimed, so its job is done once no thread is inside it. Unlike at a
    barrier, no one waits for a thread that hasn't come. One that comes late stays out, since the job's memory may be
    another's by then. A run of small calls is all done by the first thread to reach it."""
    job = job_of(team)
    index = job.first
    while index < job.stop and _load_acquire(job.refused) == 0:
        call = job.teams + index * job.stride
        stop = min(index + call[RUN], job.stop)
        before = fetch_add(call + STATE, 1)
        if before == 0 or (before < _CLOSED and call[THREADS] > 1):
            for each in range(index, stop):
                own = job.teams + each * job.stride
                for word in range(job.stride, 2 * job.stride, _LINE_WORDS):
                    _prefetch(own + word)
                _call_kernel(own[ENTRY], own)
                if own[REFUSED]:
                    job.refused[0] = each + 1
                    break
            fetch_add(call + STATE, _CLOSED - 1)
        else:
            fetch_add(call + STATE, -1)
        _wait_until_done(call + STATE, job.sleep)
        index = stop


class Chain:
    """Kernel calls on memory that the caller keeps alive."""

    def __init__(self, kernels: Sequence[Kernel], jobs: np.ndarray, work: np.ndarray) -> None:
        """`jobs` has the words of each call's job, and `work` its multiply-adds."""
        self._kernels, width = kernels, JOB + jobs.shape[1]
        # torch aligns to a cache line.
        self._teams = teams = torch.zeros(len(jobs), width + -width % _LINE_WORDS, dtype=torch.int64).numpy()
        is_shared, order = work >= MIN_SHARED_WORK, np.arange(len(jobs))
        shared = np.append(order[is_shared], len(jobs))
        teams[:, THREADS] = np.where(is_shared, torch.get_num_threads(), 1)
        teams[:, RUN] = np.maximum(shared[shared.searchsorted(order)] - order, 1)
        teams[:, ENTRY], teams[:, JOB:width] = [each.address for each in kernels], jobs
        self._counters, self._refused = teams[:, :THREADS], ctypes.c_int64()
        self._work_before = [0, *(work * is_shared).cumsum().tolist()]
        self._address, self._fields = teams.ctypes.data, (teams.shape[1], ctypes.addressof(self._refused), _SLEEP)

    def rewind(self) -> None:
        self._counters.fill(0)
        self._refused.value = 0

    def run(self, first: int, stop: int) -> None:
        """Each call may run once after a `rewind`."""
        if first < stop:
            run_in_order(
                (self._address, first, stop, *self._fields), self._work_before[stop] - self._work_before[first]
            )
            if self._refused.value:
                raise ValueError(self._kernels[self._refused.value - 1].refusal)
