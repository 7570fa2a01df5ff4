"""Seeded sessions of random features together, each checked against hooks on transformers and PEFT."""

import tempfile
import traceback
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
import yaml

from benchmarks.reporting import quiet_transformers
from tests.together.session import run_session


def main(
    first: Annotated[int, typer.Option(help="The first seed.")] = 0,
    count: Annotated[int, typer.Option(help="How many seeds.")] = 52,
    rounds: Annotated[int, typer.Option(help="Of each session. In a round, the client does everything.")] = 3,
    tolerance: Annotated[float, typer.Option(help="Of a row's norm. The default suits float32.")] = 1e-3,
    settings: Annotated[str, typer.Option(help="The server's, in YAML, such as '{device: cuda}'.")] = "{}",
) -> None:
    quiet_transformers()
    tally, failed = Counter[str](), []
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as folder:
            try:
                tally += run_session(seed, Path(folder), rounds, tolerance, **yaml.safe_load(settings))
            except Exception:
                traceback.print_exc()
                failed.append(seed)
        print(f"seed {seed}: {'FAILED' if seed in failed else 'passed'}", flush=True)
    print("\n".join(f"{name}: {number}" for name, number in sorted(tally.items())))
    print(f"{count - len(failed)} of {count} sessions passed. Failed seeds: {failed or 'none'}")
    raise SystemExit(bool(failed))
