"""Writes a GGUF file's config, tokenizer and index of tensors as a folder in transformers' format.

transformers' own reading of the file leaves out keys that change the states and the tokens. Here every key and tensor
is used, known to be harmless, or the reason for a refusal.
"""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from omni.gguf import TENSOR_INDEX
from omni.gguf.metadata import Metadata
from omni.gguf.tensors import BLOCK_TYPES, FLOAT_TYPES
from omni.gguf.tokenizer import save_tokenizer

_POOLING_MODES = {gguf.PoolingType.MEAN: "mean", gguf.PoolingType.CLS: "cls", gguf.PoolingType.LAST: "lasttoken"}
_SAMPLING_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING_NAMES |= {name: name for name in ("top_k", "top_p", "min_p")}

_ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_ROPE_FACTORS = "rope_freqs.weight"
_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def describe(path: Path, folder: Path) -> None:
    """Raises a `ValueError`, as a clause about the file, for whatever can't be served rightly."""
    reader = gguf.GGUFReader(path)
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise ValueError("it is big-endian: convert it with `gguf-convert-endian FILE little`")
    metadata, tensors = Metadata.of(reader), {each.name: each for each in reader.tensors}
    metadata.require("general.type", "model")
    if (kind := metadata.get("general.architecture")) not in _ARCHITECTURES:
        raise ValueError(
            f"its architecture is {kind}, and the ones that load from GGUF are {', '.join(_ARCHITECTURES)}"
        )
    if metadata.get("split.count", 1) > 1:
        raise ValueError("it is one part of several: join them with `llama-gguf-split --merge`")
    if "token_embd.weight" not in tensors:
        raise ValueError("it lacks the tensor token_embd.weight")
    files = _pooling_files(gguf.PoolingType(metadata.get(f"{kind}.pooling_type", 0)))
    config = _model_config(kind, metadata.within(kind), tensors)
    files |= {TENSOR_INDEX: _index(tensors, config), "generation_config.json": _sampling_defaults(metadata)}
    files["config.json"] = config | {"eos_token_id": save_tokenizer(metadata, folder)}
    metadata.check_all_read(kind)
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


def _sampling_defaults(metadata: Metadata) -> dict[str, float]:
    values = {name: metadata.get(f"general.sampling.{key}", None) for key, name in _SAMPLING_NAMES.items()}
    return {name: round(value, 6) for name, value in values.items() if value is not None}  # stored as float32


def _index(tensors: Mapping[str, gguf.ReaderTensor], config: dict[str, Any]) -> dict[str, Any]:
    names = {
        f"{theirs}.{part}": f"{ours}.{part}"
        for theirs, ours, is_biased in _modules(config)
        for part in (("weight", "bias") if is_biased else ("weight",))
    }
    if extra := sorted(tensors.keys() - names.keys() - {_ROPE_FACTORS}):
        raise ValueError(f"it has the tensor {extra[0]}, which a dense {config['model_type']} with its settings lacks")
    if missing := sorted(names.keys() - tensors.keys()):
        raise ValueError(f"it lacks the tensor {missing[0]}")
    return {ours: _entry(tensors[theirs], config) for theirs, ours in names.items()}


def _modules(config: dict[str, Any]) -> Iterator[tuple[str, str, bool]]:
    """Each one's name in llama.cpp, its name in transformers, and whether it has a bias."""
    kind, is_biased = config["model_type"], config["attention_bias"]
    yield "token_embd", "model.embed_tokens", False
    yield "output_norm", "model.norm", False
    if not config["tie_word_embeddings"]:
        yield "output", "lm_head", False
    within_block = [
        ("attn_norm", "input_layernorm", False),
        ("ffn_norm", "post_attention_layernorm", False),
        ("attn_output", "self_attn.o_proj", is_biased),
        *((f"attn_{name}", f"self_attn.{name}_proj", is_biased or kind == "qwen2") for name in "qkv"),
        *((f"attn_{name}_norm", f"self_attn.{name}_norm", False) for name in "qk" if kind == "qwen3"),
        *((f"ffn_{name}", f"mlp.{name}_proj", config["mlp_bias"]) for name in ("gate", "up", "down")),
    ]
    for block in range(config["num_hidden_layers"]):
        for theirs, ours, has_bias in within_block:
            yield f"blk.{block}.{theirs}", f"model.layers.{block}.{ours}", has_bias


def _entry(tensor: gguf.ReaderTensor, config: dict[str, Any]) -> dict[str, Any]:
    if (kind := tensor.tensor_type.name) not in BLOCK_TYPES and kind not in FLOAT_TYPES:
        raise ValueError(f"it stores {tensor.name} as {kind}, and the types that load are {', '.join(BLOCK_TYPES)}")
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    return {
        "kind": kind,
        "shape": tensor.shape.tolist()[::-1],
        "offset": int(tensor.data_offset),
        "size": int(tensor.n_bytes),
        "num_paired_heads": heads.get(tensor.name.split(".")[-2], 0) if config["model_type"] == "llama" else 0,
    }


