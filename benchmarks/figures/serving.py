"""The server beyond the reference workloads: long prompts, many requests, and harvests to disk."""

import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.reporting import Table, spread
from benchmarks.servers import Bench
from benchmarks.timing import THREE_LAYERS, in_turns, longest_gap, prompt, seconds, time_at
from omni import Engine
from omni.cli.bench import Job, workload
from omni.harvest.corpus import Corpus
from omni.harvest.manifest import Settings
from omni.harvest.run import harvest


def to_disk(engine: Engine, jobs: list[Job], settings: Settings) -> float:
    """From opening the input until the last file is on the disk."""
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "input.jsonl")).write_text(
            "".join(json.dumps({"input_ids": job.prompt}) + "\n" for job in jobs)
        )

        def run() -> None:
            assert not harvest(engine, Corpus(source), Path(folder, "out"), settings).num_failed

        return seconds(run)


def measure(bench: Bench) -> Iterator[Table]:
    engine = bench.smollm
    timer = partial(time_at, engine.address, capture=THREE_LAYERS)

    def ms_a_token(count: int) -> float:
        return 1000 * timer([Job(prompt(16), 16) for _ in range(count)]) / (count * 16)

    def harvested(**settings: object) -> float:
        return to_disk(engine, workload("harvest")[:8], Settings(**settings))

    def gap() -> float:
        return longest_gap(engine.address, lambda: timer([Job(prompt(2000), 1)]))

    ways = {
        ("A prompt of 2,000 tokens", " s"): lambda: timer([Job(prompt(2000), 1)]),
        ("Another stream's longest gap while that prompt arrives", " s"): gap,
        ("A new token, with 32 requests of 16 tokens in and out", " ms"): partial(ms_a_token, 32),
        ("The same with 256 requests", " ms"): partial(ms_a_token, 256),
        ("Harvesting every layer of 8 of `harvest`'s prompts to disk", " s"): partial(harvested, layers=[*range(31)]),
        ("The same for layer 15 alone, which stops the model early", " s"): partial(harvested, layers=[15]),
    }
    times = in_turns(ways, bench.rounds, warm_up=False)
    yield Table("serving", ["measure", "time"], [[label, spread(own, unit)] for (label, unit), own in times.items()])
