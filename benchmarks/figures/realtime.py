"""A realtime session's wait for first audio, against the same speech as one upload; and how fast it is interrupted."""

import asyncio
import base64
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any

import numpy as np
import openai

from benchmarks.reporting import Table, spread
from benchmarks.servers import Bench, over_http
from omni.media.pcm import PCM_RATE
from omni.pipeline import Pipeline

INSTRUCTIONS = "Answer in one or two short sentences."
SPEECHES = {
    "short": ["What is the capital of France?"],
    "long": [
        "I am planning a trip to Europe with my family in the spring of next year.",
        "We like old buildings, good food and long walks, and we do not want to drive.",
        "Which city should we visit?",
    ],
}
PACKET_SECONDS = 0.032
PACKET_BYTES = int(PACKET_SECONDS * PCM_RATE) * 2
GAP_BYTES = 2 * PCM_RATE // 4


class Call:
    """Its microphone sends a packet every 32 ms, of speech or of silence."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.unsaid = b""

    async def run_microphone(self) -> None:
        due = time.perf_counter()
        while True:
            packet, self.unsaid = self.unsaid[:PACKET_BYTES], self.unsaid[PACKET_BYTES:]
            await asyncio.sleep((due := due + PACKET_SECONDS) - time.perf_counter())
            await self.connection.input_audio_buffer.append(audio=_base64(packet.ljust(PACKET_BYTES, b"\0")))

    async def time_of(self, kind: str) -> float:
        while (event := await self.connection.recv()).type != kind:
            if event.type == "error":
                raise RuntimeError(event.error.message)
        return time.perf_counter()

    async def turn(self, speech: bytes) -> float:
        """Seconds from the turn's end, as the server reports it, to the first audio."""
        self.unsaid = speech
        stopped = await self.time_of("input_audio_buffer.speech_stopped")
        first = await self.time_of("response.output_audio.delta")
        await self.time_of("response.done")
        return first - stopped


@asynccontextmanager
async def call(api: openai.AsyncOpenAI, **session: Any) -> AsyncIterator[Call]:
    async with api.realtime.connect(model="any") as connection:
        settings = {"instructions": INSTRUCTIONS, "max_output_tokens": 32, "cache_salt": str(time.time())}
        await connection.session.update(session={"type": "realtime", **settings, **session})
        microphone = asyncio.create_task((opened := Call(connection)).run_microphone())
        try:
            yield opened
        finally:
            microphone.cancel()


async def upload(api: openai.AsyncOpenAI, speech: bytes) -> float:
    recording = {"type": "input_audio", "input_audio": {"data": _base64(speech), "format": "pcm16"}}
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": [recording]}]
    start = time.perf_counter()
    stream = await api.chat.completions.create(
        model="any",
        messages=messages,
        modalities=["text", "audio"],
        max_tokens=32,
        stream=True,
        extra_body={"cache_salt": str(time.time())},
    )
    return min([time.perf_counter() - start async for chunk in stream if chunk.choices[0].delta.audio.data])


async def say(api: openai.AsyncOpenAI, *sentences: str) -> bytes:
    """From its first sound to its last, with a quarter of a second between sentences."""
    pieces = []
    for sentence in sentences:
        reply = await api.audio.speech.create(model="any", voice="alloy", input=sentence, response_format="pcm")
        samples = np.frombuffer(reply.content, np.int16)
        loud = np.flatnonzero(np.abs(samples) > 300)
        pieces.append(samples[loud[0] : loud[-1]].tobytes())
    return bytes(GAP_BYTES).join(pieces)


async def converse(url: str, pipeline: Pipeline, rounds: int) -> dict[str, list[float]]:
    api, times = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none"), dict[str, list[float]]()
    for sentences in SPEECHES.values():
        speech = await say(api, *sentences)
        lives = times[f"From the end of a turn of {len(speech) / 2 / PCM_RATE:.1f} s to the first audio"] = []
        uploads = times[f"The same {len(speech) / 2 / PCM_RATE:.1f} s as one upload to the chat route"] = []
        await upload(api, speech)
        for _ in range(rounds):
            uploads.append(await upload(api, speech))
            async with call(api) as live:
                lives.append(await live.turn(speech))

    stops = times["From the first sound of an interruption until the reply stops"] = []
    frees = times["And until every stage is free"] = []
    quiet = {"input": {"turn_detection": {"type": "server_vad", "create_response": False}}}
    interruption = await say(api, *SPEECHES["long"][:1])
    for _ in range(rounds):
        async with call(api, audio=quiet, max_output_tokens=400, ignore_eos=True) as live:
            await live.connection.response.create()
            await live.time_of("response.output_audio.delta")
            live.unsaid, start = interruption, time.perf_counter()
            stops.append(await live.time_of("response.done") - start)
            while (stats := await asyncio.to_thread(pipeline.stats)).running or stats.kv_tokens_used:
                pass
            frees.append(time.perf_counter() - start)
    return times


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def measure(bench: Bench) -> Iterator[Table]:
    with over_http(bench.voice) as url:
        times = asyncio.run(converse(url, bench.voice, bench.rounds))
    yield Table("realtime", ["measure", "time"], [[label, spread(np.array(own), " s")] for label, own in times.items()])
