"""Stages for the tests. A request's metadata tells them how to behave."""

import asyncio
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from omni import RequestError
from omni.pipeline import Batcher, Chunk, Stage


def note(request, event):
    if "log" in request.options.metadata:
        with Path(request.options.metadata["log"]).open("a") as log:
            log.write(f"{request.stage} {event}\n")


class Norms(Stage):
    async def process(self, request, chunks):
        async for chunk in chunks:
            yield chunk.with_data(norm=np.linalg.norm(chunk.hidden[2], axis=1))


class Count(Stage):
    """A root that counts in one reused buffer. `stage_options` may slow it, or make it fail."""

    def __init__(self, marks=None):
        self.marks = marks

    async def start(self):
        self.mark("started")

    async def stop(self):
        self.mark("stopped")

    def mark(self, event):
        if self.marks:
            Path(self.marks, event).write_text(os.environ.get("COLOUR", ""))

    async def process(self, request, chunks):
        assert [chunk async for chunk in chunks] == []
        note(request, "ran")
        buffer = np.zeros(1)
        try:
            for buffer[0] in range(request.options.max_tokens):
                await asyncio.sleep(request.stage_options.get("delay", 0))
                yield Chunk(data={self.name: buffer})
        except asyncio.CancelledError:
            note(request, "cancelled")
            raise


class Relay(Stage):
    """Passes chunks on, until the `at`th, where it does what `does` says."""

    @classmethod
    def wants(cls, request):
        return not request.stage_options.get("skip")

    async def process(self, request, chunks):
        does, at, seen = request.stage_options.get("does"), request.stage_options.get("at", 2), 0
        try:
            async for chunk in chunks:
                match does if seen == at else None:
                    case "raise":
                        raise KeyError("oops")
                    case "refuse":
                        raise RequestError("not this one")
                    case "stop" | "content_filter":
                        yield Chunk(finish_reason=does)
                    case "return":
                        return
                    case "not_a_chunk":
                        yield "text"
                    case "bad_text":
                        yield Chunk(text=5)
                    case "bad_array":
                        yield chunk.with_data(words=["a"])
                seen += 1
                yield chunk
        except asyncio.CancelledError:
            note(request, "cancelled")
            raise
        if does == "summarize":
            yield Chunk(data={"seen": seen})


class Guard(Stage):
    """Counts what it was shown."""

    required = True

    async def process(self, request, chunks):
        async for chunk in chunks:
            yield chunk.with_data(shown=[[len(chunk.hidden[2]), len(chunk.logprobs), len(chunk.prompt_logprobs)]])


class Squares(Stage):
    """Squares every request's numbers in shared batches."""

    def __init__(self):
        self.batcher = Batcher(lambda items: [(item**2, len(items)) for item in items])

    async def process(self, request, chunks):
        async for chunk in chunks:
            for numbers in chunk.data.values():
                squares, size = await self.batcher.submit(numbers)
                yield Chunk(data={"square": squares, "batch_size": size})


class Rewrite(Stage):
    async def process(self, request, chunks):
        if request.prompt == "forbidden":
            yield Chunk(text="No.", finish_reason="content_filter")
        text = (request.prompt if isinstance(request.prompt, str) else request.prompt[-1]["content"]).upper()
        yield Chunk(prompt=list(text.encode()) if request.stage_options.get("as_ids") else text)
        if verdict := request.stage_options.get("verdict"):  # a file, which appears when it is time to object
            while not os.access(verdict, os.F_OK):
                await asyncio.sleep(0.01)
            yield Chunk(finish_reason="content_filter")


class Swallow(Stage):
    """Passes on prompts, and nothing else."""

    async def process(self, request, chunks):
        async for chunk in chunks:
            if chunk.prompt is not None:
                yield Chunk(prompt=chunk.prompt)


class Pid(Stage):
    async def process(self, request, chunks):
        yield Chunk(data={"pid": os.getpid()})
        await asyncio.sleep(request.stage_options.get("linger", 0))


class Broken(Stage):
    def __init__(self):
        raise OSError("no such weights")

    async def process(self, request, chunks):
        yield Chunk()


class NoGenerator(Stage):
    async def process(self, request, chunks):
        return None


class Echo(Stage):
    """Passes live input on. With `stage_options`, it waits for a file first, or stops after some chunks."""

    async def process(self, request, chunks):
        while "gate" in request.stage_options and not await asyncio.to_thread(
            os.path.exists, request.stage_options["gate"]
        ):
            await asyncio.sleep(0.01)
        count = 0
        async for chunk in chunks:
            yield chunk
            if (count := count + 1) == request.stage_options.get("stop_after"):
                return


class Ears(Stage):
    """Hears a recording as its length, in tenths of a second. The prompt "fail" makes it fail."""

    role = "transcribe"

    @classmethod
    def wants(cls, request):
        return request.options.stages == [request.stage]

    async def process(self, request, chunks):
        if request.stage_options.get("prompt") == "fail":
            raise KeyError("deaf")
        [part] = request.prompt[0]["content"]
        yield Chunk(text=f"{round(len(part['audio']) / 3200)} tenths")


class Hum(Stage):
    """Says each chunk in half a second of a tone. At a `speed` under 1, it takes a tenth of a second over each."""

    role = "speak"

    @classmethod
    def wants(cls, request):
        return request.wants_audio

    async def process(self, request, chunks):
        async for chunk in chunks:
            await asyncio.sleep(0.1 if request.stage_options.get("speed", 1) < 1 else 0)
            tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(8000 * bool(chunk.text), dtype=np.float32) / 16_000)
            yield replace(chunk, sample_rate=16_000).with_data(audio=tone)


class Censor(Stage):
    """Holds the whole reply, and lets none of it out if the prompt has a hash."""

    required = True

    async def process(self, request, chunks):
        held = [chunk async for chunk in chunks]
        for chunk in [Chunk(finish_reason="content_filter")] if ord("#") in held[0].prompt_token_ids else held:
            yield chunk


class Shout(Stage):
    async def process(self, request, chunks):
        async for chunk in chunks:
            yield Chunk(text=chunk.text.upper())
