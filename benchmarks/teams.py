"""What sharing a server gives and costs: a newcomer's first token, weights, many keys, and traces."""

import argparse
import contextlib
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np

from omni import Client, Engine
from omni.config import DEFAULT_MODEL
from scheduling.batch import StepResult
from scheduling.core.running import SchedulerConfig
from scheduling.core.scheduler import Scheduler
from scheduling.delivery.outbox import Channel, Outbox
from scheduling.delivery.reader import Reader, RowFormat
from scheduling.request import RequestState
from scheduling.splitter import OutputSplitter
from scheduling.tenants import Tenant
from tests.servers import wait_until, wait_until_idle
from tests.teams.support import Keys, key_of

NUM_WAITING = 1000


def prompt(length: int) -> list[int]:
    return random.choices(range(100, 250), k=length)


@contextlib.contextmanager
def flooding(engine: Engine, name: str, count: int, least: int, most: int) -> Iterator[Client]:
    with Client(engine.address, api_key=key_of(name)) as client:
        lengths = [random.randint(least, most) for _ in range(count)]
        streams = [client.stream(prompt(16), max_tokens=length, ignore_eos=True) for length in lengths]
        yield client
        del streams  # which aborts them


def first_token(engine: Engine, rounds: int) -> None:
    """Of a prompt of 32 tokens, once the other key's batch only decodes."""
    num_slots, times = engine.info().max_num_seqs, dict[int, list[float]]()
    with Client(engine.address, api_key=key_of("bob")) as newcomer:
        for num_waiting in [0, NUM_WAITING] * rounds:
            before = engine.stats().generated_tokens
            with flooding(engine, "alice", num_slots + num_waiting, 400, 500):
                wait_until(lambda before=before: engine.stats().generated_tokens - before > 12 * num_slots, 120)
                wait_until(lambda: engine.stats().running == num_slots, 120)
                for _ in range(3):
                    time.sleep(random.uniform(0.5, 1))
                    start = time.perf_counter()
                    newcomer.generate(prompt(32), max_tokens=1)
                    times.setdefault(num_waiting, []).append(time.perf_counter() - start)
            wait_until_idle(engine)
    full, flooded = map(statistics.median, times.values())
    print(f"first token: {full:.3f} s beside a full batch, {flooded:.3f} s beside 1,000 more, {flooded / full:.2f}x")


def weights(engine: Engine, seconds: float) -> None:
    """A reply counts once it has ended, so the window must be many replies long."""
    with flooding(engine, "alice", 2000, 16, 48) as light, flooding(engine, "heavy", 4000, 16, 48) as heavy:
        time.sleep(seconds / 6)
        before = [each.stats().generated_tokens for each in (light, heavy)]
        time.sleep(seconds)
        gained = np.subtract([each.stats().generated_tokens for each in (light, heavy)], before)
        assert min(light.stats().running, heavy.stats().running) > engine.info().max_num_seqs, "one ran dry"
    print(f"weights 1 and 3: {gained[0]} and {gained[1]} tokens in {seconds:g} s, {gained[1] / gained[0]:.2f}")
    wait_until_idle(engine)


def step_ms(num_keys: int) -> float:
    """The scheduler and the splitter alone, with 256 requests running and 4,000 waiting."""
    outbox, rng = Outbox(1 << 30, 1 << 40), random.Random(0)
    config = SchedulerConfig(max_num_seqs=256, max_num_batched_tokens=512, num_blocks=10_000, block_size=16)
    scheduler, channel = Scheduler(config, outbox.credit), Channel(outbox, outbox.new_share())
    splitter, seconds = OutputSplitter(scheduler.table), []
    for _ in range(600):
        while len(scheduler.table) < 4256:
            own = prompt(8), rng.randint(20, 200), [Reader(channel, RowFormat(), ())]
            scheduler.add(RequestState("", *own, tenant=Tenant(str(rng.randrange(num_keys)))))
        start = time.perf_counter()
        step = scheduler.next_step()
        assert step is not None
        result = StepResult([1] * int(step.plan.batch.samples.sum()))
        splitter.split(step.requests, step.claims, result)
        scheduler.complete(step, result)
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.mean(seconds[200:])


def many_keys(rounds: int) -> None:
    counts = 1, 2, 10, 100, 1000
    times = np.median([[step_ms(count) for count in counts] for _ in range(rounds)], axis=0)
    print("a step: " + ", ".join(f"{ms:.2f} ms with {count} keys" for count, ms in zip(counts, times, strict=True)))


class _Sink(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response_only(200)
        self.end_headers()


def records(rounds: int, folder: Path) -> None:
    """Requests of one token on the fake backend, where there is nothing else to pay for."""
    sink = ThreadingHTTPServer(("127.0.0.1", 0), _Sink)
    threading.Thread(target=sink.serve_forever, daemon=True).start()
    cases: dict[str, dict[str, Any]] = {
        "neither": {},
        "the access log": {"access_log": str(folder / "access.jsonl")},
        "traces": {"otlp_traces_endpoint": f"http://127.0.0.1:{sink.server_port}"},
    }
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(Engine("fake", backend="fake", **settings)) for settings in cases.values()]

        def request_us(engine: Engine) -> float:
            time.sleep(0.5)
            start = time.perf_counter()
            count = sum(1 for _ in engine.map(["Hi"] * 3000, max_tokens=1))
            return 1e6 * (time.perf_counter() - start) / count

        times = np.median([[request_us(engine) for engine in engines] for _ in range(rounds)], axis=0)
    print("a request: " + ", ".join(f"{us:.0f} us with {name}" for name, us in zip(cases, times, strict=True)))


def main() -> None:
    parts = ["first_token", "weights", "many_keys", "records"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--backend", default="native")
    parser.add_argument("--max-num-seqs", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=30, help="Over which the weights are measured.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if {"first_token", "weights"} & set(arguments.only):
            settings = {
                "backend": arguments.backend,
                "max_num_seqs": arguments.max_num_seqs,
                "kv_cache_tokens": 140_000,
            }
            with Engine(arguments.model, **settings, **Keys(Path(folder), heavy={"weight": 3}).settings) as engine:
                if "first_token" in arguments.only:
                    first_token(engine, arguments.rounds)
                if "weights" in arguments.only:
                    weights(engine, arguments.seconds)
        if "many_keys" in arguments.only:
            many_keys(arguments.rounds)
        if "records" in arguments.only:
            records(arguments.rounds, Path(folder))


if __name__ == "__main__":
    main()
