"""The stage that reads text aloud."""

import asyncio
import importlib.util
import re
import reprlib
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Annotated, Any

import msgspec

from omni.client.chunks import Chunk, join_chunks
from omni.errors import RequestError
from omni.pipeline.config import hint
from omni.pipeline.stage import Request, Stage

_SPLIT_CHARS = 4096  # a long text is cut into clauses as it is spoken, since the cutting holds the event loop
_MIN_CLAUSE_CHARS = 16  # a shorter one sounds clipped
_MAX_CLAUSE_CHARS = 240  # bounds the wait for text with no punctuation

# Only the space after a mark shows that it is no part of "3.14" or "1,000".
_BREAK = re.compile(r"""(?P<sentence>[.!?\u2026]["')\u201d\u2019*]*\s|[\n\u3002\uff01\uff1f])|[,;:] |[\uff0c\uff1b]""")
_NO_SENTENCE_END = re.compile(r"(\b(Mrs?|Ms|Dr|Prof|St|vs|e\.g|i\.e|[A-Z])|^\s*\d+)\.\s$")


class _Asked(msgspec.Struct, forbid_unknown_fields=True):
    speed: Annotated[float, msgspec.Meta(ge=0.25, le=4)] = 1.0


class Speak(Stage):
    """Speaks its sources' text clause by clause, as it comes. With no source, it speaks live input, or the prompt."""

    role = "speak"

    def __init__(self, voice: str | list[str] = "en_US-ljspeech-medium", device: str = "cpu", threads: int = 0) -> None:
        """A request's `speaker` chooses among several voices, or among one voice's speakers."""
        from omni.pipeline.stages.piper_voice import Voice

        voices = [Voice(name, device, threads) for name in ([voice] if isinstance(voice, str) else voice)]
        for each in voices:
            each.say("Ready.")  # the first call is slow
        self._default = voices[0].name
        self._speakers: dict[str, tuple[Voice, int | None]] = {each.name: (each, None) for each in voices}
        self._speakers |= {name: (each, number) for each in voices for name, number in each.speaker_ids.items()}
        # Piper's graph doesn't say where a padded clause ends, so clauses aren't batched.
        self._thread = ThreadPoolExecutor(1, "omni-speak")

    @classmethod
    def check(cls, options: Mapping[str, Any]) -> None:
        super().check(options)
        if importlib.util.find_spec("piper") is None:
            raise ValueError(
                "Speak needs piper-tts, which is under the GPL: install omni-serve with the extra `speech`"
            )

    @classmethod
    def wants(cls, request: Request) -> bool:
        return request.wants_audio

    async def process(self, request: Request, chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
        speed, speaker = request.read_stage_options(_Asked).speed, request.options.speaker or self._default
        if speaker not in self._speakers:
            raise RequestError(f"speaker {reprlib.repr(speaker)} is unknown: {hint(speaker, self._speakers)}")
        if request.is_live and not request.sources and request.prompt is not None:
            raise RequestError("this stage speaks what is sent to it, so the request can't have a prompt too")
        voice, speaker_id = self._speakers[speaker]
        clauses = Clauses()
        carried: list[Chunk] = []  # tokens and states go on with the next audio

        async def say(text: str) -> Chunk:
            audio = await asyncio.wrap_future(self._thread.submit(voice.say, text, speaker_id, speed))
            chunk = join_chunks(carried or [Chunk()]).with_data(audio=audio)
            carried.clear()
            opening = {"prompt_token_ids": chunk.prompt_token_ids or None, "metadata": chunk.metadata or None}
            return replace(chunk, text=text, sample_rate=voice.sample_rate, finish_reason=None, **opening)  # type: ignore[arg-type]

        finish_reason = None
        async for chunk in chunks if request.sources or request.is_live else _prompt_of(request):
            carried.append(chunk)
            finish_reason = chunk.finish_reason
            for start in range(0, len(chunk.text), _SPLIT_CHARS):
                for clause in clauses.push(chunk.text[start : start + _SPLIT_CHARS]):
                    yield await say(clause)
        yield replace(await say(clauses.rest), finish_reason=finish_reason)


async def _prompt_of(request: Request) -> AsyncIterator[Chunk]:
    if not isinstance(request.prompt, str) or not request.prompt.strip():
        raise RequestError("with no stage above it, this stage speaks the prompt, which must be text and not empty")
    yield Chunk(text=request.prompt, finish_reason="stop")


class Clauses:
    """Cuts a stream of text into pieces that can each be spoken alone.

    The pieces and `rest`, joined, are the text. Where they break doesn't depend on how it was pushed.
    """

    def __init__(self) -> None:
        self.rest = ""

    def push(self, text: str) -> list[str]:
        text, start, pieces = self.rest + text, 0, []
        while length := _first_break(text[start : start + _MAX_CLAUSE_CHARS]):
            pieces.append(text[start : start + length])
            start += length
        self.rest = text[start:]
        return pieces


def _first_break(text: str) -> int:
    for mark in _BREAK.finditer(text):
        piece = text[: mark.end()]
        if not mark["sentence"]:
            if len(piece) >= _MIN_CLAUSE_CHARS:
                return mark.end()
        elif any(map(str.isalnum, piece)) and not _NO_SENTENCE_END.search(piece):
            return mark.end()
    return (text.rfind(" ") + 1 or len(text)) if len(text) == _MAX_CLAUSE_CHARS else 0
