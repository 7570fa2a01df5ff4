"""A turn's reply as items that open, grow and close, one at a time. Each dialect translates these events."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from omni.client.chunks import Chunk, Result
from scheduling.delivery.chunks import ToolCall

Kind = Literal["thought", "text", "call"]


@dataclass(eq=False)
class Item:
    kind: Kind
    index: int
    name: str = ""  # these two are a call's
    call_id: str = ""
    text: str = ""  # so far. A call's is its arguments
    is_whole: bool = False


class Opened(NamedTuple):
    item: Item


class Grew(NamedTuple):
    item: Item
    delta: str


class Closed(NamedTuple):
    item: Item


Event = Opened | Grew | Closed


class Reply:
    def __init__(self) -> None:
        self.items: list[Item] = []
        self.calls: list[Item] = []
        self.finish_reason: str | None = None
        self.weights_id: str | None = None
        self.num_prompt_tokens = self.num_tokens = 0

    def push(self, chunk: Chunk) -> Iterator[Event]:
        """Use each event before taking the next, since its item changes in place."""
        self.num_prompt_tokens += chunk.num_prompt_tokens
        self.num_tokens += len(chunk.token_ids)
        self.weights_id = self.weights_id or chunk.weights_id
        # The rest of an open call comes before any text that follows it.
        rest = [each for each in chunk.tool_calls if self.calls and each.id == self.calls[-1].call_id]
        for call in rest:
            yield from self._grow(self.calls[-1], call.arguments)
        yield from self._write("thought", chunk.reasoning)
        yield from self._write("text", chunk.text)
        for call in chunk.tool_calls[len(rest) :]:
            yield from self._write("call", call.arguments, call.name, call.id)
        if chunk.finish_reason is not None:
            self.finish_reason = chunk.finish_reason
            yield from self._close(is_whole=chunk.finish_reason == "stop")

    def message(self) -> dict[str, Any]:
        """As history. A call that was cut short is left out, since nothing will answer it."""
        thought, text = ("".join(each.text for each in self.items if each.kind == kind) for kind in ("thought", "text"))
        calls = [ToolCall(each.call_id, each.name, each.text) for each in self.calls if each.is_whole]
        return Result(reasoning=thought, text=text, tool_calls=calls).message

    def _write(self, kind: Kind, delta: str, name: str = "", call_id: str = "") -> Iterator[Event]:
        if (delta or call_id) and [(each.kind, each.call_id) for each in self.items[-1:]] != [(kind, call_id)]:
            yield from self._close(is_whole=True)
            self.items.append(item := Item(kind, len(self.items), name, call_id))
            self.calls += [item] if call_id else []
            yield Opened(item)
        if delta:
            yield from self._grow(self.items[-1], delta)

    def _grow(self, item: Item, delta: str) -> Iterator[Event]:
        item.text += delta
        yield Grew(item, delta)

    def _close(self, *, is_whole: bool) -> Iterator[Event]:
        for item in self.items[-1:]:
            item.is_whole = is_whole
            yield Closed(item)
