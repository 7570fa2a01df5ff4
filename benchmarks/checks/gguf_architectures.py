"""Compares each architecture's GGUF files, as llama.cpp converts and quantises them, with transformers.

The checkpoints are tiny, with random weights. A quantised file is compared with its own dequantised weights.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.peers.gguf_files import LLAMA_CPP
from benchmarks.reporting import Table
from tests.models.driver import load, random_sequences, run
from tests.tiny_models import Reference
from tests.weights.converted import CASES, convert, save_cases, save_dequantized

_ALLOWED = 1e-3  # as in the tests


def largest_error(path: Path, checkpoint: Path) -> float:
    """Of any row of any layer, as a share of its norm, or of any logprob."""
    reference, sequences, errors = Reference(checkpoint), random_sequences(60, 3), []
    for sequence, actual in zip(sequences, run(load(path), sequences), strict=True):
        errors.append(np.abs(actual["logprobs"] - reference.logprobs(sequence)).max())
        for layer, rows in reference.states(sequence).items():
            errors.append((np.linalg.norm(actual[layer] - rows, axis=1) / np.linalg.norm(rows, axis=1)).max())
    return float(np.max(errors))


def errors_of(folder: Path, quantize: Path, kinds: list[str]) -> list[float]:
    errors = [largest_error(whole := Path(f"{folder}-f32.gguf"), folder)]
    for kind in kinds:
        path = Path(f"{folder}-{kind}.gguf")
        # gpt-oss's experts stay as they are, as in its published files.
        flags = ["--tensor-type", "exps=mxfp4"] if folder.name.endswith("mxfp4") else []
        subprocess.run([quantize, *flags, whole, path, kind], check=True, capture_output=True)
        errors.append(largest_error(path, save_dequantized(folder, path, path.with_suffix(""))))
    return errors


def main(
    types: Annotated[
        list[str] | None, typer.Argument(help="As llama-quantize names them. Default: Q8_0 Q4_K_M.")
    ] = None,
    quantize: Annotated[Path, typer.Option(help="llama.cpp's program.")] = LLAMA_CPP / "bin/llama-quantize",
) -> None:
    if not quantize.is_file():
        raise typer.BadParameter(f"there is no {quantize}: run benchmarks/peers/build_llama_cpp.sh, or give --quantize")
    types = types or ["Q8_0", "Q4_K_M"]
    with tempfile.TemporaryDirectory() as scratch:
        convert(save_cases(Path(scratch), ["f32"]))
        errors = {name: errors_of(Path(scratch, name), quantize, types) for name in CASES}
    rows = [[name, *(f"{error:.1e}" for error in own)] for name, own in errors.items()]
    print(Table("errors", ["largest error", "F32", *types], rows))
    failed = [name for name, own in errors.items() if not np.max(own) < _ALLOWED]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
