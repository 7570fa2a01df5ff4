"""Compares each architecture's GGUF files, as llama.cpp converts and quantises them, with transformers.

python -m benchmarks.gguf_architectures [--quantize PATH] [--types Q4_K_M Q8_0]

The checkpoints are tiny, with random weights. A quantised file is compared with its own dequantised weights.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.gguf_files import LLAMA_CPP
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quantize", type=Path, default=LLAMA_CPP / "bin/llama-quantize", help="llama.cpp's program")
    parser.add_argument("--types", nargs="*", default=["Q8_0", "Q4_K_M"], help="as that program names them")
    arguments = parser.parse_args()
    if not arguments.quantize.is_file():
        parser.error(f"there is no {arguments.quantize}: run benchmarks/build_llama_cpp.sh, or give --quantize")
    with tempfile.TemporaryDirectory() as scratch:
        convert(save_cases(Path(scratch), ["f32"]))
        errors = {name: errors_of(Path(scratch, name), arguments.quantize, arguments.types) for name in CASES}
    print(" " * 17, *(f"{kind:>8}" for kind in ["F32", *arguments.types]))
    for name, own in errors.items():
        print(f"{name:17}", *(f"{error:8.1e}" for error in own))
    failed = [name for name, own in errors.items() if not np.max(own) < _ALLOWED]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
