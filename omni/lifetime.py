"""How a server ends, be it one model's or a pipeline's."""

import contextlib
import time
from typing import Self


class Lifetime:
    """A subclass puts what it opens in `_resources`, and tells its clients `_goodbye` as that closes."""

    def __init__(self, drain_s: float) -> None:
        self._drain_s = drain_s
        self._drain_deadline: float | None = None
        self._goodbye = "the server shut down"
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, *_: object) -> None:
        if isinstance(error, Exception):
            self._goodbye = f"the server failed: {error}"
        self._resources.close()

    def drain(self) -> None:
        """Take no new requests, and let `run` return once the rest are delivered or the deadline passes."""
        if self._drain_deadline is None:
            self._drain_deadline = time.monotonic() + self._drain_s
            self._goodbye = f"the server shut down, after waiting up to {self._drain_s:g} s (--drain-s)"

    def _is_drained(self, num_requests: int) -> bool:
        return self._drain_deadline is not None and (not num_requests or time.monotonic() >= self._drain_deadline)
