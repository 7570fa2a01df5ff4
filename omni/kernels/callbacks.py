"""The parts of a forward pass that stay in Python when a CPU replays the rest."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

from omni.kernels.interface import PagedBatch


class UnrecordableError(Exception):
    """A forward pass does what a recording can't repeat."""


class Caller(Protocol):
    def __call__(self, function: Callable[..., Any], args: Any, kwargs: Any, label: str | None = None) -> Any: ...


caller: ContextVar[Caller | None] = ContextVar("caller", default=None)  # while a pass is recorded or lowered


def in_python(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the function. A recording calls it again in each replay, so it may read whatever the host knows of the step.

    Each tensor of the pass that it uses must be an argument, and its results' shapes may depend only on theirs.
    """
    if (call := caller.get()) is None:
        return function(*args, **kwargs)
    return call(function, args, kwargs)


def if_wanted(label: str, function: Callable[..., None], *args: Any) -> None:
    """As `in_python`, but a replay skips the call unless it is asked for this label."""
    if (call := caller.get()) is None:
        function(*args)
    else:
        call(function, args, {}, label)


def recorded_batch(current: Callable[[], PagedBatch], table_width: int) -> PagedBatch:
    """A batch that the host works out for each step, in a form that a recording can ask for again."""
    if caller.get() is None:
        return current()
    positions, slots, starts, tables = in_python(lambda: current().padded(table_width))
    return PagedBatch(positions, slots, starts, positions, tables, 1)  # a CPU's kernels read no lengths


def outside_replays(function: Callable[[], None]) -> None:
    """Call the function, for this pass only. Whoever replays the pass must do its job."""
    if_wanted("", function)
