"""Sixteen clips through `Transcribe`, against faster-whisper's batched pipeline and against another checkout."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from omni import Client
from omni.config import ServerConfig
from omni.media.audio import decode_audio
from omni.media.audio_streams import AudioEncoder
from omni.pipeline import Pipeline

RATE = 16_000
SUBJECTS = "The old fisherman", "A tired teacher", "My younger sister", "The new driver"
DEEDS = (
    "walked along the river until the sun went down, and then went home to make a fire in the kitchen.",
    "said that the water had never been so low, and that the rain would not come before the autumn.",
    "left the station early in the morning with a basket of apples and a book about the sea.",
    "stayed inside for a week, and read every letter that had been kept in the house.",
)

Transcriber = Callable[[list[bytes]], list[str]]


def clips(volume: float) -> list[bytes]:
    from omni.pipeline.stages.piper_voice import Voice

    voice = Voice("en_US-ljspeech-medium", "cpu", 0)
    sounds = (voice.say(f"{subject} {deed}", None, 1.0) for subject in SUBJECTS for deed in DEEDS)
    return [AudioEncoder("wav").push(volume * each, voice.sample_rate, last=True) for each in sounds]


@contextmanager
def serving(stages: list[dict[str, Any]], checkout: Path | None = None) -> Iterator[Client]:
    """Another `checkout` runs in a server of its own, which this one's client talks to."""
    with ExitStack() as stack:
        if checkout is None:
            yield stack.enter_context(Pipeline(stages))
            return
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "own.yaml").write_text(repr({"stages": stages, "zmq": f"ipc://{folder}/own", "http": False}))
        command = [sys.executable, "-m", "omni", "serve", "--config", folder / "own.yaml"]
        stack.callback(stack.enter_context(subprocess.Popen(command, cwd=checkout)).terminate)
        yield stack.enter_context(Client(f"ipc://{folder}/own", timeout=120))


@contextmanager
def ours(model: str, dtype: str, checkout: Path | None = None) -> Iterator[Transcriber]:
    stages = [{"name": "ears", "type": "omni.pipeline.Transcribe", "options": {"model": model, "dtype": dtype}}]
    with serving(stages, checkout) as client:

        def transcribe(files: list[bytes]) -> list[str]:
            chats = [[{"role": "user", "content": [{"type": "audio", "audio": file}]}] for file in files]
            return [result.text for result in client.map(chats)]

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--against", type=Path, help="Another checkout of this project.")
    parser.add_argument("--bfloat16", action="store_true", help="Time ours in bfloat16 too.")
    arguments = parser.parse_args()
    model = arguments.model
    sides = {"ours": ours(model, "float32"), "faster-whisper": faster_whisper(model, "float32")}
    if arguments.against:
        sides["the other checkout"] = ours(model, "float32", arguments.against)
    if arguments.bfloat16:
        sides["ours in bfloat16"] = ours(model, "bfloat16")
    with ExitStack() as stack:
        transcribers = {name: stack.enter_context(side) for name, side in sides.items()}
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        num_equal = dict.fromkeys(sides, 0)
        for number in range(1 + arguments.rounds):
            files, texts = clips(1 - number / 100), {}  # so that no cache has seen them
            for name, transcribe in transcribers.items():
                start = time.perf_counter()
                texts[name] = transcribe(files)
                seconds[name].append(time.perf_counter() - start)
                num_equal[name] += sum(map(str.__eq__, texts[name], texts["ours"]))
    for name, times in seconds.items():
        ratio = statistics.median(theirs / own for theirs, own in zip(times[1:], seconds["ours"][1:], strict=True))
        alike = f"{num_equal[name]} of {len(files) * len(times)} texts as ours"
        print(f"{name}: {statistics.median(times[1:]):.2f} s, {ratio:.2f} of our time; {alike}")


if __name__ == "__main__":
    main()
