"""Times this checkout and another in turn, to show what a change did. Both serve this checkout's client."""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

from benchmarks.figures.voice import first_audio, spoken_question
from benchmarks.peers.race import PRECISIONS
from benchmarks.reporting import Table, ratio, spread
from benchmarks.servers import ROOT
from benchmarks.timing import THREE_LAYERS, in_turns, time_at
from omni import Capture, Client
from omni.cli.bench import NAMES, Job, workload
from omni.config import read_config_file

# A Llama of almost no arithmetic, so that all of a token's time is outside the model.
THIN_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 256}
THIN_LLAMA |= {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
MEASURES = (*NAMES, "token", "first-audio")

Timer = Callable[[], float]


@contextmanager
def serving(checkout: Path, settings: dict[str, Any], **variables: str) -> Iterator[tuple[str, psutil.Process]]:
    with tempfile.TemporaryDirectory() as folder:
        address, config = f"ipc://{folder}/socket", Path(folder, "config.yaml")
        config.write_text(json.dumps(settings | {"zmq": address, "http": False}))
        command = [sys.executable, "-m", "omni", "serve", "--config", config]
        environment = os.environ | {"PYTHONPATH": str(checkout), **variables}
        with psutil.Popen(command, cwd=checkout, env=environment, stderr=subprocess.DEVNULL) as process:
            try:
                with Client(address, timeout=120) as client:
                    client.info()
                yield address, process
            finally:
                process.terminate()


@contextmanager
def token_us(checkout: Path) -> Iterator[Timer]:
    """The server's CPU time, in all its processes. It has one thread, so that no spinning is counted."""

    def spent() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children(recursive=True)))

    def timer() -> float:
        before, jobs = spent(), [Job(random.choices(range(256), k=8), 128) for _ in range(256)]
        time_at(address, jobs, capture=Capture([0, 1, "final"]))
        return 1e6 * (spent() - before) / sum(job.max_tokens for job in jobs)

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(THIN_LLAMA))
        settings = {"model": folder, "device": "cpu", "load_format": "dummy", "kv_cache_tokens": 65_536}
        with serving(checkout, settings, OMP_NUM_THREADS="1") as (address, process):
            yield timer


@contextmanager
def timer_of(name: str, checkout: Path, bits: int) -> Iterator[Timer]:
    if name == "token":
        with token_us(checkout) as timer:
            yield timer
    elif name == "first-audio":
        with (
            serving(checkout, read_config_file(ROOT / "configs/voice.yaml")) as (address, _),
            Client(address) as client,
        ):
            yield partial(first_audio, client, spoken_question(client))
    else:
        with serving(checkout, {"device": "cpu", **PRECISIONS[bits][0]}) as (address, _):
            yield lambda: time_at(address, workload(name), capture=THREE_LAYERS)


def main(
    other: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="Another checkout of this project.")],
    names: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(MEASURES)}. Default: all.")] = None,
    bits: Annotated[int, typer.Option(help="Of the workloads' weights: 16, 8 or 4.")] = 16,
    rounds: int = 4,
) -> None:
    if unknown := {*(names or ()), bits} - {*MEASURES, *PRECISIONS}:
        raise typer.BadParameter(f"{unknown.pop()!r} is unknown")
    rows = []
    for name in names or MEASURES:
        with ExitStack() as stack:
            timers = [stack.enter_context(timer_of(name, each, bits)) for each in (ROOT, other.resolve())]
            ours, theirs = in_turns(dict(enumerate(timers)), rounds).values()
        unit = " µs" if name == "token" else " s"
        rows.append([name, spread(ours, unit), spread(theirs, unit), ratio(ours, theirs)])
    print(Table("against", ["measure", "this checkout", "the other", "our time over the other's"], rows))
