"""One response, as the events that report it."""

import asyncio
from collections.abc import AsyncIterable
from typing import Any

from omni.client.chunks import Chunk, join_chunks
from omni.config import MB
from omni.errors import RequestError
from omni.http.core.errors import new_id, report
from omni.http.core.memory import num_bytes
from omni.http.core.replies import hidden_states
from omni.http.core.turn_events import Event, Grew, Opened, Reply
from omni.http.openai.realtime.conversation import Conversation, Playback
from omni.http.openai.realtime.events import Call, Item, Message, Part, Sender, described
from omni.http.openai.realtime.settings import Settings
from omni.http.openai.writer import incomplete_details, usage_of
from omni.media.audio_streams import AudioEncoder

_DELTAS_PER_SECOND = 4
_MAX_STATE_BYTES = 64 * MB  # in one event


class Response:
    """With no `conversation`, its items belong to none."""

    def __init__(self, sender: Sender, settings: Settings, conversation: Conversation | None) -> None:
        self.id = new_id("resp")
        self.settings = settings
        self.conversation = conversation
        self.earlier: set[Item] = set()  # the conversation's items as it began: any later one follows its output
        self.message: Message | None = None
        self.playback = Playback()
        self.reply = Reply()
        self._sender = sender
        self._output: list[Message | Call] = []
        self._calls: dict[str, Call] = {}
        self._states: list[Chunk] = []  # they go out with the next delta
        self._state_bytes = 0
        self._text_event = "response.output_audio_transcript" if settings.speaks else "response.output_text"
        self._modality, self._text_field = ("audio", "transcript") if settings.speaks else ("text", "text")
        sender.emit("response.created", response=self._described("in_progress"))

    async def write(self, chunks: AsyncIterable[Chunk]) -> None:
        encoder = AudioEncoder(self.settings.fields.audio.output.format.name)
        async for chunk in chunks:
            self._hold_states(chunk)
            samples, rate = chunk.data.get("audio", ()), chunk.sample_rate or 1
            if chunk.text or len(samples):
                self._write_text(chunk.text)
                self.playback.add(chunk.text, len(samples) / rate)
            for start in range(0, len(samples), step := max(1, rate // _DELTAS_PER_SECOND)):
                self._write_audio(encoder.push(chunk.data["audio"][start : start + step], rate))
                await self._sender.drained()
            for event in self.reply.push(chunk):  # its text is one message, which keeps pace with the audio
                if event.item.kind == "call":
                    self._write_call(event)
            await self._sender.drained()
            await asyncio.sleep(0)
        self._write_audio(encoder.push(None, None, last=True))

    def finish(self, reason: str) -> None:
        """`reason` is a request's `finish_reason`."""
        if reason == "stop":
            self._end("completed", None)
        else:
            self._end("incomplete", incomplete_details(reason))

    def cancel(self, reason: str) -> None:
        self._end("cancelled", {"reason": reason})

    def fail(self, error: Exception) -> None:
        self._end("failed", {"error": report(error).error})

    def _hold_states(self, chunk: Chunk) -> None:
        if self.settings.fields.capture is not None and len(chunk.positions):
            rows = Chunk(positions=chunk.positions, hidden=chunk.hidden, gradients=chunk.gradients)
            self._states.append(rows)
            self._state_bytes += num_bytes(rows)
            if self._state_bytes > _MAX_STATE_BYTES:
                self._take_states()
                limit = f"{_MAX_STATE_BYTES // MB} MB"
                raise RequestError(f"one event would hold over {limit} of states: capture fewer layers or positions")

    def _take_states(self) -> dict[str, Any]:
        states, self._states, self._state_bytes = self._states, [], 0
        return hidden_states(join_chunks(states)) if states else {}

    def _write_text(self, text: str) -> None:
        speaks, field = self.settings.speaks, self._text_field
        if self.message is None:
            self._open(message := Message(role="assistant", content=[], status="in_progress"))
            self.message = message
            message.content.append(Part("output_audio", transcript="") if speaks else Part("output_text", text=""))
            self._emit_part(message, "added", {field: ""})
            if speaks and self.conversation is not None:
                self.conversation.playbacks[message.id] = self.playback
        if text:
            part = self.message.content[0]
            setattr(part, field, getattr(part, field) + text)
            self._emit(f"{self._text_event}.delta", self.message, content_index=0, delta=text, **self._take_states())

    def _write_audio(self, data: bytes) -> None:
        if data and self.message is not None:
            self._emit("response.output_audio.delta", self.message, content_index=0, delta=data, **self._take_states())

    def _write_call(self, event: Event) -> None:
        match event:
            case Opened(item):
                self._open(call := Call(name=item.name, arguments="", call_id=item.call_id, status="in_progress"))
                self._calls[item.call_id] = call
            case Grew(item, delta):
                (call := self._calls[item.call_id]).arguments = item.text
                fields = {"call_id": call.call_id, "delta": delta, **self._take_states()}
                self._emit("response.function_call_arguments.delta", call, **fields)

    def _open(self, item: Message | Call) -> None:
        if self.conversation is not None:
            before = [each for each in self.conversation.items if each in self.earlier or each in self._output]
            self.conversation.add(item, before[-1].id if before else "root")
        self._output.append(item)
        self._report_item(item, "added")

    def _end(self, status: str, details: dict[str, Any] | None) -> None:
        for item in self._output:
            item.status = "completed" if status == "completed" else "incomplete"
            if isinstance(item, Call):
                fields = {"call_id": item.call_id, "name": item.name, "arguments": item.arguments}
                self._emit("response.function_call_arguments.done", item, **fields)
            else:
                if self.settings.speaks:
                    self._emit("response.output_audio.done", item, content_index=0)
                text = {self._text_field: getattr(item.content[0], self._text_field)}
                self._emit(f"{self._text_event}.done", item, content_index=0, **text)
                self._emit_part(item, "done", text)
            self._report_item(item, "done")
        outcome: dict[str, Any] = {
            "status_details": details and {"type": status, **details},
            "usage": usage_of(self.reply),
            "system_fingerprint": self.reply.weights_id,
        }
        self._sender.emit("response.done", response=self._described(status) | outcome, **self._take_states())

    def _emit(self, kind: str, item: Message | Call, **fields: Any) -> None:
        self._sender.emit(kind, response_id=self.id, item_id=item.id, output_index=self._output.index(item), **fields)

    def _emit_part(self, message: Message, stage: str, text: dict[str, str]) -> None:
        self._emit(f"response.content_part.{stage}", message, content_index=0, part={"type": self._modality, **text})

    def _report_item(self, item: Message | Call, stage: str) -> None:
        fields = {"response_id": self.id, "output_index": self._output.index(item), "item": described(item)}
        self._sender.emit(f"response.output_item.{stage}", **fields)
        if self.conversation is not None:
            self.conversation.announce(item, stage)

    def _described(self, status: str) -> dict[str, Any]:
        fields = self.settings.fields
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "output": list(map(described, self._output)),
            "conversation_id": self.conversation and self.conversation.id,
            "output_modalities": [self._modality],
            "max_output_tokens": fields.max_output_tokens,
            "metadata": fields.metadata,
        }
