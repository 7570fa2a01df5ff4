"""The user's speech: the buffer that it fills, the turns that are detected in it, and the items that they become."""

import asyncio
from collections.abc import AsyncIterator, Iterable

import numpy as np

from omni.errors import RequestError
from omni.http.core.errors import HttpError, new_id, report
from omni.http.core.pacing import pause
from omni.http.core.service import Service, check_hears, stages_with
from omni.http.openai.realtime.conversation import Conversation
from omni.http.openai.realtime.events import Message, Part
from omni.http.openai.realtime.responder import Responder
from omni.http.openai.realtime.settings import Settings
from omni.media.audio_streams import RawDecoder
from omni.media.live_transcript import LiveTranscript
from omni.media.pcm import wav_from_samples
from omni.media.voice_activity import SPEECH_RATE, Frame, Turn, VoiceActivity

_EVENT = "conversation.item.input_audio_transcription"
_MAX_UNTRANSCRIBED = 4
_NO_TRANSCRIBER = "audio.input.transcription needs a pipeline with a Transcribe stage: set it to null"
_MIN_COMMIT_SECONDS = 0.095  # OpenAI's 100 ms, less what resampling holds back
_SLICE_SECONDS = 0.5

Recording = tuple[Message, int, Turn]  # an item, the index of its part, and that part's audio


class _Hearing:
    """Turns speech into items: transcribed by the pipeline, or kept as sound for a model that hears."""

    def __init__(self, service: Service, conversation: Conversation) -> None:
        self._service = service
        self._sender = conversation.sender
        self._conversation = conversation
        self._transcribes = bool(stages_with("transcribe", service.info))
        self._one_at_a_time = asyncio.Lock()  # so that a long recording takes no more than its share

    async def ready(self) -> None:
        """Waits while audio comes faster than it is transcribed. Raises if the server can't take any."""
        check_hears(self._service.info)
        while len(pending := self._conversation.transcribing) >= _MAX_UNTRANSCRIBED:
            await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)

    def follow(self, turn: Turn, settings: Settings) -> LiveTranscript | None:
        async def transcribe(samples: np.ndarray) -> str:
            async with self._one_at_a_time:
                part = {"type": "audio", "audio": wav_from_samples(samples, SPEECH_RATE)}
                prompt = [{"role": "user", "content": [part]}]
                return (await self._service.client.generate(prompt, **settings.transcription_options())).text

        return LiveTranscript(turn, transcribe) if self._transcribes else None

    def fill(
        self, item: Message, index: int, turn: Turn, transcript: LiveTranscript | None, settings: Settings
    ) -> None:
        """Gives one of an item's parts what a finished turn holds."""
        is_reported = settings.fields.audio.input.transcription is not None
        if transcript is None:
            item.content[index].audio = wav_from_samples(turn.samples(), SPEECH_RATE)
            if is_reported:  # clients ask for it by default, so it is no reason to refuse their settings
                self._report_failure(item, index, RequestError(_NO_TRANSCRIBER))
            return
        transcript.finish()
        task = self._conversation.spawn(self._transcribe(item, index, turn.seconds, transcript, is_reported))
        self._conversation.transcribing.add(task)
        task.add_done_callback(self._conversation.transcribing.discard)
        task.add_done_callback(lambda _: transcript.close())

    async def _transcribe(
        self, item: Message, index: int, seconds: float, transcript: LiveTranscript, is_reported: bool
    ) -> None:
        about, text = {"item_id": item.id, "content_index": index}, ""
        try:
            async for piece in transcript.pieces():
                text += piece
                if is_reported:
                    self._sender.emit(f"{_EVENT}.delta", **about, delta=piece)
        except Exception as error:
            self._report_failure(item, index, error)
        else:
            item.content[index].transcript = text
            if is_reported:
                usage = {"type": "duration", "seconds": seconds}
                self._sender.emit(f"{_EVENT}.completed", **about, transcript=text, usage=usage)

    def _report_failure(self, item: Message, index: int, error: Exception) -> None:
        self._sender.emit(f"{_EVENT}.failed", item_id=item.id, content_index=index, error=report(error).error)


