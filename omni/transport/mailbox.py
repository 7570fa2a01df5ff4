"""Hands work to a thread that sleeps until a socket is readable."""

import contextlib
import socket
from collections import deque
from collections.abc import Callable


class Mailbox:
    def __init__(self) -> None:
        self._actions: deque[Callable[[], object]] = deque()
        self._rung = False
        self._bell, self._button = socket.socketpair()

    def fileno(self) -> int:
        return self._bell.fileno()

    def post(self, action: Callable[[], object]) -> None:
        """Takes no lock, so it is safe in any thread, in a finalizer and in a signal handler."""
        self._actions.append(action)
        if not self._rung:
            self._rung = True
            with contextlib.suppress(OSError):  # closed
                self._button.send(b"\0")

    def run(self) -> None:
        """Call when the poller reports `fileno` readable."""
        self._bell.recv(4096)
        self._rung = False
        while self._actions:
            self._actions.popleft()()

    def close(self) -> None:
        self._bell.close()
        self._button.close()
