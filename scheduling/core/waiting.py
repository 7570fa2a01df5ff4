"""Requests that hold no slot. One that can't run yet is set aside, so a step's cost doesn't grow with the queue."""

import heapq

from scheduling.delivery.outbox import Channel
from scheduling.request import RequestState


class WaitingQueue:
    """First come, first served: a preempted request goes back to its old place."""

    def __init__(self) -> None:
        self._members: dict[int, RequestState] = {}
        # These hold serials, which rise as requests arrive. So removing a request needs no search to free it.
        self._ready: list[int] = []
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
        heapq.heappush(self._ready, request.serial)

    def remove(self, request: RequestState) -> None:
        self._members.pop(request.serial, None)
        self._held.discard(request.serial)

    def pop(self) -> RequestState | None:
        while self._ready:
            request = self._members.pop(heapq.heappop(self._ready), None)
            if request is not None:
                return request
        return None

    def park(self, request: RequestState, channel: Channel) -> None:
        """Set a popped request aside until the channel has credit."""
        if channel not in self._parked:
            self._parked[channel] = []
            channel.when_credited(lambda: self._wake(self._parked.pop(channel)))
        self._members[request.serial] = request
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
        """Set a popped request aside while `leader` computes its prefix."""
        self._members[request.serial] = request
        self._followers.setdefault(leader, []).append(request.serial)

    def release_followers(self, leader: RequestState) -> None:
        self._wake(self._followers.pop(leader, []))

    def _wake(self, serials: list[int]) -> None:
        for serial in serials:
            heapq.heappush(self._ready, serial)
