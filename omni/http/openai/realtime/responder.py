"""Starts and stops a session's responses, and the requests behind them."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, closing, suppress
from dataclasses import replace
from typing import Any

from omni.client.chunks import Chunk
from omni.errors import OmniError, PromptTooLongError
from omni.http.core.bodies import Fields
from omni.http.core.chats import prepare_chat
from omni.http.core.errors import HttpError
from omni.http.core.pacing import Merged
from omni.http.core.service import Service
from omni.http.core.tool_calls import CallReader
from omni.http.core.tools import ToolChat
from omni.http.openai.realtime.conversation import Conversation, as_chat, oldest_turns
from omni.http.openai.realtime.events import Item, Message, Part
from omni.http.openai.realtime.response import Piece, Response
from omni.http.openai.realtime.settings import Settings
from omni.http.openai.speech import with_voice

_MAX_RESPONSES = 8  # at once, of which one may write to the conversation
_ANY_TURN = {"role": "user", "content": "."}
_READ_ONLY = {"max_tokens": 0, "capture": None, "guide": None}


class _Reply(Merged[Piece]):
    """The requests behind one response. They say nothing to the client, so they may start before a turn is over."""

    def __init__(self, service: Service, settings: Settings, messages: list[dict[str, Any]]) -> None:
        super().__init__(room=1)
        self.settings = settings
        self.messages = messages
        self.finish_reason = "stop"
        self._service = service
        self.start(self._generate())

    async def _generate(self) -> AsyncGenerator[Piece, None]:
        chat, options = await _prepare(self._service, self.settings, self.messages)
        reader, speech = chat.reader(), self.settings.speech_options()
        needs_own_voice = self.settings.speaks and bool(chat.names)
        if self.settings.speaks and not needs_own_voice:
            options |= speech | {"stage_options": (options["stage_options"] or {}) | speech["stage_options"]}
        async with self._service.client.stream(chat.messages, **options) as stream:
            if not needs_own_voice:
                async for chunk in stream:
                    yield self._piece_of(chunk, reader)
                return
            async with aclosing(with_voice(self._service, chat, speech, stream)) as arrivals:
                async for chunk, is_speech in arrivals:
                    calls = [] if is_speech else self._piece_of(chunk, reader).calls
                    # The written words are left out, since they come again with their sound.
                    yield Piece(chunk if is_speech else replace(chunk, text=""), calls)

    def _piece_of(self, chunk: Chunk, reader: CallReader) -> Piece:
        text, calls = reader.push(chunk.text, last=chunk.finish_reason is not None)
        self.finish_reason = chunk.finish_reason or self.finish_reason
        return Piece(replace(chunk, text=text), calls)


async def _prepare(service: Service, settings: Settings, messages: list[Fields]) -> tuple[ToolChat, Fields]:
    fields = settings.fields
    messages = [{"role": "system", "content": fields.instructions}, *messages] if fields.instructions else messages
    template = {"reasoning_effort": fields.reasoning.effort, "chat_template_kwargs": fields.chat_template_kwargs}
    chat, template_options = await prepare_chat(service, {"messages": messages, **template, **settings.tool_fields})
    return chat, settings.text_options() | template_options | {"guide": chat.guide}


class Responder:
    def __init__(self, service: Service, conversation: Conversation) -> None:
        self._service = service
        self._sender = conversation.sender
        self._conversation = conversation
        self._running: dict[Response, asyncio.Task[None]] = {}
        self._owed: tuple[Settings, Message] | None = None  # for a turn that ended during a response
        self._prefilling: asyncio.Task[None] | None = None
        self._preparing: asyncio.Task[None] | None = None
        self._early: _Reply | None = None
        self._cached: tuple[Settings, list[dict[str, Any]]] | None = None  # what the model has last read or written

    @property
    def current(self) -> Response | None:
        """The one that writes to the conversation."""
        return next((response for response in self._running if response.conversation is not None), None)

    def create(self, settings: Settings, items: list[Item] | None = None, *, is_kept: bool = True) -> None:
        """It answers `items`, or else the conversation."""
        if is_kept and self.current:
            message = f"response {self.current.id} is still in progress: wait for its end, or cancel it"
            raise HttpError(400, message, "conversation_already_has_active_response")
        if len(self._running) >= _MAX_RESPONSES:
            raise HttpError(429, f"a session runs at most {_MAX_RESPONSES} responses at once", "rate_limit_exceeded")
        self._start(Response(self._sender, settings, self._conversation if is_kept else None), items, None)

    def answer(self, settings: Settings, turn: Message) -> None:
        """A turn has ended, and the session responds by itself."""
        self._stop_preparing()
        if self.current:
            self._owed = settings, turn
        else:
            self._start(Response(self._sender, settings, self._conversation), None, turn)

    def cancel(self, response_id: str | None) -> None:
        named = [response for response in self._running if response.id == response_id]
        if (response := self.current if response_id is None else next(iter(named), None)) is None:
            raise HttpError(400, "there is no such response in progress to cancel", "response_cancel_not_active")
        self._stop(response, "client_cancelled")
        self._answer_owed()

    def interrupt(self) -> None:
        """The user speaks over the reply. Its client may say more exactly what was heard, by truncating."""
        self._owed = None
        if response := self.current:
            played_ms = int(response.playback.seconds_played() * 1000)
            self._stop(response, "turn_detected")
            if response.message is not None and response.message.id in self._conversation.playbacks:
                self._conversation.truncate(response.message.id, played_ms)

    def prefill(self, settings: Settings) -> None:
        """The user has begun to speak, and the model reads the conversation meanwhile."""

        async def read() -> None:
            await self._conversation.transcribed()
            if self._cached != (settings, messages := as_chat(self._conversation.items)):
                self._cached = settings, messages
                with suppress(OmniError):  # the response will meet the same error, and report it
                    chat, options = await _prepare(self._service, settings, [*messages, _ANY_TURN])
                    await self._service.client.generate(chat.messages, **options | _READ_ONLY)

        if not self.current and (self._prefilling is None or self._prefilling.done()):
            self._prefilling = self._conversation.spawn(read())

    def anticipate(self, settings: Settings, transcript: Callable[[], Awaitable[str]]) -> None:
        """The user has paused. The reply starts unseen, and is used if the pause turns out to end the turn."""

        async def begin() -> None:
            with suppress(OmniError):  # as above
                await self._conversation.transcribed()
                if text := await transcript():
                    turn = Message(role="user", content=[Part("input_audio", transcript=text)])
                    self._early = _Reply(self._service, settings, as_chat([*self._conversation.items, turn]))

        self.drop_anticipated()
        if not self.current:
            self._preparing = self._conversation.spawn(begin())

    def drop_anticipated(self) -> None:
        self._stop_preparing()
        if self._early is not None:
            self._early.close()
            self._early = None

    def _stop_preparing(self) -> None:
        if self._preparing is not None:
            self._preparing.cancel()

    def _start(self, response: Response, items: list[Item] | None, turn: Message | None) -> None:
        response.earlier = set(self._conversation.items)
        self._running[response] = self._conversation.spawn(self._run(response, items, turn))

    def _stop(self, response: Response, reason: str) -> None:
        self._running.pop(response).cancel()
        response.cancel(reason)

    def _answer_owed(self) -> None:
        if self._owed is not None and not self.current:
            owed, self._owed = self._owed, None
            self.answer(*owed)

    async def _run(self, response: Response, items: list[Item] | None, turn: Message | None) -> None:
        try:
            await self._conversation.transcribed()
            has_no_words = turn is not None and not as_chat([turn]) and not self._is_unanswered()
            response.finish("stop" if has_no_words else await self._write(response, items))
        except Exception as error:
            response.fail(error)
        del self._running[response]
        self._answer_owed()

    def _is_unanswered(self) -> bool:
        """A noise may have interrupted the reply to a real turn before it began."""
        return [message["role"] for message in as_chat(self._conversation.items)[-1:]] == ["user"]

    async def _write(self, response: Response, items: list[Item] | None) -> str:
        conversation, settings = self._conversation, response.settings
        while True:
            history = [item for item in conversation.items if item in response.earlier]
            messages = as_chat(history if items is None else items)
            with closing(self._reply_to(settings, messages)) as reply:
                try:
                    await response.write(reply)
                except PromptTooLongError:
                    ratio = settings.retention_ratio
                    if items is not None or ratio is None or not (old := oldest_turns(history, ratio)):
                        raise
                    response.earlier.difference_update(old)
                    if response.conversation is not None:  # one outside the conversation must not change it
                        for item in old:
                            if item in conversation.items:  # the client may have deleted it meanwhile
                                conversation.delete(item.id)
                else:
                    if items is None and response.conversation is not None:
                        self._cached = settings, as_chat(conversation.items)
                    return reply.finish_reason

    def _reply_to(self, settings: Settings, messages: list[dict[str, Any]]) -> _Reply:
        if (early := self._early) is not None and early.settings is settings and early.messages == messages:
            self._early = None
            return early
        self.drop_anticipated()
        return _Reply(self._service, settings, messages)
