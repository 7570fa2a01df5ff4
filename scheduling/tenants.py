"""Weighted fairness between tenants, by the rows that each has been given and the requests that each runs."""

from typing import NamedTuple

import numpy as np

from scheduling.table import Flags, Floats, Ints, Table

# A running request counts as the rows that it will soon get. Without this, whoever is behind would take every free
# slot, and then be far ahead.
_ROWS_AHEAD = 64


class Tenant(NamedTuple):
    """Whom requests are served for, such as a key or a client."""

    name: str = ""
    weight: float = 1.0


class TenantTable(Table):
    """The tenants that have requests. One that has none is forgotten, so idle time earns no credit."""

    weight: Floats
    served: Floats  # rows for each unit of weight, on a scale that all tenants share
    num_requests: Ints
    is_queued: Flags  # it has a request that waits only for room

    def __init__(self) -> None:
        super().__init__()
        self._slots: dict[str, int] = {}
        self._total_weight = 0.0
        self._clock = 0.0  # the least that a newcomer counts as served. Or a stream of them could starve the rest

    def join(self, tenant: Tenant) -> int:
        """For each new request. Gives its tenant's slot."""
        if (slot := self._slots.get(tenant.name)) is None:
            slot = self._slots[tenant.name] = self.insert(tenant.name)
        self._total_weight += tenant.weight - self.weight.item(slot)
        self.weight[slot] = tenant.weight
        self.num_requests[slot] += 1
        return slot

    def leave(self, slot: int) -> None:
        self.num_requests[slot] -= 1
        if not self.num_requests[slot]:
            del self._slots[self.member[slot]]
            self._total_weight -= self.weight.item(slot)
            self.is_queued[slot] = False
            self.delete(slot)

    def enqueue(self, slot: int) -> None:
        """It starts level with those that wait. If no one does, no one is owed anything."""
        if not self.is_queued[slot]:
            if len(self) > 1:
                waiting = self.served[self.is_queued]
                level = waiting.min() if len(waiting) else self.served[self.serial != 0].max()
                self._clock = max(self._clock, level)
            self.served[slot] = max(self.served[slot], self._clock)
            self.is_queued[slot] = True

    def charge(self, slots: np.ndarray, num_rows: np.ndarray) -> None:
        if len(self) > 1:  # what no one else wanted is free
            np.add.at(self.served, slots, num_rows / self.weight[slots])
            self._clock += num_rows.sum() / self._total_weight

    def totals(self, slots: np.ndarray, amounts: np.ndarray | None = None) -> np.ndarray:
        """For each tenant, the sum of its amounts, or else how often it is listed."""
        return np.bincount(slots, amounts, len(self.serial))

    def parts_of(self, amount: int) -> np.ndarray:
        """For each tenant, by its weight."""
        return amount * self.weight / self.weight[self.serial != 0].sum()

    def first_in_line(self, running: np.ndarray, among: np.ndarray) -> int | None:
        """Of the tenants flagged in `among`. `running` has each running request's tenant."""
        candidates = among.nonzero()[0]
        if len(candidates) < 2:
            return candidates.item() if len(candidates) else None
        standings = self.served[candidates] + _ROWS_AHEAD * self.totals(running)[candidates] / self.weight[candidates]
        tied = candidates[standings == standings.min()]
        return int(tied[self.serial[tied].argmin()])
