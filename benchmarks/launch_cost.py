"""How long a launch takes once an earlier one has run, and its peak memory. The files are in the page cache."""

import argparse
import json
import statistics
import time

from benchmarks.ours import peak_bytes
from omni import Engine
from omni.config import DEFAULT_MODEL, MB


def resident_weight_bytes(model: str, settings: dict[str, object]) -> int:
    from omni.backends.native import open_model
    from omni.config import ServerConfig

    return open_model(ServerConfig.from_options({"model": model, **settings}))[2].weights.nbytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[DEFAULT_MODEL, "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"])
    parser.add_argument("--settings", type=json.loads, default={}, help='as JSON, such as {"quantize": "int4"}')
    parser.add_argument("--rounds", type=int, default=3, help="after the first launch")
    arguments = parser.parse_args()
    for model in arguments.models:
        seconds, peaks = [], []
        for _ in range(1 + arguments.rounds):
            start = time.perf_counter()
            with Engine(model, **arguments.settings) as engine:
                seconds.append(time.perf_counter() - start)
                peaks.append(peak_bytes(engine.pid) / MB)
        weights, (first, *later) = resident_weight_bytes(model, arguments.settings) / MB, seconds
        times = f"{first:.1f} s at first, and then {statistics.median(later):.1f} s ({min(later):.1f}-{max(later):.1f})"
        memory = f"{peaks[0]:.0f} MB at first, and then {max(peaks[1:]):.0f} MB, for {weights:.0f} MB of weights"
        print(f"{model}: ready in {times}. The peak is {memory}", flush=True)


if __name__ == "__main__":
    main()
