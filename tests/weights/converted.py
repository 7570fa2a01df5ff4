"""Tiny checkpoints of each architecture that loads from GGUF, and what llama.cpp's own converter makes of them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING

from tests.model_types import VARIANTS, save_tiny_type, small_fields
from tests.tiny_models import rope
from tests.weights import tiny_tokenizers as families
from tests.weights.tiny_tokenizers import VOCAB_SIZE, Family, save_tokenizer

LLAMA_CPP = Path(__file__).parents[2] / "build/llama.cpp/source"
_WIDTH = 256  # that of a K-quant's block
_SHAPE = {"vocab_size": VOCAB_SIZE, "hidden_size": _WIDTH, "intermediate_size": _WIDTH, "num_hidden_layers": 2}


class Case(NamedTuple):
    model_type: str
    family: Family
    fields: dict  # of its language model
    flags: tuple[str, ...] = ()  # the converter's


def _layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


_SLIDING, _FULL = "sliding_attention", "full_attention"
_EXPERTS = {"moe_intermediate_size": _WIDTH}
_GEMMA3 = _layers(*[_SLIDING] * 5, _FULL) | {"query_pre_attn_scalar": 16}
_GEMMA3["rope_parameters"] = {_SLIDING: rope(rope_theta=500.0), _FULL: rope("linear", factor=8.0)}
_GEMMA3_27B = _layers(*(_GEMMA3["layer_types"] * 11)[:62]) | {"hidden_size": 32, "intermediate_size": 32}
_GEMMA3_27B |= {"query_pre_attn_scalar": 32 // 4, "final_logit_softcapping": 3.0}
_GEMMA4 = _layers(_SLIDING, _FULL) | {"vocab_size_per_layer_input": VOCAB_SIZE, "global_head_dim": 32}
_GEMMA4_SHARED = _GEMMA4 | VARIANTS["gemma4_text:shared-kv"] | _layers(*[_SLIDING, _FULL] * 2)
_QWEN3_5 = _layers("linear_attention", _FULL) | {"head_dim": 32, "mtp_num_hidden_layers": 1}
_QWEN3_5 |= {"linear_num_value_heads": 8, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
_QWEN3_5["rope_parameters"] = rope(partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True)
_GPT_OSS = _layers(_SLIDING, _FULL) | {"max_position_embeddings": 512}
_GPT_OSS["rope_parameters"] = rope("yarn", factor=8.0, original_max_position_embeddings=64, truncate=False)
_LONG_ROPE = {"short_factor": [1 + at / 8 for at in range(24)], "long_factor": [2 + at / 2 for at in range(24)]}
_PHI4_MINI = {"original_max_position_embeddings": 64, "sliding_window": None, "tie_word_embeddings": True}
_PHI4_MINI["rope_parameters"] = rope("longrope", partial_rotary_factor=0.75, **_LONG_ROPE)
_LFM2 = _layers("conv", _FULL)

CASES = {
    "gemma3": Case("gemma3", families.GEMMA3, _GEMMA3),  # with a vision tower
    "gemma3-62-blocks": Case("gemma3_text", families.GEMMA3, _GEMMA3_27B),
    "gemma4-shared-kv": Case("gemma4", families.GEMMA4, _GEMMA4_SHARED | {"hidden_size_per_layer_input": 64}),
    "gemma4-experts": Case("gemma4_text", families.GEMMA4, _GEMMA4 | VARIANTS["gemma4_text:experts"] | _EXPERTS),
    "gemma4-unified": Case("gemma4_unified", families.GEMMA4, _GEMMA4 | VARIANTS["gemma4_text:k-eq-v"]),
    "gpt-oss": Case("gpt_oss", families.GPT_OSS, _GPT_OSS, ("--fuse-qkv",)),
    "gpt-oss-mxfp4": Case("gpt_oss", families.GPT_OSS, _GPT_OSS),
    "lfm2": Case("lfm2", families.LFM2, _LFM2 | {"intermediate_size": 700}),
    "lfm2moe": Case("lfm2_moe", families.LFM2, _LFM2 | _EXPERTS),
    "mixtral": Case("mixtral", families.LFM2, {}),
    "phi3": Case("phi3", families.PHI3, {"sliding_window": 12}),
    "phi3-long-rope": Case("phi3", families.PHI3, _PHI4_MINI),
    "qwen3moe": Case("qwen3_moe", families.QWEN3, _EXPERTS | {"norm_topk_prob": True, "head_dim": 32}),
    "qwen35": Case("qwen3_5_text", families.QWEN3_5, _QWEN3_5, ("--fuse-qkv",)),
    "qwen35moe": Case("qwen3_5_moe_text", families.QWEN3_5, _QWEN3_5 | _EXPERTS, ("--fuse-gate-up-exps",)),
}


def save_checkpoint(name, folder):
    model_type, family, fields, _ = CASES[name]
    folder.mkdir()
    fields = _SHAPE | fields
    if "text_config" in (kind := CONFIG_MAPPING[model_type]).sub_configs:
        fields = {"text_config": small_fields(kind())["text_config"] | fields}
    save_tiny_type(model_type, folder, **fields)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    end_ids = save_tokenizer(family, folder).convert_tokens_to_ids(list(family.ends))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end_ids}))
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    for each in config, config.get("text_config", {}):
        each |= {"bos_token_id": None, "eos_token_id": end_ids[0], "pad_token_id": 0}
    if "mtp_num_hidden_layers" in fields:  # transformers saves no block that predicts further ahead
        block = {key: each for key, each in tensors.items() if ".layers.1." in key}
        tensors |= {f"mtp.layers.0.{key.partition('.layers.1.')[2]}": each.clone() for key, each in block.items()}
    if name.endswith("shared-kv"):  # nor the keys and values that published checkpoints have, and never read
        unread = {key: each for key, each in tensors.items() if re.search(r"layers\.0\.self_attn\.[kv]_", key)}
        tensors |= {
            key.replace("layers.0", "layers.2"): each.clone() for key, each in unread.items() if "language" in key
        }
    if name.endswith("mxfp4"):
        config["quantization_config"] = {"quant_method": "mxfp4"}
        for key in [key for key in tensors if key.endswith("_proj")]:
            num_experts, inputs, outputs = tensors.pop(key).shape
            groups = num_experts, outputs, inputs // 32
            tensors[f"{key}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            tensors[f"{key}_scales"] = torch.randint(120, 123, groups, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def convert(jobs):
    """Each job is a case's name, a checkpoint, the file to write, its type, and any more flags."""
    assert LLAMA_CPP.is_dir(), "llama.cpp's converter is missing: run tests/fetch_llama_cpp.sh .venv/bin/python"
    runs = [
        (CASES[name].family.kind, [str(folder), "--outfile", str(path), "--outtype", kind, *CASES[name].flags, *flags])
        for name, folder, path, kind, *flags in jobs
    ]
    command = [sys.executable, Path(__file__).with_name("convert_all.py")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(LLAMA_CPP), str(LLAMA_CPP / "gguf-py")])}
    result = subprocess.run(command, input=json.dumps(runs), env=environment, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr[-3000:]


def save_cases(root, kinds):
    """Saves each case's checkpoint as `NAME`. Gives the jobs that write `NAME-KIND.gguf` and `NAME-numbered.gguf`."""
    jobs = []
    for name in CASES:
        folder = save_checkpoint(name, root / name)
        jobs += [(name, folder, root / f"{name}-{kind}.gguf", kind) for kind in kinds]
        # Each weight is its own number, so that this file shows where the converter puts it.
        numbered = _with_matrices(folder, root / f"{name}-numbered", lambda old: np.arange(len(old), dtype=old.dtype))
        jobs.append((name, numbered, root / f"{name}-numbered.gguf", "f32"))
    return jobs


def _with_matrices(folder, target, change):
    """A copy of a checkpoint. `change` gets all the values of its matrices as one array, and gives their new values."""
    tensors = load_file(shutil.copytree(folder, target) / "model.safetensors")
    matrices = {key: each for key, each in sorted(tensors.items()) if each.ndim > 1 and each.is_floating_point()}
    values = torch.from_numpy(change(torch.cat([each.flatten() for each in matrices.values()]).numpy()))
    for (key, old), new in zip(
        matrices.items(), values.split([each.numel() for each in matrices.values()]), strict=True
    ):
        tensors[key] = new.view(old.shape).clone()
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return target


def save_dequantized(folder, quantized, target):
    """The checkpoint that a quantised file stands for, found without our own reading of the file."""

    def dequantized(values):
        numbers = {each.name: each for each in gguf.GGUFReader(f"{folder}-numbered.gguf").tensors}
        for tensor in gguf.GGUFReader(quantized).tensors:
            if tensor.tensor_type != numbers[tensor.name].tensor_type:
                places = numbers[tensor.name].data.astype(int).flatten()
                values[places] = gguf.dequantize(tensor.data, tensor.tensor_type).flatten()
        return values

    return _with_matrices(folder, target, dequantized)
