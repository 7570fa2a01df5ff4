"""Writes a GGUF file's config, tokenizer and index of tensors as a folder in transformers' format.

transformers' own reading of the file leaves out keys that change the states and the tokens. Here every key and tensor
is used, known to be harmless, or the reason for a refusal.
"""

import json
from pathlib import Path
from typing import Any

import gguf

from omni.gguf import TENSOR_INDEX
from omni.gguf.architectures import ARCHITECTURES
from omni.gguf.contents import Contents
from omni.gguf.index import index_of
from omni.gguf.metadata import Metadata
from omni.gguf.names import parts_of
from omni.gguf.tokenizer import save_tokenizer

_POOLING_MODES = {gguf.PoolingType.MEAN: "mean", gguf.PoolingType.CLS: "cls", gguf.PoolingType.LAST: "lasttoken"}
_SAMPLING_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING_NAMES |= {name: name for name in ("top_k", "top_p", "min_p")}


def describe(path: Path, folder: Path) -> None:
    """Raises a `ValueError`, as a clause about the file, for whatever can't be served rightly."""
    contents = Contents(parts_of(path))
    metadata = contents.metadata
    metadata.require("general.type", "model")
    if (kind := metadata.get("general.architecture")) not in ARCHITECTURES:
        raise ValueError(f"its architecture is {kind}, and the ones that load from GGUF are {', '.join(ARCHITECTURES)}")
    if (num_blocks := metadata.get(f"{kind}.block_count")) > len(contents):  # before anything is built for each
        raise ValueError(f"it has only {len(contents)} tensors for {num_blocks} blocks")
    files = _pooling_files(gguf.PoolingType(metadata.get(f"{kind}.pooling_type", 0)))
    config = ARCHITECTURES[kind].config(metadata.within(kind), contents)
    files["generation_config.json"] = _sampling_defaults(metadata)
    files["config.json"] = config | {"eos_token_id": save_tokenizer(metadata, folder)}
    metadata.check_all_read(kind)
    files[TENSOR_INDEX] = index_of(kind, config, contents)
    contents.check_all_taken(kind)
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def _pooling_files(pooling: gguf.PoolingType) -> dict[str, Any]:
    """As sentence-transformers saves them. llama.cpp's server scales an embedding to unit length."""
    if pooling == gguf.PoolingType.NONE:
        return {}
    if pooling not in _POOLING_MODES:
        raise ValueError(f"its pooling_type is {pooling.name}, as a reranker's is, and only MEAN, CLS and LAST load")
    paths = {"Transformer": "", "Pooling": "pooling", "Normalize": "normalize"}
    return {
        "modules.json": [{"type": f"sentence_transformers.models.{name}", "path": at} for name, at in paths.items()],
        "pooling/config.json": {"pooling_mode": _POOLING_MODES[pooling]},
    }


def _sampling_defaults(metadata: Metadata) -> dict[str, Any]:
    values = {name: metadata.get(f"general.sampling.{key}", None) for key, name in _SAMPLING_NAMES.items()}
    defaults = {name: round(value, 6) for name, value in values.items() if value is not None}  # stored as float32
    suppressed = metadata.get("tokenizer.ggml.suppress_tokens", [])  # the converter took it from this same file
    return defaults | ({"suppress_tokens": suppressed} if suppressed else {})
