"""The CPU's counterpart of a CUDA graph. At a few rows, the Python between kernels is a fifth of a step."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from torch import Tensor
from torch.overrides import TorchFunctionMode

from omni.kernels.cpu.simd import Pointer, instruction, routine
from omni.kernels.cpu.team import (
    ENTRY,
    LINKED,
    REFUSED,
    THREADS,
    WORKING,
    Floats,
    KernelCall,
    Longs,
    claim_one,
    fetch_add,
    job_of,
    kernel,
    recorded,
)
from omni.runtime.scopes import setting

Call = Callable[[], object]

_COPIED_AT_ONCE = 1 << 14  # floats

_LINE_WORDS = 8  # so that two calls' counters never share a cache line
# After about 0.1 ms, the awaited thread may have lost its core to another process. Sleeping offers it this one.
_SPINS = 200_000
_SLEEP_MICROSECONDS = 50
_SLEEP = ctypes.cast(getattr(LINKED, "usleep", 0), ctypes.c_void_p).value or 0

_longs = types.CPointer(types.int64)


def record(run: Call) -> Call:
    """Run `run` once. The result repeats its kernels and torch operations on the same memory."""
    recorder = _TorchRecorder()
    with setting(recorded, recorder.calls), recorder:
        run()
    steps: list[Call] = []
    for are_kernels, group in groupby(recorder.calls, lambda call: isinstance(call, KernelCall)):
        calls = list(group)
        steps += [_KernelChain(calls)] if are_kernels else calls
    return _Replay(steps, recorder.tensors)


def record_call(call: Call) -> None:
    calls = recorded.get()
    assert calls is not None
    calls.append(call)


@dataclass(frozen=True)
class _Replay:
    steps: list[Call]
    tensors: list[object]  # kernels know only addresses, so every tensor must stay where it is

    def __call__(self) -> None:
        for step in self.steps:
            step()


class _TorchRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.calls: list[Any] = []
        self.tensors: list[object] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **kwargs or {})
        result, name = call(), func.__name__
        self.tensors += [args, result]
        if name == "copy_" and _is_plain_copy(*args[:2]):  # as capture makes of each layer: it mustn't end a chain
            copy_floats(_Copy(args[1].data_ptr(), result.data_ptr(), result.numel()), work=result.numel())
        elif name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            self.calls.append(call)
        elif "empty" not in name and _is_computed(result, args):
            if not isinstance(result, Tensor):
                raise TypeError(f"{name} gives several tensors, and can't be recorded")
            self.calls.append(lambda: result.copy_(call()))
        return result


class _Copy(NamedTuple):
    source: Floats
    target: Floats
    size: int


@kernel(_Copy)
def copy_floats(team: Pointer) -> None:
    job = job_of(team)
    while True:
        first = claim_one(team) * _COPIED_AT_ONCE
        if first >= job.size:
            return
        for index in range(first, min(first + _COPIED_AT_ONCE, job.size)):
            job.target[index] = job.source[index]


def _is_plain_copy(target: Tensor, source: object) -> bool:
    return (
        isinstance(source, Tensor)
        and source.shape == target.shape
        and all(each.dtype is torch.float32 and each.is_contiguous() for each in (source, target))
    )


def _is_computed(result: object, args: tuple[object, ...]) -> bool:
    """As against a view of an argument, which follows it by itself."""
    given = {each.untyped_storage().data_ptr() for each in args if isinstance(each, Tensor)}
    results = result if isinstance(result, tuple) else (result,)
    return any(isinstance(each, Tensor) and each.untyped_storage().data_ptr() not in given for each in results)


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


class _KernelChain:
    """Repeats many kernel calls in one trip to the threads, on the same memory, which the caller keeps alive."""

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
