"""A session's items in order, and the chat messages that they amount to."""

import asyncio
import re
import time
from collections.abc import Coroutine, Iterable
from typing import Any

import msgspec

from omni.config import MB
from omni.errors import RequestError
from omni.http.core.errors import HttpError, new_id
from omni.http.openai.realtime.events import CallOutput, Item, Message, Part, Sender, described

_MAX_ITEMS = 2048
_MAX_BYTES = 64 * MB


class Playback:
    """How much of a spoken reply its listener has heard."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._pieces: list[tuple[str, float]] = []
        self._ends_at = 0.0

    def add(self, text: str, seconds: float) -> None:
        """The next audio that goes out, and what it says."""
        self._pieces.append((text, seconds))
        self.seconds += seconds
        self._ends_at = max(self._ends_at, time.monotonic()) + seconds

    def seconds_played(self) -> float:
        """By a client that plays each piece as soon as it can."""
        return max(0.0, self.seconds - max(0.0, self._ends_at - time.monotonic()))

    def text_until(self, seconds: float) -> str:
        """Whole words. Within a piece, they are taken to be spoken at an even pace."""
        heard = ""
        for text, length in self._pieces:
            if seconds < length:
                ends = [word.end() for word in re.finditer(r"[\u2e80-\u9fff]|[^\s\u2e80-\u9fff]+", text)]
                num_spoken = len(text) * seconds / length
                return (heard + text[: max((end for end in ends if end <= num_spoken), default=0)]).rstrip()
            heard, seconds = heard + text, seconds - length
        return heard


class Conversation:
    """A session's items, with the means to report on them and to work on them."""

    def __init__(self, sender: Sender) -> None:
        self.id = new_id("conv")
        self.items: list[Item] = []
        self.playbacks: dict[str, Playback] = {}  # of the spoken replies
        self.transcribing: set[asyncio.Task[None]] = set()  # each fills in an item's transcript
        self.sender = sender
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def find(self, item_id: str, code: str = "item_not_found") -> Item:
        """`code` is that of the error. OpenAI has one for each event, and clients go by it."""
        for item in reversed(self.items):
            if item.id == item_id:
                return item
        raise HttpError(400, f"the conversation has no item {item_id!r:.200}", code)

    def add(self, item: Item, previous_id: str | None = None) -> None:
        """At the end, unless `previous_id` names an item or is "root"."""
        if len(self.items) >= _MAX_ITEMS or sum(map(_size_of, [*self.items, item])) > _MAX_BYTES:
            limit = f"{_MAX_ITEMS} items and {_MAX_BYTES // MB} MB"
            raise HttpError(400, f"a conversation holds at most {limit}: delete some items", "conversation_full")
        if any(each.id == item.id for each in self.items):
            raise RequestError(f"the conversation already has an item {item.id!r}")
        call_ids = (getattr(each, "call_id", "") for each in self.items)
        if isinstance(item, CallOutput) and item.call_id not in call_ids:
            raise RequestError(f"the conversation has no call {item.call_id!r:.200}")
        if previous_id is None:
            self.items.append(item)
        else:
            self.items.insert(0 if previous_id == "root" else self.items.index(self.find(previous_id)) + 1, item)

    def previous_id(self, item: Item) -> str | None:
        index = self.items.index(item)
        return self.items[index - 1].id if index else None

    def announce(self, item: Item, *stages: str) -> None:
        """`stages` are "added" and "done"."""
        for stage in stages if item in self.items else ():
            previous_id = self.previous_id(item)
            self.sender.emit(f"conversation.item.{stage}", item=described(item), previous_item_id=previous_id)

    def delete(self, item_id: str) -> None:
        self.items.remove(self.find(item_id, "item_delete_invalid_item_id"))
        self.playbacks.pop(item_id, None)
        self.sender.emit("conversation.item.deleted", item_id=item_id)

    def playback_of(self, item_id: str, end_ms: int) -> Playback:
        self.find(item_id, "item_truncate_invalid_item_id")
        if (playback := self.playbacks.get(item_id)) is None:
            raise RequestError(f"item {item_id!r} is no spoken reply, so it can't be truncated")
        if end_ms > playback.seconds * 1000 + 1:
            raise RequestError(f"audio_end_ms is {end_ms}, and the audio lasts {playback.seconds * 1000:.0f} ms")
        return playback

    def truncate(self, item_id: str, end_ms: int) -> None:
        """The model will see only the words that were spoken by then."""
        item, playback = self.find(item_id), self.playback_of(item_id, end_ms)
        assert isinstance(item, Message)
        item.content[0].transcript = playback.text_until((end_ms + 1) / 1000)  # `end_ms` may be rounded down
        self.sender.emit("conversation.item.truncated", item_id=item_id, content_index=0, audio_end_ms=end_ms)

    async def transcribed(self) -> None:
        if self.transcribing:
            await asyncio.wait(self.transcribing)


def oldest_turns(items: list[Item], retention_ratio: float) -> list[Item]:
    """What to forget: whole turns, and never the last, or a system message."""
    turns = [index for index, item in enumerate(items) if index and _role(item) == "user"]
    ends = [index for index in turns if index >= len(items) * (1 - retention_ratio)] or turns[-1:]
    for end in ends:
        if old := [item for item in items[:end] if _role(item) != "system"]:
            return old
    return []


def _role(item: Item) -> str | None:
    return item.role if isinstance(item, Message) else None


def _size_of(item: Item) -> int:
    values = msgspec.structs.astuple(item)
    if isinstance(item, Message):
        values = tuple(value for part in item.content for value in msgspec.structs.astuple(part))
    return sum(len(value) for value in values if isinstance(value, str | bytes))


def as_chat(items: Iterable[Item]) -> list[dict[str, Any]]:
    """Neighbours of one role are joined, since many chat templates want the roles to alternate."""
    messages: list[dict[str, Any]] = []

    def message_of(role: str) -> dict[str, Any]:
        if not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": []})
        return messages[-1]

    for item in items:
        if isinstance(item, CallOutput):
            messages.append({"role": "tool", "content": [item.output], "tool_call_id": item.call_id})
        elif isinstance(item, Message):
            if parts := list(filter(None, map(_for_chat, item.content))):
                message_of(item.role)["content"] += parts
        elif item.status == "completed":  # the arguments of any other call are cut off
            function = {"name": item.name, "arguments": item.arguments}
            call = {"id": item.call_id, "type": "function", "function": function}
            message_of("assistant").setdefault("tool_calls", []).append(call)
    return [message | {"content": _content(message["content"])} for message in messages]


def _for_chat(part: Part) -> str | dict[str, Any] | None:
    if part.image_url is not None:
        return {"type": "image_url", "image_url": {"url": part.image_url}}
    if part.audio is not None:
        return {"type": "input_audio", "input_audio": {"data": part.audio, "format": "wav"}}
    return part.text or part.transcript


def _content(parts: list[Any]) -> str | list[dict[str, Any]]:
    if all(isinstance(part, str) for part in parts):
        return " ".join(parts)
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
