"""The CPU's counterpart of a CUDA graph. At a few rows, the Python between kernels is a fifth of a step."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

Call = Callable[[], object]

_recorded: ContextVar[list[Call] | None] = ContextVar("recorded", default=None)


def perform(call: Call) -> None:
    """Run a kernel call that has all its addresses already."""
    call()
    if (calls := _recorded.get()) is not None:
        calls.append(call)


def record(run: Call) -> Call:
    """Run `run` once. The result repeats its kernels and torch operations on the same memory."""
    recorder = _TorchRecorder()
    token = _recorded.set(recorder.calls)
    try:
        with recorder:
            run()
    finally:
        _recorded.reset(token)
    return recorder.replay


class _TorchRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._held: list[object] = []  # kernels know only addresses, so every tensor must stay where it is

    def replay(self) -> None:
        for call in self.calls:
            call()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **kwargs or {})
        result, name = call(), func.__name__
        self._held += [args, result]
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            self.calls.append(call)
        elif "empty" not in name and _is_computed(result, args):
            if not isinstance(result, Tensor):
                raise TypeError(f"{name} gives several tensors, and can't be recorded")
            self.calls.append(lambda: result.copy_(call()))
        return result


def _is_computed(result: object, args: tuple[object, ...]) -> bool:
    """As against a view of an argument, which follows it by itself."""
    given = {each.untyped_storage().data_ptr() for each in args if isinstance(each, Tensor)}
    results = result if isinstance(result, tuple) else (result,)
    return any(isinstance(each, Tensor) and each.untyped_storage().data_ptr() not in given for each in results)
