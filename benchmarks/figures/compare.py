"""Us and three peers on the reference workloads, at three precisions."""

from collections.abc import Iterator

from benchmarks.figures.chart import draw
from benchmarks.peers.race import PEERS, PRECISIONS, lead, race, tabulate, with_peers
from benchmarks.reporting import Table
from benchmarks.servers import BUILD, Bench
from omni.cli.bench import NAMES
from omni.config import DEFAULT_MODEL

HEADLINES = {"uniform": "32 requests", "prefix": "32 that share a prefix", "single": "one request"}


def measure(bench: Bench) -> Iterator[Table]:
    headlines = []
    for bits in PRECISIONS:
        times = race(with_peers(DEFAULT_MODEL, bits, list(PEERS)), NAMES, bench.rounds)
        yield tabulate(f"{bits}-bit", f"seconds at {bits} bits", times)
        headlines.append([f"{bits}-bit", *(lead(times[name]) for name in HEADLINES)])
        if bits == 8:
            draw(times).savefig(BUILD / "speed.png", dpi=130)
    yield Table("headline", ["weights", *HEADLINES.values()], headlines)
