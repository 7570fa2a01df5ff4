"""What one heavy HTTP request costs a neighbour that streams tokens, and what it costs the server in memory.

A case passes if the neighbour's longest gap is at most 1.5 times that beside a plain prompt of the same length, or the
request is refused within a second; and if no process grows by more than ten times the request and its reply, plus
100 MB. Peak memory is read from Linux's /proc.
"""

import base64
import json
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from io import BytesIO
from itertools import pairwise
from queue import SimpleQueue
from typing import Annotated, Any

import numpy as np
import psutil
import typer
from PIL import Image

from benchmarks.choices import refuse_unknown
from benchmarks.servers import peak_bytes, reset_peak
from omni.config import DEFAULT_MODEL, MB
from tests.servers import launch

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
VOCAB_SIZE, HIDDEN_SIZE, NUM_LAYERS = 49152, 576, 30  # of both models' decoders
KV_CACHE_TOKENS = 6144  # room for a heavy request beside all that the neighbour writes meanwhile
COMPLETIONS, CHATS = "/v1/completions", "/v1/chat/completions"
LONG_PROMPT_TOKENS = 1500
MAX_RATIO, MAX_REFUSAL_S = 1.5, 1.0
WORDS = ["one", "red", "house", "river", "walks", "under", "small", "light", "green", "stone", "seven", "cold"]

Body = dict[str, Any]
rng = np.random.default_rng()  # fresh prompts, so that no cache hits


def plain(num_tokens: int) -> Body:
    return {"prompt": rng.integers(100, VOCAB_SIZE, num_tokens).tolist(), "max_tokens": 4}


def long_prompt(scale: float) -> Body:
    return plain(round(LONG_PROMPT_TOKENS * scale))


def ablations(scale: float) -> Body:
    vectors = rng.normal(size=(64, HIDDEN_SIZE)).tolist()
    steer = [{"layer": at % NUM_LAYERS, "vector": each, "mode": "ablate"} for at, each in enumerate(vectors)]
    return long_prompt(scale) | {"steer": steer}


def logit_bias(scale: float) -> Body:
    return long_prompt(scale) | {"logit_bias": dict.fromkeys(range(VOCAB_SIZE), -1), "n": max(1, round(64 * scale))}


def lens(scale: float) -> Body:
    return long_prompt(scale) | {"capture": {"layers": "all", "lens": 5}}


def capture(scale: float) -> Body:
    return long_prompt(scale) | {"capture": {"layers": "all"}}


def prompt_logprobs(scale: float) -> Body:
    return long_prompt(scale) | {"prompt_logprobs": 1024}


def many_choices(scale: float) -> Body:
    return long_prompt(scale) | {"n": max(2, round(256 * scale))}


def chat_messages(scale: float) -> Body:
    return {"messages": [{"role": "user", "content": "a"}] * round(1_000_000 * scale), "max_tokens": 4}


def schema(scale: float, num_properties: int = 200) -> Body:
    """The time to compile it grows with the square of its properties."""
    names = [f"field_{number}" for number in rng.choice(10**9, round(num_properties * scale), replace=False)]
    properties = {name: {"type": "string", "enum": rng.choice(WORDS, 3, replace=False).tolist()} for name in names}
    described = {"type": "object", "properties": properties, "required": names, "additionalProperties": False}
    return {
        "messages": [{"role": "user", "content": " ".join(rng.choice(WORDS, round(LONG_PROMPT_TOKENS * scale)))}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "large", "schema": described}},
        "max_tokens": 4,
    }


def oversized_schema(scale: float) -> Body:
    """Beyond --max-guide-kb at any scale."""
    return schema(scale, round(30_000 / scale))


