"""The models that the peers run, converted by llama.cpp's own programs and kept in `build/`."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.servers import BUILD
from omni.checkpoint import Checkpoint
from omni.config import DEFAULT_MODEL

LLAMA_CPP = BUILD / "llama.cpp"


def random_model(model_type: str, **fields: Any) -> str:
    """A folder with the default model's tokenizer."""
    if not (folder := BUILD / f"random-{model_type}").is_dir():
        config = AutoConfig.for_model(model_type, **fields)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)
        (folder / "tokenizer.json").write_bytes((Checkpoint.open(DEFAULT_MODEL).folder / "tokenizer.json").read_bytes())
    return str(folder)


def gguf_file(model: str, kind: str) -> Path:
    """`kind` is F16, or a type of `llama-quantize`."""
    path = LLAMA_CPP / f"{Path(model).name}-{kind}.gguf"
    if not path.exists():
        command = [LLAMA_CPP / "bin/llama-quantize", kind == "F16" or gguf_file(model, "F16"), path, kind]
        if kind == "F16":
            script = LLAMA_CPP / "source/convert_hf_to_gguf.py"
            folder = Checkpoint.open(model).weight_files()[0].parent
            command = [sys.executable, script, folder, "--outtype", "f16", "--outfile", path]
            command += ["--no-mtp"] * ("qwen3_5" in model)  # transformers saves no block that predicts further ahead
        environment = os.environ | {"PYTHONPATH": str(LLAMA_CPP / "converter")}
        subprocess.run(command, env=environment, check=True, capture_output=True)
    return path
