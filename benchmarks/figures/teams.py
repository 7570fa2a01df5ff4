"""What sharing a server gives and costs: a newcomer's first token, weights, many keys, and traces."""

import contextlib
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.reporting import Table, cost, spread
from benchmarks.servers import Bench
from benchmarks.timing import in_turns, prompt, seconds
from omni import Client, Engine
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

NUM_SLOTS, NUM_WAITING, WINDOW_SECONDS = 32, 1000, 30


@contextlib.contextmanager
def flooding(engine: Engine, name: str, count: int, least: int, most: int) -> Iterator[Client]:
    with Client(engine.address, api_key=key_of(name)) as client:
        lengths = [random.randint(least, most) for _ in range(count)]
        streams = [client.stream(prompt(16), max_tokens=length, ignore_eos=True) for length in lengths]
        yield client
        del streams  # which aborts them


def first_token_ms(engine: Engine, count: int) -> np.ndarray:
    """Of a prompt of 32 tokens, once the other key's batch only decodes."""
    times = []
    with (
        Client(engine.address, api_key=key_of("bob")) as newcomer,
        flooding(engine, "alice", NUM_SLOTS + NUM_WAITING, 400, 500),
    ):
        wait_until(lambda: engine.stats().generated_tokens > 12 * NUM_SLOTS, 120)
        for _ in range(count):
            time.sleep(random.uniform(0.5, 1))
            times.append(1000 * seconds(newcomer.generate, prompt(32), max_tokens=1))
    wait_until_idle(engine)
    return np.array(times)


def share_of_tokens(engine: Engine) -> float:
    """A reply counts once it has ended, so the window must be many replies long."""
    with flooding(engine, "alice", 2000, 16, 48) as light, flooding(engine, "heavy", 4000, 16, 48) as heavy:
        time.sleep(WINDOW_SECONDS / 6)
        before = [each.stats().generated_tokens for each in (light, heavy)]
        time.sleep(WINDOW_SECONDS)
        gained = np.subtract([each.stats().generated_tokens for each in (light, heavy)], before)
        assert min(light.stats().running, heavy.stats().running) > NUM_SLOTS, "one ran dry"
    return gained[1] / gained[0]


def step_ms(num_keys: int) -> float:
    """The scheduler and the splitter alone, with 256 requests running and 4,000 waiting."""
    outbox, rng = Outbox(1 << 30, 1 << 40), random.Random(0)
    config = SchedulerConfig(max_num_seqs=256, max_num_batched_tokens=512, num_blocks=10_000, block_size=16)
    scheduler, channel = Scheduler(config, outbox.credit), Channel(outbox, outbox.new_share())
    splitter, times = OutputSplitter(scheduler.table), []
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
        times.append(time.perf_counter() - start)
    return 1000 * statistics.mean(times[200:])


class _Sink(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response_only(200)
        self.end_headers()


def records(rounds: int, folder: Path) -> Iterator[list[str]]:
    """Requests of one token on the fake backend, where there is nothing else to pay for."""

    def request_us(engine: Engine) -> float:
        return 1e6 * seconds(list, engine.map(["Hi"] * 200, max_tokens=1)) / 200

    with contextlib.ExitStack() as stack:
        sink = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Sink))
        threading.Thread(target=sink.serve_forever).start()
        stack.callback(sink.shutdown)
        cases: dict[str, dict[str, Any]] = {
            "What the access log adds to that": {"access_log": str(folder / "access.jsonl")},
            "What traces add to that": {"otlp_traces_endpoint": f"http://127.0.0.1:{sink.server_port}"},
        }
        plain = stack.enter_context(Engine("fake", backend="fake"))
        yield [
            "A request of one token on the fake backend",
            spread(np.array([request_us(plain) for _ in range(9)]), " µs"),
        ]
        for label, settings in cases.items():  # apart, since traces are sent during others' turns
            with Engine("fake", backend="fake", **settings) as engine:
                yield [
                    label,
                    cost(*in_turns({each: partial(request_us, each) for each in (engine, plain)}, rounds).values()),
                ]


def measure(bench: Bench) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as folder:
        keys = Keys(Path(folder), heavy={"weight": 3})
        with Engine(device="cpu", max_num_seqs=NUM_SLOTS, kv_cache_tokens=20_000, **keys.settings) as engine:
            first, share = first_token_ms(engine, 3 * bench.rounds), share_of_tokens(engine)
        steps = np.array([step_ms(1000) for _ in range(bench.rounds)])
        rows = [
            [
                "A second key's first token, while the first has 32 requests running and 1,000 waiting",
                spread(first, " ms"),
            ],
            [f"Tokens of two busy keys of weights 3 and 1 over {WINDOW_SECONDS} s, as a ratio", f"{share:.2f}"],
            [
                "Scheduling and splitting a step of 256 requests, with 4,000 waiting and 1,000 keys",
                spread(steps, " ms"),
            ],
            *records(40 * bench.rounds, Path(folder)),
        ]
    yield Table("teams", ["measure", "result"], rows)
