"""Hands items to a thread that sleeps in `zmq.Poller`. ZMQ sockets can't be shared between threads."""

import contextlib
import socket
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Mailbox(Generic[Item]):
    def __init__(self) -> None:
        self._items: deque[Item] = deque()
        self._rung = False
        self._bell, self._button = socket.socketpair()

    def fileno(self) -> int:
        return self._bell.fileno()

    def post(self, item: Item) -> None:
        """Takes no lock, so it is safe in any thread, in a finalizer and in a signal handler."""
        self._items.append(item)
        if not self._rung:
            self._rung = True
            with contextlib.suppress(OSError):  # closed
                self._button.send(b"\0")

    def drain(self) -> Iterator[Item]:
        """Call when the poller reports `fileno` readable."""
        self._bell.recv(4096)
        self._rung = False
        while self._items:
            yield self._items.popleft()

    def close(self) -> None:
        self._bell.close()
        self._button.close()
