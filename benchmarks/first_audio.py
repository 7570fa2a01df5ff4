"""From a short spoken question to the first audio of its answer, in turns with another checkout."""

import argparse
import statistics
import time
from pathlib import Path
from uuid import uuid4

from benchmarks.transcription import serving
from omni import Client
from omni.config import read_config_file
from omni.media.audio_streams import AudioEncoder

QUESTIONS = "Tell me about the ocean.", "What is the capital of France?", "Why is the sky blue?", "How do bees fly?"


def first_audio(client: Client, recording: bytes) -> float:
    """The answer is heard to its end, so that it takes no core from the next."""
    start, chat = time.perf_counter(), [{"role": "user", "content": [{"type": "audio", "audio": recording}]}]
    chunks = client.stream(chat, max_tokens=32, cache_salt=uuid4().hex)
    return min(time.perf_counter() - start for chunk in chunks if len(chunk.data["audio"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("against", type=Path, help="Another checkout of this project.")
    parser.add_argument("--config", type=Path, default=Path("configs/voice.yaml"))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    stages = read_config_file(arguments.config)["stages"]
    with serving(stages) as ours, serving(stages, arguments.against) as other:
        every = list[float]()
        for question in QUESTIONS:
            spoken = ours.generate(question, stages=[stages[-1]["name"]])
            recording = AudioEncoder("wav").push(spoken.data["audio"], spoken.sample_rate, last=True)
            pairs = [[first_audio(each, recording) for each in (ours, other)] for _ in range(1 + arguments.rounds)][1:]
            every += (ratios := [own / theirs for own, theirs in pairs])
            own, theirs = map(statistics.median, zip(*pairs, strict=True))
            print(f"{question:32} {own:.2f} s against {theirs:.2f} s, {statistics.median(ratios):.2f}", flush=True)
    low, middle, high = statistics.quantiles(every)
    print(f"ours takes {middle:.2f} of the other's time (quartiles {low:.2f} and {high:.2f})")


if __name__ == "__main__":
    main()
