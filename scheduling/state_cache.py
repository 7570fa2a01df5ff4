"""Whole blocks of raw rows, so that a prefix hit can still deliver the positions that it skips."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

import numpy as np

from scheduling.capture import Layer

Key = tuple[bytes, Layer]  # a block's hash, and a layer


class StateCache:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self._rows: dict[Key, np.ndarray] = {}
        self._unpinned: OrderedDict[Key, None] = OrderedDict()  # least recently used first
        self._pins: Counter[Key] = Counter()

    def __contains__(self, key: Key) -> bool:
        return key in self._rows

    def __getitem__(self, key: Key) -> np.ndarray:
        return self._rows[key]

    @property
    def num_pinned(self) -> int:
        return len(self._pins)

    def put(self, key: Key, rows: np.ndarray) -> None:
        """Keep a copy, if unpinned entries can make room for it."""
        if key in self._rows:
            return
        while self.used_bytes + rows.nbytes > self.limit_bytes:
            if not self._unpinned:
                return
            oldest, _ = self._unpinned.popitem(last=False)
            self.used_bytes -= self._rows.pop(oldest).nbytes
        self._rows[key] = rows.copy()
        self._unpinned[key] = None
        self.used_bytes += rows.nbytes

    def pin(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._pins[key] += 1
            self._unpinned.pop(key, None)

    def unpin(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._pins[key] -= 1
            if not self._pins[key]:
                del self._pins[key]
                self._unpinned[key] = None
