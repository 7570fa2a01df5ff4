"""Gradients from the server, against transformers' autograd, TransformerLens and nnsight.

Each gives the states and the gradients that enter every block, for a difference of two logits at the last position. The
others get one batch, frozen weights, fused attention where they have it, and only the last position's logits. Each runs
in a process of its own, whose peak memory is read from Linux's /proc. Ours is the sum of the client's and the server's.
"""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import psutil

from benchmarks.reporting import Table, quiet_transformers, spread
from benchmarks.servers import Bench, peak_bytes, reset_peak
from benchmarks.timing import in_turns
from omni import Capture, Client, Engine, Program
from omni.config import DEFAULT_MODEL, MB

TIMED_SHAPE, LARGE_SHAPE = (16, 128), (4, 1024)  # prompts and tokens
ANSWER, RIVAL = 1000, 2000

# From `[prompts, tokens]` to the dot product of each state and its gradient, as `[blocks, prompts, tokens]`.
Attribute = Callable[[np.ndarray], np.ndarray]


def asking(client: Client) -> dict[str, Any]:
    def difference(sites: Any) -> None:
        sites["metric"] = sites["logits"][:, ANSWER] - sites["logits"][:, RIVAL]

    capture = Capture(range(client.info().num_layers), gradient_of="metric")
    return {"program": Program(difference, "last_prompt"), "capture": capture}


@contextmanager
def omni_serve(name: str) -> Iterator[Attribute]:
    with Engine(name, device="cpu") as engine:

        def attribute(prompts: np.ndarray) -> np.ndarray:
            results = engine.map(prompts.tolist(), max_tokens=0, **asking(engine))
            by_prompt = [[(rows * each.gradients[at]).sum(1) for at, rows in each.hidden.items()] for each in results]
            return np.swapaxes(by_prompt, 0, 1)

        yield attribute


def _frozen(name: str) -> tuple[Any, str]:
    """The model, and the path of its blocks."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    model.enable_input_require_grads()
    return model, next(path for path, each in model.named_modules() if isinstance(each, torch.nn.ModuleList))


def _difference(logits: Any) -> Any:
    return (logits[:, -1, ANSWER] - logits[:, -1, RIVAL]).sum()


def _products(states: Any, gradients: Any) -> np.ndarray:
    return np.array([(rows.detach() * own).sum(-1).numpy() for rows, own in zip(states, gradients, strict=True)])


@contextmanager
def transformers(name: str) -> Iterator[Attribute]:
    import torch

    model, _ = _frozen(name)

    def attribute(prompts: np.ndarray) -> np.ndarray:
        output = model(torch.from_numpy(prompts), use_cache=False, logits_to_keep=1, output_hidden_states=True)
        states = output.hidden_states[:-1]
        return _products(states, torch.autograd.grad(_difference(output.logits), states))

    yield attribute


@contextmanager
def transformer_lens(name: str) -> Iterator[Attribute]:
    import torch
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32).requires_grad_(False)
    states: list[Any] = []

    def keep(rows: Any, hook: Any) -> Any:
        states.append(rows.requires_grad_())
        return rows

    def attribute(prompts: np.ndarray) -> np.ndarray:
        hooks = [(f"blocks.{block}.hook_in", keep) for block in range(model.cfg.n_layers)]
        logits = model.run_with_hooks(torch.from_numpy(prompts), fwd_hooks=hooks, logits_to_keep=1, use_cache=False)
        products = _products(states, torch.autograd.grad(_difference(logits), states))
        states.clear()
        return products

    yield attribute


@contextmanager
def nnsight(name: str) -> Iterator[Attribute]:
    import torch
    from nnsight import NNsight

    frozen, path = _frozen(name)
    model = NNsight(frozen)
    blocks = model.get(path)

    def attribute(prompts: np.ndarray) -> np.ndarray:
        states, gradients = [], []
        with model.trace(torch.from_numpy(prompts), use_cache=False, logits_to_keep=1):
            for block in blocks:
                states.append(block.input)
            with _difference(model.lm_head.output).backward():
                for rows in reversed(states):
                    gradients.insert(0, rows.grad)
        return _products(states, gradients)

    yield attribute


SYSTEMS = {
    "omni-serve": omni_serve,
    "transformers' autograd": transformers,
    "TransformerLens": transformer_lens,
    "nnsight": nnsight,
}
_open = ExitStack()
_attribute: Attribute


def _start(system: str) -> None:
    global _attribute
    quiet_transformers()
    _attribute = _open.enter_context(SYSTEMS[system](DEFAULT_MODEL))
    _attribute(np.ones((2, 8), np.int64))


def _run(prompts: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Its result, its seconds, and its peak MB of memory."""
    pids = [each.pid for each in (psutil.Process(), *psutil.Process().children(recursive=True))]
    for pid in pids:
        reset_peak(pid)
    start, products = time.perf_counter(), _attribute(prompts)
    return products, time.perf_counter() - start, sum(map(peak_bytes, pids)) / MB


def _stop() -> None:
    _open.close()


def measure(bench: Bench) -> Iterator[Table]:
    results: dict[str, list[np.ndarray]] = {system: [] for system in SYSTEMS}

    def run(system: str, shape: tuple[int, int]) -> list[float]:
        """Each system gets the same prompts, and new ones each round, so that no cache helps."""
        prompts = np.random.default_rng(len(results[system])).integers(100, 40_000, shape)
        products, *figures = workers[system].submit(_run, prompts).result()
        results[system].append(products)
        return figures

    def stop(system: str) -> None:
        workers[system].submit(_stop).result()
        workers.pop(system).shutdown()

    workers = {system: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for system in SYSTEMS}
    rows = []
    try:
        for system, worker in workers.items():
            worker.submit(_start, system).result()
        times = in_turns({each: partial(run, each, TIMED_SHAPE) for each in SYSTEMS}, bench.rounds, warm_up=False)
        for system, own in times.items():
            rows.append([system, spread(own[:, 0], " s"), f"{run(system, LARGE_SHAPE)[1]:,.0f} MB"])
            stop(system)  # each keeps gigabytes
    finally:
        for system in list(workers):
            stop(system)
    for ours, *others in zip(*results.values(), strict=True):
        assert all(np.linalg.norm(each - ours) <= 1e-3 * np.linalg.norm(ours) for each in others)
    yield Table("gradients", ["system", "16 prompts of 128 tokens", "peak memory, for 4 prompts of 1,024"], rows)
