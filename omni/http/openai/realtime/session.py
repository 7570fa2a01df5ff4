"""One WebSocket's state, and what each of its client's events does."""

from typing import Any

import msgspec

from omni.errors import RequestError
from omni.http.core.service import Service
from omni.http.openai.realtime import events
from omni.http.openai.realtime.conversation import Conversation
from omni.http.openai.realtime.events import Item, ItemReference, Message, Sender, described
from omni.http.openai.realtime.hearing import InputBuffer, Recording
from omni.http.openai.realtime.responder import Responder
from omni.http.openai.realtime.settings import Settings


class Session:
    def __init__(self, service: Service, sender: Sender, settings: Settings) -> None:
        self._service = service
        self._sender = sender
        self._settings = settings
        self._conversation = Conversation(sender)
        self._responder = Responder(service, self._conversation)
        self._buffer = InputBuffer(service, self._conversation, self._responder, settings)
        sender.emit("session.created", session=settings.described())

    async def handle(self, event: events.Event) -> None:
        """An event that is refused changes nothing."""
        match event:
            case events.AppendAudio():
                await self._buffer.append(event.audio)
            case events.CommitAudio():
                self._buffer.commit()
            case events.ClearAudio():
                self._buffer.clear()
            case events.UpdateSession():
                self._settings = self._settings.updated(await self._service.with_adapter(event.session))
                self._buffer.configure(self._settings)
                self._sender.emit("session.updated", session=self._settings.described())
            case events.CreateItem():
                recordings = await self._recordings(event.item)
                self._conversation.add(event.item, event.previous_item_id)
                self._conversation.announce(event.item, "added", "done")
                self._buffer.hear(recordings)
            case events.RetrieveItem():
                item = self._conversation.find(event.item_id, "item_retrieve_invalid_item_id")
                self._sender.emit("conversation.item.retrieved", item=described(item))
            case events.DeleteItem():
                self._stop_writing(event.item_id)
                self._conversation.delete(event.item_id)
            case events.TruncateItem():
                self._conversation.playback_of(event.item_id, event.audio_end_ms)
                self._stop_writing(event.item_id)
                self._conversation.truncate(event.item_id, event.audio_end_ms)
            case events.CreateResponse():
                await self._create_response(event.response or {})
            case events.CancelResponse():
                self._responder.cancel(event.response_id)

    def close(self) -> None:
        """Aborts every request that it has open."""
        self._buffer.close()
        self._conversation.close()

    def _stop_writing(self, item_id: str) -> None:
        if (response := self._responder.current) and response.message and response.message.id == item_id:
            self._responder.cancel(response.id)

    async def _create_response(self, fields: dict[str, Any]) -> None:
        context: events.ResponseContext = events.read_as(events.ResponseContext, fields)
        changes = {name: value for name, value in fields.items() if name not in context.__struct_fields__}
        changes = {name: value for name, value in changes.items() if value is not None}
        if isinstance(audio := changes.get("audio"), dict) and audio.get("input"):
            raise RequestError("audio.input is no setting of one response: send it in session.update")
        settings = self._settings.updated(await self._service.with_adapter(changes))
        given = [each for each in context.input or () if not isinstance(each, ItemReference)]
        recordings = [recording for item in given for recording in await self._recordings(item)]
        items = context.input and [
            self._conversation.find(each.id) if isinstance(each, ItemReference) else each for each in context.input
        ]
        self._responder.create(settings, items, is_kept=context.conversation != "none")  # type: ignore[arg-type]
        self._buffer.hear(recordings)

    async def _recordings(self, item: Item) -> list[Recording]:
        """Takes the audio out of an item that the client made."""
        recordings = []
        if isinstance(item, Message):
            for index, part in enumerate(item.content):
                if part.audio is not None and part.type == "input_audio":
                    recordings.append((item, index, await self._buffer.read(part.audio)))
                elif part.audio is not None and not part.transcript:
                    raise RequestError("the model can't read its own speech: give the part a `transcript`")
                item.content[index] = msgspec.structs.replace(part, audio=None)
        return recordings