def _model_config(kind: str, settings: Metadata, tensors: Mapping[str, gguf.ReaderTensor]) -> dict[str, Any]:
    """`settings` are the keys under the architecture's name."""
    width, num_heads = settings.get("embedding_length"), _same_in_all_blocks(settings, "attention.head_count")
    head_dim = settings.get("attention.key_length", width // num_heads)
    length = settings.get("context_length")
    settings.require("attention.value_length", head_dim)
    settings.require("rope.dimension_count", head_dim)
    settings.require("attention.sliding_window", 0, length)
    settings.require("embedding_length_out", width)
    for key in "expert_count", "expert_used_count", "nextn_predict_layers":
        settings.require(key, 0)
    settings.pass_over(r"vocab_size|tensor_data_layout|attention\.layer_norm_epsilon|rope\.scaling\.finetuned")
    settings.pass_over("use_parallel_residual")  # Qwen1.5's files set it, and neither that model nor llama.cpp reads it
    rope = {"rope_theta": settings.get("rope.freq_base", 10_000.0), **_rope_scaling(settings, length)}
    if _ROPE_FACTORS in tensors:
        if rope["rope_type"] != "default":
            raise ValueError(f"it scales RoPE both by {_ROPE_FACTORS} and by {rope['rope_type']}, and only one loads")
        rope |= _llama3_rope(tensors[_ROPE_FACTORS].data, rope["rope_theta"])
    return {
        "model_type": kind,
        "architectures": [_ARCHITECTURES[kind]],
        "dtype": "bfloat16",  # only a default for a GPU
        "quantization_config": {"quant_method": "gguf"},
        "vocab_size": int(tensors["token_embd.weight"].shape[1]),
        "hidden_size": width,
        "intermediate_size": _same_in_all_blocks(settings, "feed_forward_length"),
        "num_hidden_layers": settings.get("block_count"),
        "num_attention_heads": num_heads,
        "num_key_value_heads": _same_in_all_blocks(settings, "attention.head_count_kv", num_heads),
        "head_dim": head_dim,
        "max_position_embeddings": length,
        "rms_norm_eps": settings.get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": kind != "qwen2" and "blk.0.attn_output.bias" in tensors,
        "mlp_bias": kind == "llama" and "blk.0.ffn_down.bias" in tensors,
        "bos_token_id": None,
        **({} if settings.get("attention.causal", True) else {"is_causal": False}),
    }


def _same_in_all_blocks(settings: Metadata, key: str, *default: int) -> int:
    values = np.unique(settings.get(key, *default))
    if len(values) != 1:
        raise ValueError(f"its {key} differs between blocks, which doesn't load from GGUF")
    return int(values[0])


def _rope_scaling(settings: Metadata, length: int) -> dict[str, Any]:
    scaling = settings.within("rope.scaling")
    kind = scaling.get("type", "linear")  # older files give only a factor
    factor = scaling.get("factor", settings.get("rope.scale_linear", 0)) or 1.0
    original_length = scaling.get("original_context_length", 0) or length
    if kind not in ("none", "linear", "yarn"):
        raise ValueError(f"its RoPE is scaled by {kind}, which doesn't load from GGUF")
    if kind != "yarn":
        scaling.require("attn_factor", 1)
        scaling.pass_over(r"yarn_\w+")
        return {"rope_type": "default"} if kind == "none" or factor == 1 else {"rope_type": kind, "factor": factor}
    scaling.require("yarn_ext_factor", 1, -1)  # -1 is llama.cpp's "not set"
    scaling.require("yarn_log_multiplier", 0)
    usual_gain = 1 + 0.1 * math.log(max(factor, 1))
    gain = scaling.get("yarn_attn_factor", usual_gain)
    # The converter also writes vLLM's `attn_factor` there, a multiplier that neither transformers nor llama.cpp reads.
    # DeepSeek-R1-0528-Qwen3 has one, and it is known by being the usual gain's inverse.
    if math.isclose(gain * usual_gain, 1, rel_tol=1e-5):
        gain = usual_gain
    return {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": original_length,
        "attention_factor": gain * scaling.get("attn_factor", 1.0),
        "beta_fast": scaling.get("yarn_beta_fast", 32.0),
        "beta_slow": scaling.get("yarn_beta_slow", 1.0),
        "truncate": scaling.get("yarn_truncate", True),
    }


def _llama3_rope(slowdowns: np.ndarray, theta: float) -> dict[str, Any]:
    """The file has only what each frequency is divided by. Every Llama 3 gets those from the same three settings."""
    low, high, length = _LLAMA3_ROPE.values()
    turns = length / (2 * np.pi * theta ** (np.arange(len(slowdowns)) / len(slowdowns)))
    kept, factor = np.clip((turns - low) / (high - low), 0, 1), float(slowdowns.max())
    if not np.allclose(slowdowns, 1 / ((1 - kept) / factor + kept), rtol=1e-4):
        raise ValueError("its RoPE has other factors than Llama 3's, which don't load from GGUF")
    return {"rope_type": "llama3", "factor": factor, **_LLAMA3_ROPE}
