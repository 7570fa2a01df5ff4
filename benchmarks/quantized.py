"""What rounding costs: perplexity, the error of rows against float32, and memory. Needs llama.cpp from `make bench`."""

import argparse
import re
import subprocess
from pydoc_data.topics import topics

import numpy as np
import psutil

from benchmarks.gguf_files import BUILD, LLAMA_CPP, gguf_file
from omni import Capture, Engine
from omni.config import DEFAULT_MODEL, MB

CONTEXT = 512
LAYERS = [15, "final"]
TEXT = re.sub(r"\s+", " ", " ".join(topics[name] for name in ("objects", "naming", "exceptions", "types")))


def measure(settings: dict[str, object], num_chunks: int) -> tuple[float, np.ndarray, float]:
    """As `llama-perplexity` does, it scores the second half of each chunk. Gives nats a token, rows, and MB."""
    with Engine(device="cpu", **settings) as engine:
        resident = psutil.Process(engine.pid).memory_info()
        chunks = np.array(engine.tokenize(TEXT)[: num_chunks * CONTEXT]).reshape(num_chunks, CONTEXT)
        results = list(engine.map(chunks, max_tokens=0, prompt_logprobs=0, capture=Capture(LAYERS)))
    scored = range(CONTEXT // 2 + 1, CONTEXT)
    nats = -np.mean([each.prompt_logprobs[at][each.prompt_token_ids[at]] for each in results for at in scored])
    rows = np.stack([np.concatenate([each.hidden[layer] for each in results]) for layer in LAYERS])
    return float(nats), rows, (resident.rss - resident.shared) / MB


def llama_cpp_perplexity(kind: str, num_chunks: int) -> float:
    (text := BUILD / "perplexity.txt").write_text(TEXT)
    flags = ["-m", gguf_file(DEFAULT_MODEL, kind), "-f", text, "-c", CONTEXT, "--chunks", num_chunks]
    output = subprocess.run([LLAMA_CPP / "bin/llama-perplexity", *map(str, flags)], capture_output=True, text=True)
    return float(re.findall(r"PPL = ([\d.]+)", output.stdout + output.stderr)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=8)
    num_chunks, kinds = parser.parse_args().chunks, ("Q8_0", "Q4_K_M", "Q4_0")
    variants: dict[str, dict[str, object]] = {"float32": {}, "bfloat16": {"dtype": "bfloat16"}}
    variants["float16 pages"] = {"kv_cache_dtype": "float16"}
    for bits in "int8", "int4":
        variants |= {
            bits: {"quantize": bits},
            f"{bits}, int8 activations": {"quantize": bits, "int8_activations": True},
        }
    variants |= {f"the {kind} file": {"model": gguf_file(DEFAULT_MODEL, kind)} for kind in kinds[:2]}
    print("| weights | perplexity | nats lost | median row error at layer 15, and final | process MB |")
    for name, settings in variants.items():
        nats, rows, memory = measure(settings, num_chunks)
        if not settings:
            exact_nats, exact = nats, rows
        errors = np.median(np.linalg.norm(rows - exact, axis=2) / np.linalg.norm(exact, axis=2), axis=1)
        cells = f"{np.exp(nats):.3f}", f"{nats - exact_nats:.4f}", f"{errors[0]:.4f}, {errors[1]:.4f}", f"{memory:.0f}"
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    for kind in kinds:
        perplexity = llama_cpp_perplexity(kind, num_chunks)
        print(f"| llama.cpp at {kind} | {perplexity:.3f} | {np.log(perplexity) - exact_nats:.4f} | | |", flush=True)


if __name__ == "__main__":
    main()
