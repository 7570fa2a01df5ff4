"""Usage: pipecat_bot.py URL QUESTION RECORDING. It prints the spoken answer to each: one typed, and one spoken."""

import asyncio
import sys
from pathlib import Path

from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.services.llm_service import FunctionCallParams
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.workers.runner import WorkerRunner

RATE = 24_000


async def forecast(params: FunctionCallParams, day: int) -> None:
    """The weather on a day."""
    await params.result_callback(f"hail-{100 + day}")


class Speaker(FrameProcessor):
    """It plays a reply in no time."""

    def __init__(self) -> None:
        super().__init__()
        self.answers: asyncio.Queue[str] = asyncio.Queue()
        self._said, self._has_audio = "", False

    async def process_frame(self, frame: frames.Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, frames.TTSTextFrame):
            self._said += frame.text
        elif isinstance(frame, frames.TTSAudioRawFrame):
            self._has_audio = True
        elif isinstance(frame, frames.LLMFullResponseEndFrame) and self._said:
            await self.push_frame(frames.BotStoppedSpeakingFrame(), FrameDirection.UPSTREAM)
            self.answers.put_nowait(self._said if self._has_audio else "no audio came")
            self._said, self._has_audio = "", False
        await self.push_frame(frame, direction)


async def main(url: str, question: str, recording: str) -> None:
    model = OpenAIRealtimeLLMService(base_url=f"ws{url.removeprefix('http')}/v1/realtime", api_key="none")
    user, assistant = LLMContextAggregatorPair(LLMContext([{"role": "user", "content": question}], [forecast]))
    pipeline = Pipeline([user, model, speaker := Speaker(), assistant])
    worker = PipelineWorker(pipeline, params=PipelineParams(audio_in_sample_rate=RATE))

    @worker.event_handler("on_pipeline_error")
    def note(_: PipelineWorker, frame: frames.ErrorFrame) -> None:
        speaker.answers.put_nowait(f"error: {frame.error}")

    await (runner := WorkerRunner()).add_workers(worker)
    running = asyncio.create_task(runner.run())
    speech = frames.InputAudioRawFrame(await asyncio.to_thread(Path(recording).read_bytes), RATE, 1)
    for frame in frames.LLMRunFrame(), speech:
        await worker.queue_frame(frame)
        print(await asyncio.wait_for(speaker.answers.get(), 60))
    await worker.stop_when_done()
    await running


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
