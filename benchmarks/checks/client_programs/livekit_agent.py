"""Usage: livekit_agent.py URL RECORDING...  It speaks each to LiveKit's agent, and prints each spoken answer."""

import asyncio
import sys
from pathlib import Path

from livekit import rtc
from livekit.agents import Agent, AgentSession, ConversationItemAddedEvent, function_tool
from livekit.agents.utils import http_context
from livekit.agents.voice import io
from livekit.plugins.openai.realtime import RealtimeModel

RATE = 24_000


@function_tool
async def forecast(day: int) -> str:
    """The weather on a day."""
    return f"hail-{100 + day}"


class Microphone(io.AudioInput):
    def __init__(self) -> None:
        super().__init__(label="recordings")
        self.unsent = b""

    async def __anext__(self) -> rtc.AudioFrame:
        await asyncio.sleep(0.02)
        size = 2 * RATE // 50
        piece, self.unsent = self.unsent[:size], self.unsent[size:]
        return rtc.AudioFrame(piece.ljust(size, b"\0"), RATE, 1, size // 2)


class Speaker(io.AudioOutput):
    """It plays a reply in no time."""

    def __init__(self) -> None:
        super().__init__(label="counter", capabilities=io.AudioOutputCapabilities(pause=False), sample_rate=RATE)
        self.played = self._held = 0.0

    async def capture_frame(self, frame: rtc.AudioFrame) -> None:
        await super().capture_frame(frame)
        self._held += frame.duration

    def flush(self) -> None:
        super().flush()
        if self._held:
            self.played, self._held = self._held, 0.0
            self.on_playback_finished(playback_position=self.played, interrupted=False)

    def clear_buffer(self) -> None:
        self.flush()


async def main(url: str, *recordings: str) -> None:
    answers: asyncio.Queue[str] = asyncio.Queue()

    def note(event: ConversationItemAddedEvent) -> None:
        if event.item.type == "message" and event.item.role == "assistant":
            answers.put_nowait(event.item.text_content if speaker.played else "no audio came")
            speaker.played = 0.0

    model = RealtimeModel(base_url=f"{url}/v1", api_key="none")
    # The default turn detector may call LiveKit's cloud. The microphone has no echo, so it needs no time to learn one.
    session = AgentSession(llm=model, turn_handling={"turn_detection": "realtime_llm"}, aec_warmup_duration=None)
    session.input.audio, session.output.audio = microphone, speaker = Microphone(), Speaker()
    session.on("conversation_item_added", note)
    session.on("error", lambda event: answers.put_nowait(f"error: {event.error}"))
    async with http_context.open(), session:
        await session.start(Agent(instructions="Be brief.", tools=[forecast]), record=False)
        for recording in recordings:
            microphone.unsent = await asyncio.to_thread(Path(recording).read_bytes)
            print(await asyncio.wait_for(answers.get(), 60))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
