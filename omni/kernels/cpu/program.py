"""Many kernel calls in one trip to the threads."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types

from omni.kernels.cpu.simd import Pointer, instruction, routine
from omni.kernels.cpu.team import (
    ENTRY,
    LINKED,
    REFUSED,
    THREADS,
    WORKING,
    KernelCall,
    Longs,
    fetch_add,
    job_of,
    kernel,
)

_LINE_WORDS = 8  # so that two calls' counters never share a cache line
# After about 0.1 ms, the awaited thread may have lost its core to another process. Sleeping offers it this one.
_SPINS = 200_000
_SLEEP_MICROSECONDS = 50
_SLEEP = ctypes.cast(getattr(LINKED, "usleep", 0), ctypes.c_void_p).value or 0

_longs = types.CPointer(types.int64)


class _Calls(NamedTuple):
    teams: Longs
    num_calls: int
    stride: int
    sleep: int  # the address of a function


def _emit_indirect_call(builder: Any, address: Any, argument: Any) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [argument.type])
    builder.call(builder.inttoptr(address, function_type.as_pointer()), [argument])


_call_kernel = instruction(types.void(types.int64, _longs))(_emit_indirect_call)
_call_sleep = instruction(types.void(types.int64, types.uint32))(_emit_indirect_call)


@instruction(types.int64(_longs))
def _load_acquire(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(counter, "acquire", 8)


@routine
def _wait_for_zero(counter: Pointer, sleep: int) -> None:
    spins = 0
    while _load_acquire(counter):
        spins += 1
        if spins > _SPINS and sleep:
            _call_sleep(sleep, _SLEEP_MICROSECONDS)


@kernel(_Calls)
def run_in_order(team: Pointer) -> None:
    """A kernel returns when all its items are claimed, so its job is done once no thread is inside it. Unlike at a
    barrier, no one waits for a thread that hasn't come."""
    job = job_of(team)
    for index in range(job.num_calls):
        call = job.teams + index * job.stride
        fetch_add(call + WORKING, 1)
        _call_kernel(call[ENTRY], call)
        fetch_add(call + WORKING, -1)
        _wait_for_zero(call + WORKING, job.sleep)
        if call[REFUSED]:
            return


class Program:
    """Repeats the calls on the same memory, which the caller keeps alive."""

    def __init__(self, calls: Sequence[KernelCall]) -> None:
        stride = -(-max(len(call.team) for call in calls) // _LINE_WORDS) * _LINE_WORDS
        self._teams = torch.zeros(len(calls), stride, dtype=torch.int64).numpy()  # torch aligns to a cache line
        for row, call in zip(self._teams, calls, strict=True):
            row[: len(call.team)] = call.team
        self._kernels = [call.kernel for call in calls]
        self._job = _Calls(self._teams.ctypes.data, len(calls), stride, _SLEEP)
        self._work = sum(call.work for call in calls)

    def __call__(self) -> None:
        self._teams[:, :THREADS] = 0
        run_in_order(self._job, self._work)
        if (refused := self._teams[:, REFUSED]).any():
            raise ValueError(self._kernels[refused.argmax()].refusal)
