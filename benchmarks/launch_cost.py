"""How much of a launch goes to computing `weights_id`. The files are in the page cache, as a launch leaves them."""

import argparse
import statistics
import time

import torch

from omni import Engine
from omni.checkpoint import Checkpoint
from omni.config import DEFAULT_MODEL
from omni.models.weights_id import WeightDigests, config_id


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[DEFAULT_MODEL])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for model in arguments.models:
        launches, digests = [], []
        for _ in range(arguments.rounds):
            start = time.perf_counter()
            with Engine(model) as engine:
                launches.append(time.perf_counter() - start)
                info = engine.info()
            checkpoint, start = Checkpoint.open(model), time.perf_counter()
            ids = WeightDigests.read(checkpoint, getattr(torch, info.dtype)).weights_id, config_id(checkpoint)
            digests.append(time.perf_counter() - start)
            assert ids == (info.weights_id, info.config_id)
        launch, digest = statistics.median(launches), statistics.median(digests)
        added = digest / (launch - digest)
        print(f"{model}: the digests take {digest:.3f} s of a {launch:.2f} s launch, and add {added:.1%}")


if __name__ == "__main__":
    main()
