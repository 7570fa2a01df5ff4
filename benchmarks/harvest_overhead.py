"""What the disk, early exit and steering cost: `python -m benchmarks.harvest_overhead`."""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.ours import time_at
from omni import Capture, Engine, Steer
from omni.cli.bench import Job, workload
from omni.config import DEFAULT_MODEL
from omni.harvest.corpus import Corpus
from omni.harvest.formats.eagle import eagle_layers
from omni.harvest.manifest import Settings
from omni.harvest.run import harvest

Variant = Callable[[list[Job]], float]


def streamed(engine: Engine, **options: Any) -> Variant:
    return lambda jobs: time_at(engine.address, jobs, **options)


def to_disk(engine: Engine, settings: Settings, parent: Path | None) -> Variant:
    """From opening the input until the last file is on the disk."""

    def run(jobs: list[Job]) -> float:
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            source = Path(folder, "input.jsonl")
            source.write_text("".join(json.dumps({"input_ids": job.prompt}) + "\n" for job in jobs))
            start = time.perf_counter()
            manifest = harvest(engine, Corpus(source), Path(folder, "out"), settings)
            seconds = time.perf_counter() - start
        if manifest.num_failed:
            raise SystemExit(f"{manifest.num_failed} rows failed")
        return seconds

    return run


def compare(name: str, variants: dict[str, Variant], vocab_size: int, rounds: int, num_jobs: int | None) -> None:
    """The first variant is the baseline. The order turns round each time, so that drift favours none."""
    times: dict[str, list[float]] = {label: [] for label in variants}
    for run in variants.values():
        run([Job(job.prompt[:16], min(job.max_tokens, 2)) for job in workload(name, vocab_size)[:4]])
    for turn in range(rounds):
        for label in list(variants)[:: -1 if turn % 2 else 1]:
            times[label].append(variants[label](workload(name, vocab_size)[:num_jobs]))
    baseline = statistics.median(next(iter(times.values())))
    for label, seconds in times.items():
        median, spread = statistics.median(seconds), f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"{name:8} {label:38} {median:6.2f} s ({spread})  {median / baseline:.3f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", type=int, help="only the first few requests of each workload")
    parser.add_argument("--only", choices=("harvest", "uniform"))
    parser.add_argument("--dir", type=Path, help="a folder on the disk to measure; default: the temporary one")
    arguments = parser.parse_args()
    with Engine(arguments.model) as engine:
        info = engine.info()
        layers, middle = eagle_layers(info.num_layers), info.num_layers // 2
        vector = np.random.default_rng(0).standard_normal(info.hidden_size)
        comparisons = {
            "harvest": {
                f"layers {layers}, streamed": streamed(engine, capture=Capture(layers)),
                # One new token, as in the workload, so that early exit doesn't hide the disk's cost.
                f"layers {layers}, to disk": to_disk(engine, Settings(layers=layers, max_tokens=1), arguments.dir),
                f"layer {middle}, to disk, early exit": to_disk(engine, Settings(layers=[middle]), arguments.dir),
            },
            "uniform": {
                "plain": streamed(engine),
                "every request steered": streamed(engine, steer=[Steer(middle, vector)]),
            },
        }
        for name, variants in comparisons.items():
            if arguments.only in (None, name):
                compare(name, variants, info.vocab_size, arguments.rounds, arguments.jobs)


if __name__ == "__main__":
    main()
