"""Gradients from the server, against transformers' autograd, TransformerLens and nnsight; and what they cost others.

Each gives the states and the gradients that enter every block, for a difference of two logits at the last position. The
others get one batch, frozen weights, fused attention where they have it, and only the last position's logits. Each runs
in a process of its own, whose peak memory is read from Linux's /proc. Ours is the sum of the client's and the server's.
"""

import argparse
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import psutil

from benchmarks.neighbours import peak, reset_peak
from omni import Capture, Client, Engine, Program
from omni.config import DEFAULT_MODEL, MB

MODELS = {"gpt2": "openai-community/gpt2", "smollm2": DEFAULT_MODEL}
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


OURS = "omni-serve"
PEERS = {"transformers": transformers, "TransformerLens": transformer_lens, "nnsight": nnsight}
SYSTEMS = {OURS: omni_serve, **PEERS}
_open = ExitStack()
_attribute: Attribute


def _start(system: str, name: str) -> None:
    global _attribute
    _attribute = _open.enter_context(SYSTEMS[system](name))
    _attribute(np.ones((2, 8), np.int64))


def _run(prompts: np.ndarray) -> tuple[np.ndarray, float, float, float]:
    """Its result, its seconds, and its MB of memory: at the peak, and before it began."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    before, start = sum(map(reset_peak, processes)), time.perf_counter()
    products = _attribute(prompts)
    return products, time.perf_counter() - start, sum(map(peak, processes)) / MB, before / MB


def _stop() -> None:
    _open.close()


def compare(name: str, systems: list[str], shape: tuple[int, int], rounds: int) -> None:
    """In turns, on new prompts each round, so that no cache helps."""
    measured: dict[str, list[Any]] = {system: [] for system in systems}
    with ExitStack() as stack:
        workers = {}
        for system in systems:
            workers[system] = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            workers[system].submit(_start, system, name).result()
            stack.callback(workers[system].submit, _stop)
        for seed in range(rounds):
            prompts, first = np.random.default_rng(seed).integers(100, 40_000, shape), None
            for system, worker in workers.items():
                products, *figures = worker.submit(_run, prompts).result()
                first = products if first is None else first
                assert np.linalg.norm(products - first) <= 1e-3 * np.linalg.norm(first), f"{system} differs"
                measured[system].append(figures)
    for system, figures in measured.items():
        seconds, peaks, idle = np.transpose(figures)
        times = f"{np.median(seconds):.1f} s ({seconds.min():.1f}-{seconds.max():.1f})"
        print(f"  {shape[0]} x {shape[1]}, {system}: {times}, peak {peaks.max():.0f} MB from {idle[0]:.0f}", flush=True)


def longest_gap(client: Client, **request: Any) -> float:
    """Between the tokens of another client's stream, while this request runs."""
    arrivals: list[float] = []
    with Client(client.address) as other, other.stream([1], max_tokens=1000, ignore_eos=True) as stream:
        next(stream)
        listener = threading.Thread(target=lambda: arrivals.extend(time.perf_counter() for _ in stream))
        listener.start()
        client.generate(max_tokens=0, **request)
        time.sleep(0.05)
        stream.abort()
        listener.join()
    return max(later - earlier for earlier, later in pairwise(arrivals))


def neighbours(name: str, lengths: list[int], rounds: int) -> None:
    rng = np.random.default_rng(0)
    with Engine(name, device="cpu") as engine:
        for length in (each for each in lengths if each <= engine.info().max_model_len):
            gaps = [
                [longest_gap(engine, prompt=rng.integers(100, 40_000, length), **own) for own in ({}, asking(engine))]
                for _ in range(rounds + 1)
            ]
            plain, beside = 1000 * np.median(gaps[1:], axis=0)  # the first round touches new memory
            print(
                f"  gap beside {length} tokens: {beside:.0f} ms against {plain:.0f}, {beside / plain:.2f}x", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["speed", "memory", "gaps"], default=["speed", "memory", "gaps"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--lengths", nargs="+", type=int, default=[8, 32, 128, 1024, 4096], help="for the gaps")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name in map(MODELS.__getitem__, arguments.models):
        print(name)
        for peer in arguments.peers if "speed" in arguments.only else ():  # each keeps gigabytes between rounds
            compare(name, [OURS, peer], (32, 128), arguments.rounds)
        for shape in ((1, 1024), (8, 1024)) if "memory" in arguments.only else ():
            for system in OURS, *arguments.peers:
                compare(name, [system], shape, 1)
        if "gaps" in arguments.only:
            neighbours(name, arguments.lengths, arguments.rounds)


if __name__ == "__main__":
    main()
