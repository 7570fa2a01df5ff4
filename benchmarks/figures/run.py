"""Measures the figures of docs/performance.md, and prints their tables. `make bench` builds the peers first."""

import datetime
import gc
import platform
import re
import sys
import time
import traceback
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import msgspec
import psutil
import typer

from benchmarks.choices import refuse_unknown
from benchmarks.reporting import Table, quiet_transformers, write_into
from benchmarks.servers import BUILD, ROOT, Bench

NAMES = (
    *("compare", "families"),  # first, while no shared server holds memory
    *("costs", "serving", "host", "launch", "kernels", "quantized", "drafts", "teams", "trainers", "gradients"),
    *("patching", "judges", "images", "voice", "realtime", "transcription", "speaking", "qwen3_omni"),
)
PAGES = ROOT / "docs/performance.md", ROOT / "README.md"
_KEPT = BUILD / "figures.json"


class Part(msgspec.Struct):
    seconds: float
    tables: list[Table]


def describe_run(parts: dict[str, Part], rounds: int) -> Table:
    about = Path("/proc/cpuinfo").read_text()
    known = "avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16"
    cpu = f"{re.findall('model name.*: (.*)', about)[0]}, {psutil.cpu_count()} cores"
    software = f"Python {platform.python_version()}, torch {version('torch')}, transformers {version('transformers')}"
    minutes = f"{sum(part.seconds for part in parts.values()) / 60:.0f}"
    row = datetime.date.today(), cpu, ", ".join(each for each in known if each in about), software, rounds, minutes
    return Table("run", ["date", "CPU", "instructions", "software", "rounds", "minutes"], [row])


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(NAMES)}. Default: all.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Short measures take a multiple of this.")] = 3,
    resume: Annotated[bool, typer.Option(help="Keep the last run's other parts, as after a failure.")] = False,
    write: Annotated[bool, typer.Option(help="Put the tables in the docs. It needs every part.")] = False,
) -> None:
    refuse_unknown(names, NAMES)
    quiet_transformers()
    BUILD.mkdir(exist_ok=True)
    parts = msgspec.json.decode(_KEPT.read_bytes(), type=dict[str, Part]) if resume else {}
    failed = []
    with Bench(rounds) as bench:
        for name in names or [each for each in NAMES if each not in parts]:
            print(f"## {name}\n", flush=True)
            start, tables = time.perf_counter(), []
            try:
                measure = import_module(f"benchmarks.figures.{name}").measure
                gc.collect()
                gc.freeze()  # or this process, as a client, would pause to walk the libraries that earlier parts loaded
                for table in measure(bench):
                    print(table, flush=True)
                    tables.append(table)
            except Exception:
                traceback.print_exc()
                failed.append(name)
                continue
            parts[name] = Part(time.perf_counter() - start, tables)
            _KEPT.write_bytes(msgspec.json.encode(parts))
            print(f"That took {parts[name].seconds:.0f} s.\n", flush=True)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")
    if write:
        write_into(PAGES, [describe_run(parts, rounds), *(table for part in parts.values() for table in part.tables)])
        (ROOT / "docs/speed.png").write_bytes((BUILD / "speed.png").read_bytes())
