"""The workloads of `compare`, on this checkout and on another one in turn, to show what a change did to our speed."""

import argparse
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.compare import NAMES, PRECISIONS

# Run in each checkout, so it uses only names that every release's `compare` has.
WORKER = """
import sys
from benchmarks.compare import DEFAULT_MODEL, PRECISIONS, SYSTEMS, workload
with SYSTEMS["omni-serve"](DEFAULT_MODEL, *PRECISIONS[sys.argv[1]]) as timer:
    timer(workload("single"))
    print(flush=True)
    for name in sys.stdin:
        print(timer(workload(name.strip())), flush=True)
"""


def seconds(worker: subprocess.Popen[str], name: str) -> float:
    assert worker.stdin is not None and worker.stdout is not None
    print(name, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="another checkout of this project")
    parser.add_argument("--precision", choices=PRECISIONS, default="16-bit")
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        workers = []
        for tree in Path(__file__).parent.parent, arguments.other.resolve():
            command, env = [sys.executable, "-c", WORKER, arguments.precision], os.environ | {"PYTHONPATH": str(tree)}
            worker = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=tree, env=env
            )
            workers.append(stack.enter_context(worker))
            assert worker.stdout is not None
            worker.stdout.readline()
        for name in arguments.workloads:
            times = np.zeros((arguments.rounds, 2))
            for index, row in enumerate(times):
                for side in (0, 1) if index % 2 else (1, 0):  # so that neither always goes first
                    row[side] = seconds(workers[side], name)
            (ours, theirs), ratios = np.median(times, axis=0), times[:, 0] / times[:, 1]
            spread = f"{np.median(ratios):.2f} ({ratios.min():.2f}-{ratios.max():.2f})"
            print(f"{name:8} {ours:6.2f} s against {theirs:6.2f} s: {spread} of the other's time", flush=True)
        for worker in workers:
            worker.communicate()


if __name__ == "__main__":
    main()
