"""What rounding costs: perplexity, and the error of rows against float32."""

import re
import subprocess
from collections.abc import Iterator
from pydoc_data.topics import topics

import numpy as np

from benchmarks.peers.gguf_files import LLAMA_CPP, gguf_file
from benchmarks.reporting import Table
from benchmarks.servers import BUILD, Bench
from omni import Capture, Engine
from omni.config import DEFAULT_MODEL

NUM_CHUNKS = 8
CONTEXT = 512
LAYERS = [15, "final"]
TEXT = re.sub(r"\s+", " ", " ".join(topics[name] for name in ("objects", "naming", "exceptions", "types")))


def score(engine: Engine) -> tuple[float, np.ndarray]:
    """As `llama-perplexity` does, it scores the second half of each chunk. Gives the perplexity, and the rows."""
    chunks = np.array(engine.tokenize(TEXT)[: NUM_CHUNKS * CONTEXT]).reshape(NUM_CHUNKS, CONTEXT)
    results = list(engine.map(chunks, max_tokens=0, prompt_logprobs=0, capture=Capture(LAYERS)))
    scored = range(CONTEXT // 2 + 1, CONTEXT)
    nats = -np.mean([each.prompt_logprobs[at][each.prompt_token_ids[at]] for each in results for at in scored])
    return np.exp(nats), np.stack([np.concatenate([each.hidden[layer] for each in results]) for layer in LAYERS])


def llama_cpp_perplexity(kind: str) -> float:
    (text := BUILD / "perplexity.txt").write_text(TEXT)
    flags = ["-m", gguf_file(DEFAULT_MODEL, kind), "-f", text, "-c", CONTEXT, "--chunks", NUM_CHUNKS]
    output = subprocess.run([LLAMA_CPP / "bin/llama-perplexity", *map(str, flags)], capture_output=True, text=True)
    return float(re.findall(r"PPL = ([\d.]+)", output.stdout + output.stderr)[0])


def measure(bench: Bench) -> Iterator[Table]:
    variants: dict[str, dict[str, object]] = {"`--dtype bfloat16`": {"dtype": "bfloat16"}}
    for bits in "int8", "int4":
        variants[f"`--quantize {bits}`"] = {"quantize": bits}
        variants[f"`--quantize {bits} --int8-activations`"] = {"quantize": bits, "int8_activations": True}
    variants["A Q4_K_M file"] = {"model": gguf_file(DEFAULT_MODEL, "Q4_K_M")}
    perplexity, exact = score(bench.smollm)
    rows = [["float32", f"{perplexity:.3f}", "", ""]]
    for label, settings in variants.items():
        with Engine(device="cpu", **settings) as engine:
            perplexity, states = score(engine)
        errors = np.median(np.linalg.norm(states - exact, axis=2) / np.linalg.norm(exact, axis=2), axis=1)
        rows.append([label, *(f"{each:.3f}" for each in (perplexity, *errors))])
    for kind in "Q8_0", "Q4_K_M", "Q4_0":
        rows.append([f"llama.cpp on a {kind} file", f"{llama_cpp_perplexity(kind):.3f}", "", ""])
    yield Table("quantized", ["weights", "perplexity", "row error at layer 15", 'at `"final"`'], rows)
