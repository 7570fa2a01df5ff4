"""How the server behaves beyond the reference workloads. Each measure alternates its variants, round by round."""

import argparse
import random
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from benchmarks.ours import THREE_LAYERS, time_on
from omni import Capture, Client, Engine
from omni.cli.bench import Job, workload
from omni.config import DEFAULT_MODEL


def prompt(length: int) -> list[int]:
    return random.choices(range(1000, 6000), k=length)


def medians(rounds: int, *variants: Callable[[], float]) -> list[float]:
    times = [[variant() for variant in variants] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def capture_cost(engine: Engine, rounds: int) -> None:
    """The cost is smaller than the noise of one run, so it is a mean of many ratios, each within one turn."""
    captures = None, THREE_LAYERS, Capture("all")
    for name, num_turns in ("uniform", 3 * rounds), ("single", 8 * rounds):
        seconds = np.empty((num_turns, len(captures)))
        for turn in range(num_turns):
            for index in np.roll(range(len(captures)), turn):
                seconds[turn, index] = time_on(engine, workload(name), captures[index])
        three, every = (
            f"{np.expm1(logs.mean()):+.1%} (standard error {logs.std(ddof=1) / np.sqrt(num_turns):.1%})"
            for logs in np.log(seconds[:, 1:] / seconds[:, :1]).T
        )
        print(f"{name}, {num_turns} turns: 3 layers cost {three}, and all {every}")


def stalled_reader(engine: Engine, rounds: int) -> None:
    def beside_a_stalled_reader() -> float:
        with Client(engine.address) as slow, slow.stream(prompt(2000), capture=Capture("all")):
            while not engine.stats().parked:
                time.sleep(0.05)
            return time_on(engine, workload("prefix"))

    alone, beside = medians(rounds, lambda: time_on(engine, workload("prefix")), beside_a_stalled_reader)
    print(f"beside a stalled reader, others keep {alone / beside:.0%} of their speed")


def token_gap(engine: Engine, rounds: int) -> None:
    def gap_and_wait() -> tuple[float, float]:
        arrivals: list[float] = []
        stream = engine.stream(prompt(16), max_tokens=4000, ignore_eos=True, capture=THREE_LAYERS)
        next(stream)
        reader = threading.Thread(target=lambda: arrivals.extend(time.perf_counter() for _ in stream))
        reader.start()
        time.sleep(0.2)
        start = time.perf_counter()
        engine.generate(prompt(2000), max_tokens=1, capture=THREE_LAYERS)
        wait = time.perf_counter() - start
        stream.abort()
        reader.join()
        return max(later - earlier for earlier, later in pairwise(arrivals)), wait

    gap, wait = (statistics.median(each) for each in zip(*(gap_and_wait() for _ in range(rounds)), strict=True))
    print(f"a 2,000-token prompt takes {wait:.2f} s; another stream's longest gap is {gap:.2f} s, 1/{wait / gap:.1f}")


def long_prompt(engine: Engine, rounds: int) -> None:
    from benchmarks.peers import transformers_generate

    with transformers_generate(DEFAULT_MODEL) as peer:
        ours, theirs = medians(
            rounds, lambda: time_on(engine, [Job(prompt(4096), 1)]), lambda: peer([Job(prompt(4096), 1)])
        )
    print(f"a 4,096-token prompt: {ours:.2f} s; transformers {theirs:.2f} s")


def many_requests(engine: Engine, rounds: int) -> None:
    def ms_per_token(count: int) -> float:
        return 1000 * time_on(engine, [Job(prompt(16), 16) for _ in range(count)]) / (count * 16)

    few, many = medians(rounds, lambda: ms_per_token(32), lambda: ms_per_token(320))
    print(f"16 tokens in and out: {few:.2f} ms a token at 32 requests, {many:.2f} at 320")


def start_up(_: Engine, rounds: int) -> None:
    def seconds_to_ready() -> float:
        start = time.perf_counter()
        command = [sys.executable, "-m", "omni", "serve", "--zmq", "tcp://127.0.0.1:*", "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            next(line for line in server.stderr or () if "ready:" in line)
            seconds = time.perf_counter() - start
            server.terminate()
        return seconds

    print(f"launch to ready: {medians(rounds, seconds_to_ready)[0]:.1f} s")


MEASURES = {
    each.__name__: each for each in (capture_cost, stalled_reader, token_gap, long_prompt, many_requests, start_up)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with Engine(device="cpu") as engine:
        time_on(engine, [Job(prompt(16), 4) for _ in range(4)])
        for name in arguments.only:
            MEASURES[name](engine, arguments.rounds)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
