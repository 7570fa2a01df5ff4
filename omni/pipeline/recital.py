"""A text of any length from a model that speaks, as one request for each passage."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

import numpy as np

from omni.client.async_client import AsyncClient
from omni.client.chunks import Chunk
from omni.errors import ServerError
from omni.media.pcm import wav_from_floats
from omni.options.speech import REFERENCE_SECONDS, SPEAKER_MARK, SpeechInfo
from omni.pipeline.clauses import first_passage
from omni.pipeline.stage import overall_end

_BYTES_A_SECOND = 11  # of slow speech
_PASSAGE_BYTES = 40, 240  # the least room that a passage gets, and the most


class Recital:
    def __init__(self, client: AsyncClient, speech: SpeechInfo, options: Mapping[str, Any]) -> None:
        self._client, self._speech, self._options = client, speech, dict(options)
        self._num_positions = 0  # of the passages so far, after which the next one's are numbered
        self._mark = ""
        self._keeps_voice = speech.invents_voices and options.get("ref_audio") is None
        self._kept = np.empty(0, np.float32)

    async def say(self, text: str) -> AsyncGenerator[Chunk, None]:
        """Each chunk has `data["audio"]`, and only the last has a `finish_reason`."""
        reasons, text = set[str](), text.strip()
        while not reasons or text:
            text = text[len(passage := first_passage(text, self._room())) :].lstrip()
            async with aclosing(self._say_passage(self._marked(passage.strip()))) as chunks:
                async for chunk in chunks:
                    if chunk.finish_reason:
                        reasons.add(chunk.finish_reason)
                        chunk.finish_reason = None if text else overall_end(reasons)
                    yield chunk

    async def _say_passage(self, text: str) -> AsyncGenerator[Chunk, None]:
        silence = Chunk(sample_rate=self._speech.sample_rate).with_data(audio=np.empty(0, np.float32))
        if not any(map(str.isalnum, SPEAKER_MARK.sub("", text))):
            yield Chunk(data=silence.data, sample_rate=silence.sample_rate, finish_reason="stop")
            return
        first, sounds = self._num_positions, []
        async with self._client.stream(text, **self._options) as chunks:
            async for chunk in chunks:
                if chunk.finish_reason == "abort":
                    raise ServerError("the speaking model's server aborted this request")
                self._num_positions += len(chunk.prompt_token_ids or ()) + len(chunk.token_ids)
                sounds.append((data := silence.data | chunk.data)["audio"])
                if chunk.data or len(chunk.positions) or chunk.finish_reason:
                    states: Any = {"hidden": chunk.hidden, "positions": first + chunk.positions}
                    yield Chunk(data=data, sample_rate=silence.sample_rate, finish_reason=chunk.finish_reason, **states)
        if self._keeps_voice:
            self._keep_voice(text, np.concatenate([self._kept, *sounds]))

    def _room(self) -> int:
        """In bytes of text, beside the reference. A passage that is to become one leaves the larger part free."""
        (least, most), whole = _PASSAGE_BYTES, int(self._speech.max_seconds * _BYTES_A_SECOND)
        taken = len((self._options.get("ref_text") or "").encode())
        return max(least, min(most, whole // 3 if self._keeps_voice and not taken else whole - taken))

    def _marked(self, text: str) -> str:
        """A passage that begins within a turn is still that speaker's."""
        text = text if SPEAKER_MARK.match(text) else f"{self._mark} {text}".lstrip()
        self._mark = next(reversed(SPEAKER_MARK.findall(text)), "")
        return text

    def _keep_voice(self, text: str, samples: np.ndarray) -> None:
        """Later passages clone each speaker's first, or each would have another voice."""
        (shortest, longest), rate = REFERENCE_SECONDS, self._speech.sample_rate
        earlier = self._options.get("ref_text") or ""
        is_new = not earlier or any(mark not in earlier for mark in SPEAKER_MARK.findall(text))
        if is_new and shortest * rate <= len(samples) <= longest * rate:
            self._kept, words = samples, f"{earlier} {text}".lstrip()
            self._options |= {"ref_audio": wav_from_floats(samples, rate), "ref_text": words, "speaker": None}
