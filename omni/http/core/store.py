"""The latest responses, for `previous_response_id` and `item_reference`. They are in memory only."""

from collections import defaultdict
from typing import Any, NamedTuple

import msgspec
from cachetools import TTLCache

from omni.config import MB
from omni.http.core.errors import HttpError
from omni.transport.caller import current_caller

_SECONDS = 24 * 3600
_ENTRY_BYTES = 512  # what the cache itself spends on one


def item_id_in(response_id: str, prefix: str, index: int) -> str:
    """It names its response, so the store needs no index of items."""
    return f"{prefix}-{response_id.partition('-')[2]}-{index}"


class Stored(NamedTuple):
    """As JSON, so that its size is known."""

    response: bytes
    messages: bytes  # the whole conversation, so that it needs no earlier response


class ResponseStore:
    """Each key has its own responses. When memory runs short, the key that holds the most loses its oldest."""

    def __init__(self, max_mb: float) -> None:
        self._kept = f"the last {max_mb:g} MB of responses are kept for a day (--max-stored-mb)"
        self._max_bytes = max_mb * MB
        self._by_key: dict[str, TTLCache[str, Stored]] = defaultdict(
            lambda: TTLCache(self._max_bytes, _SECONDS, getsizeof=_size)
        )

    @property
    def _cache(self) -> TTLCache[str, Stored]:
        return self._by_key[current_caller.get().name]

    def put(self, response: dict[str, Any], messages: list[dict[str, Any]]) -> bool:
        """False if it alone is past the limit."""
        stored = Stored(msgspec.json.encode(response), msgspec.json.encode(messages))
        if fits := _size(stored) <= self._max_bytes:
            caches = self._by_key.values()
            while sum(each.currsize for each in caches) + _size(stored) > self._max_bytes:
                max(caches, key=lambda each: each.currsize).popitem()
            self._cache[response["id"]] = stored
        return fits

    def get(self, response_id: str) -> Stored:
        if (stored := self._cache.get(response_id)) is None:
            message = f"there is no response {response_id!r:.200}: {self._kept}"
            raise HttpError(404, message, "previous_response_not_found")
        return stored

    def item(self, item_id: str) -> dict[str, Any]:
        """One of a stored response's output items."""
        stored = self._cache.get("resp-" + item_id.partition("-")[2].partition("-")[0])
        items: list[dict[str, Any]] = msgspec.json.decode(stored.response)["output"] if stored else []
        for item in items:
            if item["id"] == item_id:
                return item
        raise HttpError(404, f"item_reference names {item_id!r:.200}, which no response holds: {self._kept}")

    def delete(self, response_id: str) -> None:
        self.get(response_id)
        del self._cache[response_id]


def _size(stored: Stored) -> int:
    return _ENTRY_BYTES + sum(map(len, stored))
