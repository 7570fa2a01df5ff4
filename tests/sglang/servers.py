"""Real `omni serve` processes, and what the tests of both backends check about them."""

import random
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psutil

from tests.forking import forking, spawning
from tests.servers import serve_in_thread, wait_until
from tests.tiny_models import assert_rows_match

LAYERS = [0, 1, 3, 4, "final"]  # of the tiny model's 0 to 4; SGLang is launched without 2
KV_TOKENS = 512
BUFFERED_MB = 2
SMALL_BUDGETS = [
    *("--max-num-batched-tokens", 32),
    *("--kv-cache-tokens", KV_TOKENS),
    *("--max-num-seqs", 8),
    *("--max-buffered-mb", BUFFERED_MB),
]
_START_SECONDS = 280


class Served:
    def __init__(self, model, log, *flags):
        self._log = log
        common = ["--model", model, "--served-model-name", "tiny", "--device", "cpu", "--zmq", "tcp://127.0.0.1:*"]
        with log.open("w") as output:
            command = [sys.executable, "-m", "omni", "serve", *map(str, [*common, *flags])]
            self.process = subprocess.Popen(command, stdout=output, stderr=output)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(20)
        finally:
            self.process.kill()

    @property
    def log(self):
        return self._log.read_text()

    def wait_for_line(self, pattern):
        wait_until(lambda: re.search(pattern, self.log) or self.process.poll() is not None, _START_SECONDS)
        assert self.process.poll() is None, self.log
        return re.search(pattern, self.log)

    def wait_ready(self):
        self.address, self.url = self.wait_for_line(r"ready: .* at (\S+)(?: and (\S+))?\n").groups()
        return self

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def schedulers(self):
        return [each for each in self.descendants() if "sglang::scheduler" in " ".join(each.cmdline())]


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def prompt_of(length, seed):
    return random.Random(seed).choices(range(256), k=length)


def assert_states(result, reference, positions):
    """Exactly these positions came, in order, and every layer's rows are transformers'."""
    positions = list(positions)
    assert result.positions.tolist() == positions
    expected = reference.states(result.prompt_token_ids + result.token_ids)
    assert result.hidden
    for layer, rows in result.hidden.items():
        assert_rows_match(rows, expected[layer][positions])


@contextmanager
def serve_on_sglang(prepare=None, **options):
    """As `serve_in_thread`, with every site that the model has."""
    settings = {"backend": "sglang", "device": "cpu", "capture_layers": ["verified"], "max_num_seqs": 8} | options
    with ExitStack() as stack:
        # The forks are of a process that is set up for a CPU.
        with forking("tests.sglang.preloaded", prepare) if settings["device"] == "cpu" else spawning():
            client = stack.enter_context(serve_in_thread(**settings))
        yield client
