"""Times the phases of a server that runs in this process."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from omni.server.dispatch import Dispatcher
from omni.transport.streams import Streams
from scheduling.core.scheduler import Scheduler
from scheduling.splitter import OutputSplitter

PHASES = {
    "plan": [(Scheduler, "next_step"), (Scheduler, "complete")],
    "split": [(OutputSplitter, "split")],
    "publish": [(Dispatcher, "publish")],
    "acknowledge": [(Streams, "acknowledge")],
}


@contextmanager
def timing(phases: Mapping[str, Sequence[tuple[type, str]]], seconds: Counter[str]) -> Iterator[None]:
    """Adds the time in each phase's methods to `seconds`."""

    def timed(method: Callable[..., Any], phase: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = method(*arguments)
            seconds[phase] += time.perf_counter() - start
            return result

        return call

    with ExitStack() as stack:
        for phase, methods in phases.items():
            for owner, name in methods:
                stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name), phase)))
        yield
