"""Us, the peers and the floor on the reference workloads, back to back. `make bench` builds the peers first."""

import argparse
import contextlib
import itertools
import json
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.gguf_files import gguf_file, large_model
from benchmarks.ours import peak_bytes, time_on
from omni import Capture, Engine
from omni.cli.bench import NAMES, Job, workload
from omni.config import DEFAULT_MODEL
from omni.kernels.cpu.narrow import HAS_BFLOAT16

Times = dict[str, dict[str, list[float]]]  # by system, then by workload

_NO_PEERS = {"omni-serve", "floor"}
_KV_CACHE_TOKENS = 10_240  # as ik_llama.cpp has


# Like against like: our settings, and the peers' weights. On integer weights the peers round activations to 8 bits,
# and none keeps its KV cache in more than 16.
PRECISIONS: dict[str, tuple[dict[str, Any], str]] = {
    "16-bit": ({"dtype": "bfloat16" if HAS_BFLOAT16 else "float32", "kv_cache_dtype": "float16"}, "F16"),
    "8-bit": ({"quantize": "int8", "int8_activations": True, "kv_cache_dtype": "float16"}, "Q8_0"),
    "4-bit": ({"quantize": "int4", "int8_activations": True, "kv_cache_dtype": "float16"}, "Q4_0"),
}


@contextlib.contextmanager
def omni_serve(model: str, settings: dict[str, Any]) -> Iterator[peers.Timer]:
    with Engine(model, device="cpu", kv_cache_tokens=_KV_CACHE_TOKENS, **settings) as engine:
        info = engine.info()
        timer = partial(time_on, engine, capture=Capture([2, info.num_layers // 2, info.num_layers - 3]))
        # The peers touch their whole KV cache as they start, and we only as it fills.
        timer([Job(random.choices(range(1000, 6000), k=512), 1) for _ in range(info.kv_cache_tokens // 512)])
        yield timer
        print(f"our server's peak memory: {peak_bytes(engine.pid) / 2**30:.2f} GB")


# Each takes the model, our settings and the peers' type of weights.
SYSTEMS: dict[str, Callable[..., Any]] = {
    "omni-serve": lambda model, settings, _: omni_serve(model, settings),
    "floor": lambda model, *_: peers.floor(model),
    "llama.cpp": lambda model, _, kind: peers.llama_cpp(gguf_file(model, kind)),
    "ik_llama.cpp": lambda model, _, kind: peers.ik_llama_cpp(gguf_file(model, kind)),
    "OpenVINO": lambda model, _, kind: peers.openvino(gguf_file(model, kind)),
    "SGLang": lambda model, *_: peers.sglang(model),
    "transformers": lambda model, *_: peers.transformers_generate(model),
    "transformers+states": lambda model, *_: peers.transformers_generate(model, states=True),
}


def _cell(seconds: list[float]) -> str:
    spread = f" ({min(seconds):.1f}-{max(seconds):.1f})" if len(seconds) > 1 else ""
    return f"{statistics.median(seconds):.2f}{spread}" if max(seconds) < math.inf else "aborts"


def print_table(times: Times) -> None:
    names = list(next(iter(times.values())))
    print("| seconds: median (range) |", " | ".join(f"`{name}`" for name in names), "|")
    print("| --- " * (len(names) + 1) + "|")
    for system, runs in times.items():
        print(f"| {system} |", " | ".join(map(_cell, runs.values())), "|")


def print_ratios(times: Times) -> None:
    """Of the medians, with the range of the rounds' own ratios."""
    ours, peers_times = times["omni-serve"], [times[each] for each in times.keys() - _NO_PEERS]

    def row(label: str, pairs: list[tuple[list[float], list[float]]]) -> None:
        cells = []
        for over, under in pairs:
            each = [a / b for a, b in zip(over, under, strict=True)]
            cells.append(f"{statistics.median(over) / statistics.median(under):.2f}x ({min(each):.2f}-{max(each):.2f})")
        print(f"| {label} |", " | ".join(cells), "|")

    if peers_times:
        fastest = {name: min((peer[name] for peer in peers_times), key=statistics.median) for name in ours}
        row("our speed over the fastest peer", [(fastest[name], ours[name]) for name in ours])
    if "floor" in times:
        row("our time over the floor", [(ours[name], times["floor"][name]) for name in ours])


def report(times: Times) -> None:
    print_table(times)
    if "omni-serve" in times:
        print_ratios(times)


def is_far_behind(times: Times, system: str, name: str) -> bool:
    """Such a peer runs only in the first round, since it would take most of the time and change no ratio."""
    firsts = {each: runs[name][0] for each, runs in times.items() if each not in _NO_PEERS}
    return system in firsts and firsts[system] > 2 * min(firsts.values())


def time_in_turn(systems: Mapping[str, Any], names: Sequence[str], rounds: int) -> Times:
    """Systems innermost, so that the machine's drift falls on all of them alike."""
    times: Times = defaultdict(lambda: defaultdict(list))
    with contextlib.ExitStack() as stack:
        timers = {system: stack.enter_context(starting) for system, starting in systems.items()}
        for timer in timers.values():
            timer([Job([1000 + index] * 16, 4) for index in range(4)])
        for index, name, (system, timer) in itertools.product(range(rounds), names, timers.items()):
            if index and is_far_behind(times, system, name):
                continue
            times[system][name].append(timer(workload(name)))
            print(f"{name:8} {system:20} {times[system][name][-1]:6.2f} s", flush=True)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS)[:5])
    parser.add_argument("--precision", choices=PRECISIONS, default="16-bit")
    parser.add_argument("--large", action="store_true", help="a model of a billion random weights")
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, help="where to keep every time, as JSON")
    arguments = parser.parse_args()
    setup = large_model() if arguments.large else DEFAULT_MODEL, *PRECISIONS[arguments.precision]
    systems = {system: SYSTEMS[system](*setup) for system in arguments.systems}
    report(times := time_in_turn(systems, arguments.workloads, arguments.rounds))
    if arguments.out:
        arguments.out.write_text(json.dumps(times, indent=1))


if __name__ == "__main__":
    main()
