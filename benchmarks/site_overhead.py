"""What three sites and one monitor cost on `uniform`, as a mean of ratios, each within one turn."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.ours import time_on
from omni import Capture, Engine
from omni.cli.bench import Job, workload

THREE_SITES = Capture(["z.2", "mlp_act.15", "attn_out.27"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder, Engine(device="cpu") as plain:
        probe = Path(folder, "probe.safetensors")  # it scores every row, and flags none
        save_file({"weight": np.zeros(plain.info().hidden_size, np.float32), "bias": np.array(-9.0)}, probe)
        with Engine(device="cpu", monitors=[{"name": "never", "layer": 22, "probe": probe}]) as monitored:
            variants = (plain, None), (plain, THREE_SITES), (monitored, None)
            for engine, capture in variants:
                time_on(engine, [Job([5] * 20, 3)] * 2, capture)
            seconds = np.empty((rounds, len(variants)))
            for turn in range(rounds):
                for index in np.roll(range(len(variants)), turn):
                    seconds[turn, index] = time_on(variants[index][0], workload("uniform"), variants[index][1])
    for name, logs in zip(("three sites", "one monitor"), np.log(seconds[:, 1:] / seconds[:, :1]).T, strict=True):
        print(f"{name}: {np.expm1(logs.mean()):+.1%} (standard error {logs.std(ddof=1) / np.sqrt(rounds):.1%})")


if __name__ == "__main__":
    main()
