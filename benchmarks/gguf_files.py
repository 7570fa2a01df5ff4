"""The models that the peers run, converted by llama.cpp's own programs and kept in `build/`."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from omni.checkpoint import Checkpoint
from omni.config import DEFAULT_MODEL

BUILD = Path(__file__).parent.parent / "build"
LLAMA_CPP = BUILD / "llama.cpp"

# Llama 3.2 1B's blocks, under the default model's vocabulary.
_LARGE = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def large_model() -> str:
    """A folder of 1.07 billion random weights."""
    return random_model("1b", "llama", **AutoConfig.from_pretrained(DEFAULT_MODEL).to_diff_dict() | _LARGE)


def random_model(name: str, kind: str, **fields: Any) -> str:
    """A folder with the default model's tokenizer."""
    if not (folder := BUILD / f"random-{name}").is_dir():
        config = AutoConfig.for_model(kind, **{key: value for key, value in fields.items() if key != "model_type"})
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
        subprocess.run(command, env=environment, check=True, capture_output=True)  # type: ignore[arg-type]
    return path