class InputBuffer:
    _transcript: LiveTranscript | None

    def __init__(self, service: Service, conversation: Conversation, responder: Responder, settings: Settings) -> None:
        self._sender = conversation.sender
        self._conversation = conversation
        self._hearing = _Hearing(service, conversation)
        self._responder = responder
        self._settings = settings
        self._max_seconds = service.config.max_turn_s
        self._decoder = self._new_decoder()
        self._activity = VoiceActivity()
        self._num_samples = 0  # since the session began
        self._begin_turn()

    def configure(self, settings: Settings) -> None:
        old, new = self._settings.fields.audio.input, settings.fields.audio.input
        self._settings, self._turn.rules = settings, new.rules
        if new.format.name != old.format.name:
            self._decoder = self._new_decoder()
        if self._transcript is not None:  # what is transcribed so far may have had another language
            self._transcript.close()
            self._transcript = self._hearing.follow(self._turn, settings)
        self._responder.drop_anticipated()

    async def append(self, data: bytes) -> None:
        if self._turn.rules is None:
            self._check_length(self._turn.seconds + self._decoder.seconds_of(data))
        async for frames in self._frames(data, self._decoder, self._activity):
            for frame in frames:
                self._add(frame)
            self._follow_pauses()

    def commit(self) -> None:
        self._take(self._activity.rest())
        if self._turn.seconds < _MIN_COMMIT_SECONDS:
            message = f"the buffer holds {self._turn.seconds * 1000:.0f} ms of audio, and a commit needs 100"
            raise HttpError(400, message, "input_audio_buffer_commit_empty")
        self._commit()
        self._responder.drop_anticipated()  # no response follows by itself, so no one would read it

    def clear(self) -> None:
        self._take(self._activity.rest())
        self.close()
        self._begin_turn()
        self._sender.emit("input_audio_buffer.cleared")

    def close(self) -> None:
        self._responder.drop_anticipated()
        if self._transcript is not None:
            self._transcript.close()

    async def read(self, data: bytes) -> Turn:
        """A recording that comes whole, in an item."""
        decoder, turn = self._new_decoder(), Turn()
        self._check_length(decoder.seconds_of(data))
        async for frames in self._frames(data, decoder, activity := VoiceActivity()):
            for frame in frames:
                turn.add(frame)
        turn.add(activity.rest())
        if not turn.num_samples:
            raise HttpError(400, "the item's audio is empty")
        return turn

    def hear(self, recordings: Iterable[Recording]) -> None:
        """Gives each part what its recording holds."""
        for item, index, turn in recordings:
            self._hearing.fill(item, index, turn, self._hearing.follow(turn, self._settings), self._settings)

    async def _frames(self, data: bytes, decoder: RawDecoder, activity: VoiceActivity) -> AsyncIterator[list[Frame]]:
        for start in range(0, len(data), step := int(_SLICE_SECONDS * decoder.bytes_per_second)):
            await self._hearing.ready()
            yield activity.frames(decoder.push(data[start : start + step]))
            await pause()

    def _new_decoder(self) -> RawDecoder:
        return RawDecoder(self._settings.fields.audio.input.format.name, SPEECH_RATE)

    def _check_length(self, seconds: float) -> None:
        if seconds > self._max_seconds:
            message = f"a turn may last {self._max_seconds:g} s (--max-turn-s): commit or clear the buffer sooner"
            raise HttpError(400, message, "input_audio_buffer_full")

    def _begin_turn(self) -> None:
        self._turn = Turn(self._settings.fields.audio.input.rules)
        self._transcript = self._hearing.follow(self._turn, self._settings)
        self._tentative: asyncio.Task[str] | None = None
        self._item_id = new_id("item")
        self._is_announced = False

    def _take(self, frame: Frame) -> None:
        self._turn.add(frame)
        self._num_samples += len(frame.samples)

    def _add(self, frame: Frame) -> None:
        turn, rules, had_begun = self._turn, self._settings.fields.audio.input.rules, self._turn.has_begun
        self._take(frame)
        if rules is not None and turn.has_begun and not self._is_announced:
            self._is_announced, start_ms = True, (self._num_samples - turn.num_samples) * 1000 // SPEECH_RATE
            self._sender.emit("input_audio_buffer.speech_started", item_id=self._item_id, audio_start_ms=start_ms)
            if rules.interrupt_response:
                self._responder.interrupt()
        if turn.has_begun and not had_begun:
            self._responder.prefill(self._settings)
        if rules is not None and turn.has_begun and (turn.is_over or turn.seconds >= self._max_seconds):
            end_ms = self._num_samples * 1000 // SPEECH_RATE
            self._sender.emit("input_audio_buffer.speech_stopped", item_id=self._item_id, audio_end_ms=end_ms)
            try:
                item = self._commit()
            except HttpError:  # the conversation is full, and this turn would be refused again at every frame
                self.clear()
                raise
            if rules.create_response:
                self._responder.answer(self._settings, item)

    def _follow_pauses(self) -> None:
        if (transcript := self._transcript) is None:
            return
        transcript.update()
        if transcript.tentative is not self._tentative:
            self._tentative, rules = transcript.tentative, self._settings.fields.audio.input.rules
            self._responder.drop_anticipated()
            if self._tentative is not None and rules is not None and rules.create_response:
                self._responder.anticipate(self._settings, transcript.so_far)

    def _commit(self) -> Message:
        item = Message(id=self._item_id, role="user", content=[Part("input_audio")])
        self._conversation.add(item)
        previous_id = self._conversation.previous_id(item)
        self._sender.emit("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous_id)
        self._conversation.announce(item, "added", "done")
        self._hearing.fill(item, 0, self._turn, self._transcript, self._settings)
        self._begin_turn()
        return item
