"""Tests a GPU, times us beside SGLang and vLLM on it, and writes one file to send us. Needs no network."""

import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import typer

from benchmarks.gpu.models import Shape, save_config

ROOT = Path(__file__).parents[2]
GPU_TESTS = ("tests/kernels", "tests/e2e/test_gpu.py")
TOTAL_SECONDS, OUR_SECONDS, PEERS_SECONDS = 570, 150, 270  # the tests get what is left
LEAST_SHARE, MOST_STATES_COST = 0.9, 0.03


def run(command: list[Any], seconds: float) -> dict[str, Any]:
    """In a process group of its own, so that no engine's worker outlives it and keeps the GPU's memory."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(list(map(str, command)), cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
        try:
            outcome = "failed" if process.wait(seconds) else "ok"
        except subprocess.TimeoutExpired:
            outcome = f"stopped after {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return {"outcome": outcome, "log": log.read().splitlines()[-200:]}


def is_installed(name: str, python: str) -> bool:
    probe = f"import importlib.metadata as metadata; metadata.version({name!r})"
    return subprocess.run([python, "-c", probe], capture_output=True, check=False).returncode == 0


def describe_machine(device: str) -> dict[str, Any]:
    machine: dict[str, Any] = {"python": platform.python_version(), "cpus": os.cpu_count(), "cuda": torch.version.cuda}
    for name in ("torch", "triton", "transformers", "xgrammar", "flash-attn-3"):
        with contextlib.suppress(PackageNotFoundError):
            machine[name] = version(name)
    if device == "cuda":
        gpu = torch.cuda.get_device_properties(0)
        machine["gpu"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory >> 20} MB"
    return machine


def verdicts(engines: dict[str, dict[str, Any]]) -> list[str]:
    """Each figure beside its target. The peers send no states."""
    lines = [f"{name}: {each['outcome']}" for name, each in engines.items()]
    lines += [f"fallback: {each}" for each in engines["omni"].get("fallbacks", ())]
    rates = {name: each.get("tokens_per_s", {}) for name, each in engines.items()}
    for count, ours in rates.pop("omni").items():
        streaming, cost = ours["three layers"], 1 - ours["three layers"] / ours["bare"]
        line = f"{count} at once: {streaming:.0f} tokens/s with three layers"
        line += f", which cost {cost:.1%} (target: at most {MOST_STATES_COST:.0%})"
        if peers := [(own[count]["bare"], name) for name, own in rates.items() if count in own]:
            rate, name = max(peers)
            line += f"; {streaming / rate:.2f}x {name} (target: at least {LEAST_SHARE}x)"
        lines.append(line)
    return lines


def main(
    counts: Annotated[list[int] | None, typer.Argument(help="Of requests at once. Default: 1 32 256.")] = None,
    shape: Shape = "llama-3.1-8b",
    device: Literal["cuda", "cpu"] = "cuda",
    rounds: int = 3,
    out: Path = Path("build/gpu-report.json"),
    sglang: Annotated[str, typer.Option(help="A Python that has sglang.")] = sys.executable,
    vllm: Annotated[str, typer.Option(help="A Python that has vllm.")] = sys.executable,
) -> None:
    deadline, pythons = time.monotonic() + TOTAL_SECONDS, {"sglang": sglang, "vllm": vllm}
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("there is no CUDA device to measure")
    peers = {name: python for name, python in pythons.items() if is_installed(name, python)}
    engines: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory() as path:
        folder = save_config(shape, Path(path))
        for name, python in ({"omni": sys.executable} | peers).items():
            print(f"timing {name}", flush=True)
            settings = name, folder, device, rounds, *(counts or (1, 32, 256))
            seconds = OUR_SECONDS if name == "omni" else PEERS_SECONDS / len(peers)
            engines[name] = run([python, "-m", "benchmarks.gpu.peer", *settings], seconds)
            if (written := folder / f"{name}.json").exists():
                engines[name] |= json.loads(written.read_text())
    engines |= {
        name: {"outcome": f"not installed: give its Python by --{name}"} for name in pythons if name not in peers
    }
    tests = {"outcome": "not run, since they need a GPU"}
    if device == "cuda":
        print("running the tests", flush=True)
        command = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "--tb=short", *GPU_TESTS]
        tests = run(command, deadline - time.monotonic())
    summary = [f"tests: {tests['outcome']}", *verdicts(engines)]
    report = {"summary": summary, "machine": describe_machine(device), "shape": shape}
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(report | {"engines": engines, "tests": tests}, indent=1))
    print(*summary, f"wrote {out}", sep="\n")
