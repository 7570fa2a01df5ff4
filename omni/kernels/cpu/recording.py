"""The CPU's counterpart of a CUDA graph. At a few rows, the Python between kernels is a fifth of a step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from omni.kernels.cpu.program import Program
from omni.kernels.cpu.simd import Pointer
from omni.kernels.cpu.team import Floats, KernelCall, claim_one, job_of, kernel, recorded

Call = Callable[[], object]

_COPIED_AT_ONCE = 1 << 14  # floats


def record(run: Call) -> Call:
    """Run `run` once. The result repeats its kernels and torch operations on the same memory."""
    recorder = _TorchRecorder()
    token = recorded.set(recorder.calls)
    try:
        with recorder:
            run()
    finally:
        recorded.reset(token)
    steps: list[Call] = []
    for are_kernels, group in groupby(recorder.calls, lambda call: isinstance(call, KernelCall)):
        calls = list(group)
        steps += [Program(calls)] if are_kernels else calls
    return _Replay(steps, recorder.tensors)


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
        if name == "copy_" and _is_plain_copy(*args[:2]):  # as capture makes of each layer: it mustn't end a program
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
