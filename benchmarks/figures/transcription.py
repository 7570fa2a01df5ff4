"""Sixteen clips through `Transcribe`, against faster-whisper's batched pipeline."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from benchmarks.reporting import Table, spread
from benchmarks.servers import Bench
from benchmarks.timing import in_turns, seconds
from omni.config import ServerConfig
from omni.media.audio import decode_audio
from omni.media.audio_streams import AudioEncoder
from omni.pipeline import Pipeline

MODEL, RATE = "openai/whisper-tiny", 16_000
SUBJECTS = "The old fisherman", "A tired teacher", "My younger sister", "The new driver"
DEEDS = (
    "walked along the river until the sun went down, and then went home to make a fire in the kitchen.",
    "said that the water had never been so low, and that the rain would not come before the autumn.",
    "left the station early in the morning with a basket of apples and a book about the sea.",
    "stayed inside for a week, and read every letter that had been kept in the house.",
)

Transcriber = Callable[[list[bytes]], list[str]]


def clips(voice: Pipeline, count: int) -> list[list[bytes]]:
    """The same speech at `count` volumes, so that no cache has seen a round's files."""
    said = [voice.generate(f"{subject} {deed}", stages=["voice"]) for subject in SUBJECTS for deed in DEEDS]
    return [
        [
            AudioEncoder("wav").push((1 - number / 100) * each.data["audio"], each.sample_rate, last=True)
            for each in said
        ]
        for number in range(count)
    ]


@contextmanager
def ours(model: str, dtype: str) -> Iterator[Transcriber]:
    def transcribe(files: list[bytes]) -> list[str]:
        chats = [[{"role": "user", "content": [{"type": "audio", "audio": file}]}] for file in files]
        return [result.text for result in pipeline.map(chats)]

    stage = {"name": "ears", "type": "omni.pipeline.Transcribe", "options": {"model": model, "dtype": dtype}}
    with Pipeline([stage]) as pipeline:
        yield transcribe


@contextmanager
def faster_whisper(model: str, dtype: str) -> Iterator[Transcriber]:
    """It is told the language, and where each clip lies, so it runs neither detector."""
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    with tempfile.TemporaryDirectory() as folder:
        TransformersConverter(model, copy_files=["tokenizer.json"]).convert(folder, force=True)
        pipeline = BatchedInferencePipeline(WhisperModel(folder, "cpu", compute_type=dtype, cpu_threads=os.cpu_count()))

    def transcribe(files: list[bytes]) -> list[str]:
        sounds = [decode_audio(file, RATE, ServerConfig()) for file in files]
        ends = np.cumsum([len(each) for each in sounds]) / RATE
        bounds = [{"start": end - len(each) / RATE, "end": end} for each, end in zip(sounds, ends, strict=True)]
        options = {"language": "en", "beam_size": 1, "batch_size": len(files), "clip_timestamps": bounds}
        joined = np.concatenate([*sounds, np.zeros(RATE, np.float32)])  # or rounding may put a bound past its end
        return [each.text.strip() for each in pipeline.transcribe(joined, **options)[0]]

    yield transcribe


def measure(bench: Bench) -> Iterator[Table]:
    def timed(transcribe: Transcriber, files: Iterator[list[bytes]]) -> float:
        texts: list[str] = []
        spent = seconds(lambda: texts.extend(transcribe(next(files))))
        assert sum(len(text.split()) > 10 for text in texts) == len(SUBJECTS) * len(DEEDS), texts
        return spent

    sides = {"omni-serve": ours(MODEL, "float32"), "faster-whisper": faster_whisper(MODEL, "float32")}
    files = clips(bench.voice, 1 + bench.rounds)
    with ExitStack() as stack:
        ways = {name: partial(timed, stack.enter_context(side), iter(files)) for name, side in sides.items()}
        times = in_turns(ways, bench.rounds)
    yield Table("transcription", ["system", "16 clips"], [[name, spread(own, " s")] for name, own in times.items()])
