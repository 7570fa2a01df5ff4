"""Weighted turns between tenants, for work whose cost is known when it comes."""

import heapq
from itertools import count
from typing import Generic, TypeVar

from scheduling.tenants import Tenant

Item = TypeVar("Item")


class FairQueue(Generic[Item]):
    """Start-time fair queueing. A tenant's own items go by priority, and then by arrival."""

    def __init__(self) -> None:
        self._arrivals = count()
        self._lines: dict[str, list[tuple[int, int, float, Item]]] = {}
        self._turns: list[tuple[float, int, str]] = []  # when each line's next turn is
        self._clock = 0.0
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def put(self, item: Item, tenant: Tenant, priority: int = 0, cost: float = 1) -> None:
        if tenant.name not in self._lines:
            self._lines[tenant.name] = []
            heapq.heappush(self._turns, (self._clock, next(self._arrivals), tenant.name))
        heapq.heappush(self._lines[tenant.name], (priority, next(self._arrivals), cost / tenant.weight, item))
        self._length += 1

    def first(self) -> Item:
        # An empty line keeps its place until its turn, so that a tenant gains nothing by sending one item at a time.
        while not self._lines[name := self._turns[0][2]]:
            heapq.heappop(self._turns)
            del self._lines[name]
        return self._lines[name][0][3]

    def pop(self) -> Item:
        item = self.first()
        self._clock, _, name = self._turns[0]
        _, _, duration, _ = heapq.heappop(self._lines[name])
        heapq.heapreplace(self._turns, (self._clock + duration, next(self._arrivals), name))
        self._length -= 1
        if not self._length:  # no one is owed anything
            self._lines, self._turns = {}, []
        return item
