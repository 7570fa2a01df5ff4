"""Starts and stops a session's responses, and the requests behind them."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import closing, suppress
from typing import Any

from omni.client.chunks import Chunk
from omni.errors import OmniError, PromptTooLongError
from omni.http.core.errors import HttpError
from omni.http.core.pacing import Merged
from omni.http.core.service import Service
from omni.http.openai.realtime.conversation import Conversation, as_chat, oldest_turns
from omni.http.openai.realtime.events import Item, Message, Part
from omni.http.openai.realtime.response import Response
from omni.http.openai.realtime.settings import Settings

_MAX_RESPONSES = 8  # at once, of which one may write to the conversation
_ANY_TURN = {"role": "user", "content": "."}
_READ_ONLY = {"max_tokens": 0, "capture": None}


class _Request(Merged[Chunk]):
    """The request behind one response. It says nothing to the client, so it may start before a turn is over."""

    def __init__(self, service: Service, settings: Settings, messages: list[dict[str, Any]]) -> None:
        super().__init__(room=1)
        self.settings = settings
        self.messages = messages
        self.start(self._generate(service))

    async def _generate(self, service: Service) -> AsyncGenerator[Chunk, None]:
        turn = self.settings.turn(self.messages)
        options = turn.options(service) | self.settings.stage_options(service, speaks=self.settings.speaks)
        async with service.client.stream(turn.chat.messages, **options) as stream:
            async for chunk in stream:
                yield chunk


class Responder:
    def __init__(self, service: Service, conversation: Conversation) -> None:
        self._service = service
        self._sender = conversation.sender
        self._conversation = conversation
        self._running: dict[Response, asyncio.Task[None]] = {}
        self._owed: tuple[Settings, Message] | None = None  # for a turn that ended during a response
        self._prefilling: asyncio.Task[None] | None = None
        self._preparing: asyncio.Task[None] | None = None
        self._early: _Request | None = None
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
                    turn = settings.turn([*messages, _ANY_TURN])
                    stages = settings.stage_options(self._service, speaks=False)
                    options = turn.options(self._service) | stages | _READ_ONLY
                    await self._service.client.generate(turn.chat.messages, **options)

        if not self.current and (self._prefilling is None or self._prefilling.done()):
            self._prefilling = self._conversation.spawn(read())

    def anticipate(self, settings: Settings, transcript: Callable[[], Awaitable[str]]) -> None:
        """The user has paused. The reply starts unseen, and is used if the pause turns out to end the turn."""

        async def begin() -> None:
            with suppress(OmniError):  # as above
                await self._conversation.transcribed()
                if text := await transcript():
                    turn = Message(role="user", content=[Part("input_audio", transcript=text)])
                    self._early = _Request(self._service, settings, as_chat([*self._conversation.items, turn]))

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
                    return response.reply.finish_reason or "stop"

    def _reply_to(self, settings: Settings, messages: list[dict[str, Any]]) -> _Request:
        if (early := self._early) is not None and early.settings is settings and early.messages == messages:
            self._early = None
            return early
        self.drop_anticipated()
        return _Request(self._service, settings, messages)