def image(scale: float) -> Body:
    """A photo of 12 megapixels, which the model reads as 13 tiles."""
    pixels = rng.integers(256, size=(round(3000 * scale), round(4000 * scale), 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := BytesIO(), "JPEG")
    part = {
        "type": "image_url",
        "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
    return {
        "messages": [{"role": "user", "content": [part, {"type": "text", "text": "What is this?"}]}],
        "media_options": {"longest_edge": max(512, round(2048 * scale))},
        "max_tokens": 4,
    }


Case = Callable[[float], Body]
CASES: dict[str, list[Case]] = {
    DEFAULT_MODEL: [
        ablations,
        logit_bias,
        lens,
        capture,
        prompt_logprobs,
        many_choices,
        chat_messages,
        schema,
        oversized_schema,
    ],
    VISION_MODEL: [image],
}
# Their first use loads a library or starts a process, which is the server's cost and not the request's.
WARMED_UP = (schema, image)


@dataclass
class Outcome:
    status: int
    reply: bytes
    seconds: float
    longest_gap_s: float
    allowance_bytes: int
    growth_bytes: dict[str, int]


class Server:
    def __init__(self, process: psutil.Process, host: str) -> None:
        self._process = process
        self._host = host

    def post(self, body: Body) -> None:
        status, reply = self._exchange(path_for(body), json.dumps(body).encode())
        assert status == 200, reply

    def measure(self, body: Body) -> Outcome:
        """While the neighbour runs, this thread only moves bytes, so it can't hold the neighbour's thread back."""
        data = json.dumps(body).encode()
        with self._neighbour() as arrivals:
            processes = [self._process, *self._process.children(recursive=True)]
            before = [reset_peak(each.pid) for each in processes]
            start = time.perf_counter()
            status, pieces = self._exchange(path_for(body), data)
            end = time.perf_counter()
            times = [start]
            while times[-1] < end:
                times.append(max(start, arrivals.get(timeout=300)))
        growth: dict[str, int] = {}
        for process, size in zip(processes, before, strict=True):
            if process.is_running():  # of several workers, the one that grew most
                growth[name_of(process)] = max(growth.get(name_of(process), 0), peak_bytes(process.pid) - size)
        reply, gap = b"".join(pieces), max(later - earlier for earlier, later in pairwise(times))
        return Outcome(status, reply, end - start, gap, 10 * (len(data) + len(reply)) + 100 * MB, growth)

    def _exchange(self, path: str, data: bytes) -> tuple[int, list[bytes]]:
        with closing(HTTPConnection(self._host)) as connection:
            connection.request("POST", path, data)
            response = connection.getresponse()
            return response.status, list(iter(lambda: response.read(MB), b""))

    @contextmanager
    def _neighbour(self) -> Iterator[SimpleQueue[float]]:
        """Yields the times at which its tokens come, once they do."""
        arrivals: SimpleQueue[float] = SimpleQueue()
        stop = threading.Event()
        body = plain(8) | {"max_tokens": None, "ignore_eos": True, "temperature": 0, "stream": True}

        def listen() -> None:
            while not stop.is_set():  # again, should it fill the context
                with closing(HTTPConnection(self._host)) as connection:
                    connection.request("POST", COMPLETIONS, json.dumps(body))
                    for line in connection.getresponse():
                        if stop.is_set():
                            break
                        if line.startswith(b'data: {"id"'):
                            arrivals.put(time.perf_counter())

        thread = threading.Thread(target=listen, daemon=True)
        thread.start()
        try:
            for _ in range(3):
                arrivals.get(timeout=300)
            yield arrivals
        finally:
            stop.set()
            thread.join()


def path_for(body: Body) -> str:
    return CHATS if "messages" in body else COMPLETIONS


def name_of(process: psutil.Process) -> str:
    command = process.cmdline()
    return command[command.index("-m") + 1] if "-m" in command else process.name()


@contextmanager
def serve(model: str) -> Iterator[Server]:
    sizes = "--kv-cache-tokens", KV_CACHE_TOKENS, "--max-model-len", KV_CACHE_TOKENS
    with launch("--model", model, "--api-key", "", "--log-interval-s", 0, *sizes) as process:
        threading.Thread(target=sys.stderr.writelines, args=(process.stderr,), daemon=True).start()
        yield Server(psutil.Process(process.pid), process.url.removeprefix("http://"))


def warm_up(server: Server, cases: list[Case], scale: float) -> None:
    """Fills the KV cache and the state cache once: their sizes are the operator's, and no request's growth."""
    length = round(1024 * scale)
    for _ in range(KV_CACHE_TOKENS // 1024):
        server.post(plain(length) | {"capture": {"layers": "all", "pool": "mean"}})
    for case in set(cases).intersection(WARMED_UP):
        server.post(case(0.01))


def run(server: Server, case: Case, scale: float) -> bool:
    heavy = server.measure(case(scale))
    reply = json.loads(heavy.reply)
    if heavy.status == 200:
        num_tokens = reply["usage"]["prompt_tokens"]
        beside = server.measure(plain(num_tokens))
        assert beside.status == 200, beside.reply
        ratio = heavy.longest_gap_s / beside.longest_gap_s
        is_fair = ratio <= MAX_RATIO
        result = f"{beside.longest_gap_s:.2f} s beside a plain prompt of {num_tokens} tokens: {ratio:.2f}x"
    else:
        is_fair = 400 <= heavy.status < 500 and heavy.seconds <= MAX_REFUSAL_S
        result = f"refused with {heavy.status} in {heavy.seconds:.2f} s: {reply['error']['message'][:100]}"
    passed = is_fair and max(heavy.growth_bytes.values()) <= heavy.allowance_bytes
    growth = ", ".join(f"{name} {size / MB:+.0f} MB" for name, size in heavy.growth_bytes.items())
    print(f"{case.__name__}: {'pass' if passed else 'FAIL'}, in {heavy.seconds:.1f} s")
    print(f"  longest gap {heavy.longest_gap_s:.2f} s; {result}")
    print(f"  peak growth, of {heavy.allowance_bytes / MB:.0f} MB allowed: {growth}", flush=True)
    return passed


NAMES = [case.__name__ for cases in CASES.values() for case in cases]


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(NAMES)}. Default: all.")] = None,
    scale: Annotated[float, typer.Option(help="Shrinks every request, for a quick trial.")] = 1.0,
) -> None:
    refuse_unknown(names, NAMES)
    passed = []
    for model, cases in CASES.items():
        if chosen := [case for case in cases if case.__name__ in (names or NAMES)]:
            with serve(model) as server:
                warm_up(server, chosen, scale)
                passed += [run(server, case, scale) for case in chosen]
    print(f"{sum(passed)} of {len(passed)} cases pass")
    sys.exit(not all(passed))
