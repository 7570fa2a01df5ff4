"""Times us and some peers in turn on the reference workloads, at like precision."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from benchmarks.peers import systems
from benchmarks.peers.gguf_files import gguf_file
from benchmarks.reporting import Table, ratio, spread
from benchmarks.timing import in_turns, prompt, time_at
from omni import Capture, Engine
from omni.cli.bench import Job, workload
from omni.kernels.cpu.narrow import HAS_BFLOAT16

Times = dict[str, dict[str, np.ndarray]]  # by workload, and then by system

OURS = "omni-serve"
_KV_CACHE_TOKENS = 10_240  # as ik_llama.cpp has
_SLOW_SECONDS = 10  # one stall of the machine can make a shorter run take several times as long

# Like against like: our settings, and the peers' weights. On integer weights the peers round activations to 8 bits,
# and none keeps its KV cache in more than 16.
PRECISIONS: dict[int, tuple[dict[str, Any], str]] = {
    16: ({"dtype": "bfloat16" if HAS_BFLOAT16 else "float32", "kv_cache_dtype": "float16"}, "F16"),
    8: ({"quantize": "int8", "int8_activations": True, "kv_cache_dtype": "float16"}, "Q8_0"),
    4: ({"quantize": "int4", "int8_activations": True, "kv_cache_dtype": "float16"}, "Q4_0"),
}
PEERS: dict[str, Callable[..., AbstractContextManager[systems.Timer]]] = {
    "llama.cpp": systems.llama_cpp,
    "ik_llama.cpp": systems.ik_llama_cpp,
    "OpenVINO": systems.openvino,
}


@contextlib.contextmanager
def omni_serve(model: str, bits: int, **settings: Any) -> Iterator[systems.Timer]:
    with Engine(model, device="cpu", kv_cache_tokens=_KV_CACHE_TOKENS, **PRECISIONS[bits][0], **settings) as engine:
        num_layers = engine.info().num_layers
        timer = partial(time_at, engine.address, capture=Capture([2, num_layers // 2, num_layers - 3]))
        # The peers touch their whole KV cache as they start, and we only as it fills.
        timer([Job(prompt(512), 1) for _ in range(_KV_CACHE_TOKENS // 512)])
        yield timer


def with_peers(model: str, bits: int, names: Sequence[str]) -> dict[str, Any]:
    gguf = gguf_file(model, PRECISIONS[bits][1])
    return {OURS: omni_serve(model, bits)} | {name: PEERS[name](gguf) for name in names}


def race(starting: Mapping[str, AbstractContextManager[systems.Timer]], names: Sequence[str], rounds: int) -> Times:
    """A slow peer that takes over twice the fastest peer's time runs once, since it would change no ratio."""

    def on(name: str) -> dict[str, np.ndarray]:
        ways = {system: lambda timer=timer: timer(workload(name)) for system, timer in timers.items()}
        first = in_turns(ways, 1, warm_up=False)
        limit = max(_SLOW_SECONDS, 2 * min(own[0] for system, own in first.items() if system != OURS))
        close = {system: ways[system] for system, own in first.items() if system == OURS or own[0] <= limit}
        later = in_turns(dict(reversed(close.items())), rounds - 1, warm_up=False)
        return {system: np.append(own, later.get(system, [])) for system, own in first.items()}

    with contextlib.ExitStack() as stack:
        timers = {system: stack.enter_context(each) for system, each in starting.items()}
        for timer in timers.values():
            timer([Job(prompt(16), 4) for _ in range(4)])
        return {name: on(name) for name in names}


def lead(times: Mapping[str, np.ndarray]) -> str:
    """Our speed over the fastest peer's."""
    return ratio(min((own for system, own in times.items() if system != OURS), key=np.median), times[OURS])


def tabulate(name: str, corner: str, times: Times) -> Table:
    rows = [[system, *(spread(own[system]) for own in times.values())] for system in next(iter(times.values()))]
    rows.append(["our speed over the fastest peer", *map(lead, times.values())])
    return Table(name, [corner, *(f"`{each}`" for each in times)], rows)
