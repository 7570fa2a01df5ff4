"""Wakes coroutines from a connection's thread."""

import asyncio
import contextlib
from collections import deque
from weakref import WeakValueDictionary


class Waker:
    """One for each event loop, so that a step's chunks cost one system call, however many streams wait for them."""

    # A waker lasts only while a stream waits on it.
    _by_loop: WeakValueDictionary[int, "Waker"] = WeakValueDictionary()

    def __init__(self) -> None:
        self._due: deque[asyncio.Future[None]] = deque()
        self._rung = False

    @classmethod
    def of(cls, loop: asyncio.AbstractEventLoop) -> "Waker":
        waker = cls._by_loop.get(id(loop)) or cls._by_loop.setdefault(id(loop), cls())
        waker._rung = False  # in case an interrupt lost the last ring: a spare one does no harm
        return waker

    def resolve(self, future: asyncio.Future[None]) -> None:
        """Takes no lock, so it is safe in any thread and in a finalizer."""
        self._due.append(future)
        if not self._rung:
            self._rung = True
            with contextlib.suppress(RuntimeError):  # the loop is closed
                future.get_loop().call_soon_threadsafe(self._resolve_due)

    def _resolve_due(self) -> None:
        self._rung = False
        while self._due:
            if not (future := self._due.popleft()).done():
                future.set_result(None)
