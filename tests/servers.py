"""Real servers for tests: in this process, where torch is already loaded, or launched as a user would."""

import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import psutil

from omni import Client
from omni.backends.interface import BackendContext
from omni.config import PRIVATE, ServerConfig
from omni.server.model_server import ModelServer
from scheduling.delivery.outbox import Outbox

ROOT = Path(__file__).parent.parent
ANY_PORT = "tcp://127.0.0.1:*"


def context_for(config, publish=print, total_bytes=1 << 30):
    """For a backend without a server."""
    return BackendContext(config, Outbox(total_bytes, total_bytes), publish, lambda: None)


@contextmanager
def serve_in_thread(**options):
    """Yields a client, with the server's `address`."""
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with mock.patch("omni.server.model_server.collect_garbage_rarely", nullcontext):  # `conftest.py` tunes this process
        server = ModelServer(ServerConfig.from_options({"zmq": PRIVATE, "drain_s": 0} | options))
    with server:
        signal.signal(signal.SIGTERM, on_sigterm)

        def run():
            with server:  # so that a fault reaches the clients at once
                server.run()

        thread = threading.Thread(target=run)
        thread.start()
        try:
            with Client(server.local_address, api_key=options.get("api_key")) as client:
                client.address = server.address
                yield client
        finally:
            server.drain()
            thread.join()


@contextmanager
def launch(*flags):
    """Yields the process of `python launch.py`, with the `address` that it reported."""
    defaults = [each for pair in (("--zmq", ANY_PORT), ("--port", "0")) if pair[0] not in flags for each in pair]
    command = [sys.executable, ROOT / "launch.py", *defaults, *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = []
            for line in process.stderr:
                log.append(line)
                if "ready:" in line:
                    break
            assert "ready:" in log[-1], "".join(log)
            process.address = re.search(r"(tcp|ipc)://[^\s,]+", log[-1]).group()
            process.url = next(iter(re.findall(r"http://[^\s,]+", log[-1])), None)
            process.children = psutil.Process(process.pid).children(recursive=True)
            yield process
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(20)
            finally:
                process.kill()


def map_until_preempted(client, items, **options):
    """The results of the last of a few tries, since whether requests crowd each other depends on when each arrives."""
    before = client.stats().preemptions
    for _ in range(5):
        results = list(client.map(items, **options))
        if client.stats().preemptions > before:
            break
    return results


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"not true after {seconds} s"
        time.sleep(0.02)


def wait_until_idle(client):
    """Every slot, block and buffer is back."""

    def is_idle():
        stats = client.stats()
        held = stats.kv_tokens_used, stats.buffered_bytes, stats.gradient_bytes
        return not any((stats.running, stats.waiting, stats.parked, *held))

    wait_until(is_idle)
