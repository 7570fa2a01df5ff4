"""Requests that hold no slot. One that can't run yet is set aside, so a step's cost doesn't grow with the queue."""

import heapq

from scheduling.delivery.outbox import Channel
from scheduling.request import RequestState
from scheduling.tenants import TenantTable


class WaitingQueue:
    """A line for each tenant, by priority and then by arrival. A preempted request goes back to its old place."""

    def __init__(self, tenants: TenantTable) -> None:
        self._tenants = tenants
        self._members: dict[int, RequestState] = {}
        # These hold serials, which rise as requests arrive. So removing a request needs no search to free it.
        self._lines: dict[int, list[tuple[int, int]]] = {}  # by the tenant's slot: a heap, whose first is a member
        self._parked: dict[Channel, list[int]] = {}
        self._held: set[int] = set()
        self._followers: dict[RequestState, list[int]] = {}

    def __len__(self) -> int:
        return len(self._members)

    @property
    def num_parked(self) -> int:
        parked = sum(serial in self._members for serials in self._parked.values() for serial in serials)
        return parked + len(self._held)

    def add(self, request: RequestState) -> None:
        self._members[request.serial] = request
        heapq.heappush(self._lines.setdefault(request.tenant_slot, []), (request.priority, request.serial))
        self._tenants.enqueue(request.tenant_slot)

    def first(self, tenant_slot: int) -> RequestState:
        """Of a tenant that is queued."""
        return self._members[self._lines[tenant_slot][0][1]]

    def remove(self, request: RequestState) -> None:
        self._members.pop(request.serial, None)
        self._held.discard(request.serial)
        if (line := self._lines.get(request.tenant_slot)) is not None:
            while line and line[0][1] not in self._members:
                heapq.heappop(line)
            if not line:
                del self._lines[request.tenant_slot]
                self._tenants.is_queued[request.tenant_slot] = False

    def park(self, request: RequestState, channel: Channel) -> None:
        """Set the first of a line aside until the channel has credit."""
        self._set_aside(request)
        if channel not in self._parked:
            self._parked[channel] = []
            channel.when_credited(lambda: self._wake(self._parked.pop(channel)))
        self._parked[channel].append(request.serial)

    def hold(self, request: RequestState) -> None:
        """Set a request aside until `resume`."""
        self._members[request.serial] = request
        self._held.add(request.serial)

    def resume(self, request: RequestState) -> None:
        if request.serial in self._held:
            self._held.remove(request.serial)
            self.add(request)

    def follow(self, request: RequestState, leader: RequestState) -> None:
        """Set the first of a line aside while `leader` computes its prefix."""
        self._set_aside(request)
        self._followers.setdefault(leader, []).append(request.serial)

    def release_followers(self, leader: RequestState) -> None:
        self._wake(self._followers.pop(leader, []))

    def _set_aside(self, request: RequestState) -> None:
        self.remove(request)
        self._members[request.serial] = request

    def _wake(self, serials: list[int]) -> None:
        for serial in serials:
            if (request := self._members.get(serial)) and not request.finished:
                self.add(request)
