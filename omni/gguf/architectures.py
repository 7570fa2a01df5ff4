"""For each of llama.cpp's architectures that loads: transformers' config, and how the weights differ from its own.

A setting that the converter drops gets the value that llama.cpp assumes, which is that of the published checkpoints.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from gguf import ExpertGatingFuncType
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from omni.gguf.contents import Contents
from omni.gguf.metadata import Metadata
from omni.gguf.rope import rope_parameters

Config = dict[str, Any]
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA3_27B_DEPTH = 62


class Architecture(NamedTuple):
    config: Callable[[Metadata, Contents], Config]  # from the keys under the architecture's name
    changes: Mapping[str, str] = {}  # those of `CHANGES`, in order, each with a pattern for the weights that take it


def _decoder(model_type: str, settings: Metadata, contents: Contents, **own: Any) -> Config:
    """What all architectures have. A field that is among `own` takes the place of the usual reading."""
    width, num_heads = settings.get("embedding_length"), _one(settings, "attention.head_count")
    head_dim = settings.get("attention.key_length", width // num_heads)
    length, num_blocks = settings.get("context_length"), settings.get("block_count")
    if (depth := num_blocks - settings.get("nextn_predict_layers", 0)) < 1:
        raise ValueError("it has no blocks of a language model")
    for block in range(depth, num_blocks):  # these predict tokens further ahead
        contents.pass_over(rf"blk\.{block}\..*")
    settings.require("attention.value_length", head_dim)
    settings.require("embedding_length_out", width)
    settings.pass_over(r"vocab_size|tensor_data_layout|attention\.layer_norm_epsilon")
    settings.pass_over("use_parallel_residual")  # Qwen1.5's files set it, and neither that model nor llama.cpp reads it
    settings.pass_over(r"(mm|vision|audio)\..*")  # of an encoder that is in a file of its own
    if "shared_expert_intermediate_size" not in own:
        settings.require("expert_shared_feed_forward_length", 0)
    if "partial_rotary_factor" not in own:
        settings.require("rope.dimension_count", head_dim)
    if "sliding_window" not in own:
        settings.require("attention.sliding_window", 0, length)
    if "num_experts" not in own:
        settings.require("expert_count", 0)
        settings.require("expert_used_count", 0)
    return {
        "model_type": model_type,
        "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]],
        "dtype": "bfloat16",  # only a default for a GPU
        "quantization_config": {"quant_method": "gguf"},
        "vocab_size": contents.take("token_embd.weight").shape[0],
        "hidden_size": width,
        "intermediate_size": own.get("intermediate_size") or _one(settings, "feed_forward_length"),
        "num_hidden_layers": depth,
        "num_attention_heads": num_heads,
        "num_key_value_heads": own.get("num_key_value_heads") or _one(settings, "attention.head_count_kv", num_heads),
        "head_dim": head_dim,
        "max_position_embeddings": length,
        "rms_norm_eps": settings.get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_parameters(settings, contents),
        "tie_word_embeddings": "output.weight" not in contents,
        "attention_bias": "blk.0.attn_output.bias" in contents,
        "mlp_bias": "blk.0.ffn_down.bias" in contents,
        "bos_token_id": None,
        **({} if settings.get("attention.causal", True) else {"is_causal": False}),
        **own,
    }


def _one(settings: Metadata, key: str, *default: int) -> int:
    if len(values := set(settings.per_block(key, *default))) != 1:
        raise ValueError(f"its {key} differs between blocks, which doesn't load from GGUF")
    return int(values.pop())


def _experts(settings: Metadata) -> Config:
    return {
        "num_experts": settings.get("expert_count"),
        "num_experts_per_tok": settings.get("expert_used_count"),
        "moe_intermediate_size": _one(settings, "expert_feed_forward_length", 0),  # some types use intermediate_size
    }


def _windows(settings: Metadata, period: int) -> Config:
    """Unless the file lists the blocks that slide, the last of each `period` doesn't."""
    key, window = "attention.sliding_window_pattern", settings.get("attention.sliding_window", 0)
    given = settings.get(key, period)
    slides = settings.per_block(key) if isinstance(given, list) else _all_but_every(given, settings)
    layer_types = [_SLIDING if window and each else _FULL for each in slides]
    return {"sliding_window": window or settings.get("context_length"), "layer_types": layer_types}


def _all_but_every(period: int, settings: Metadata) -> list[bool]:
    """For each block, whether it is not the last of its period."""
    return [not period or (block + 1) % period != 0 for block in range(settings.get("block_count"))]


def _partly_rotated(settings: Metadata) -> Config:
    usual_head_dim = settings.get("embedding_length") // _one(settings, "attention.head_count")
    head_dim = settings.get("attention.key_length", usual_head_dim)
    return {"partial_rotary_factor": settings.get("rope.dimension_count", head_dim) / head_dim}


def _llama(settings: Metadata, contents: Contents) -> Config:
    if settings.get("expert_count", 0):
        return _decoder("mixtral", settings, contents, **_experts(settings))
    return _decoder("llama", settings, contents)


def _qwen3_moe(settings: Metadata, contents: Contents) -> Config:
    return _decoder("qwen3_moe", settings, contents, **_experts(settings), norm_topk_prob=True)


def _qwen3_5(settings: Metadata, contents: Contents, model_type: str = "qwen3_5_text", **own: Any) -> Config:
    config = _decoder(model_type, settings, contents, **_partly_rotated(settings), **own)
    config["rope_parameters"]["mrope_section"] = settings.get("rope.dimension_sections")[:3]
    interval = settings.get("full_attention_interval", 4)
    recurs = settings.per_block("attention.recurrent_layers", _all_but_every(interval, settings))
    return config | {
        "layer_types": ["linear_attention" if each else _FULL for each in recurs[: config["num_hidden_layers"]]],
        "linear_conv_kernel_dim": settings.get("ssm.conv_kernel"),
        "linear_num_key_heads": settings.get("ssm.group_count"),
        "linear_num_value_heads": settings.get("ssm.time_step_rank"),
        "linear_key_head_dim": settings.get("ssm.state_size"),
        "linear_value_head_dim": settings.get("ssm.inner_size") // settings.get("ssm.time_step_rank"),
    }


def _qwen3_5_moe(settings: Metadata, contents: Contents) -> Config:
    shared = settings.get("expert_shared_feed_forward_length")
    settings.pass_over("feed_forward_length")  # no block has a dense MLP
    widths = {"shared_expert_intermediate_size": shared, "intermediate_size": shared}
    return _qwen3_5(settings, contents, "qwen3_5_moe_text", **_experts(settings), **widths)


def _gemma(model_type: str, settings: Metadata, contents: Contents, **own: Any) -> Config:
    config = _decoder(model_type, settings, contents, **_windows(settings, 6), **own)
    sliding_rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", 10_000.0)}
    return config | {
        "rope_parameters": {_SLIDING: sliding_rope, _FULL: config["rope_parameters"]},
        "final_logit_softcapping": settings.get("final_logit_softcapping", 0) or None,
    }


def _gemma3(settings: Metadata, contents: Contents) -> Config:
    config = _gemma("gemma3_text", settings, contents)
    if config["num_hidden_layers"] == _GEMMA3_27B_DEPTH:  # no key says that this size scales its queries otherwise
        return config | {"query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]}
    return config | {"query_pre_attn_scalar": config["head_dim"]}


def _gemma4(settings: Metadata, contents: Contents) -> Config:
    slides = settings.per_block("attention.sliding_window_pattern")
    if slides[-1]:
        raise ValueError("its last block has a sliding window, which transformers doesn't allow in a Gemma 4")
    first_full, num_shared = slides.index(False), settings.get("attention.shared_kv_layers", 0)
    for block in range(len(slides) - num_shared, len(slides)):  # these read an earlier block's keys and values
        contents.pass_over(rf"blk\.{block}\.attn_(k|v|k_norm)\.weight")
    head_dim, widths = settings.get("attention.key_length_swa"), settings.per_block("feed_forward_length")
    settings.require("attention.value_length_swa", head_dim)
    settings.require("rope.dimension_count_swa", head_dim)
    kv_heads = settings.per_block("attention.head_count_kv")
    experts = _experts(settings) if settings.get("expert_count", 0) else {}
    own = {"intermediate_size": widths[0], "num_key_value_heads": kv_heads[0], **experts}
    config = _gemma("gemma4_text", settings, contents, **own)
    return config | {
        "head_dim": head_dim,
        "global_head_dim": config["head_dim"],
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": not any(f"blk.{first_full}.attn_{each}.weight" in contents for each in ("v", "qkv")),
        "num_kv_shared_layers": num_shared,
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": settings.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": bool(experts),
        "top_k_experts": experts.get("num_experts_per_tok"),
    }


def _gpt_oss(settings: Metadata, contents: Contents) -> Config:
    config = _decoder("gpt_oss", settings, contents, **_experts(settings), **_windows(settings, 2))
    if config["rope_parameters"]["rope_type"] == "yarn":  # older files lack the key, and the checkpoints don't truncate
        config["rope_parameters"]["truncate"] = settings.get("rope.scaling.yarn_truncate", False)
    return config


def _phi3(settings: Metadata, contents: Contents) -> Config:
    short_context = settings.get("rope.scaling.original_context_length", settings.get("context_length"))
    own = {"original_max_position_embeddings": short_context, "pad_token_id": None, **_partly_rotated(settings)}
    return _decoder(
        "phi3", settings, contents, sliding_window=settings.get("attention.sliding_window", 0) or None, **own
    )


def _lfm2(settings: Metadata, contents: Contents, model_type: str = "lfm2", **own: Any) -> Config:
    kv_heads = settings.per_block("attention.head_count_kv")  # 0 in a block of convolution
    return _decoder(model_type, settings, contents, num_key_value_heads=max(kv_heads), **own) | {
        "layer_types": [_FULL if each else "conv" for each in kv_heads],
        "conv_L_cache": settings.get("shortconv.l_cache"),
        "norm_eps": settings.get("attention.layer_norm_rms_epsilon"),
        "block_auto_adjust_ff_dim": False,  # the converter has adjusted it
    }


def _lfm2_moe(settings: Metadata, contents: Contents) -> Config:
    settings.require("expert_gating_func", int(ExpertGatingFuncType.SIGMOID))
    num_dense = settings.get("leading_dense_block_count", 0)
    return _lfm2(settings, contents, "lfm2_moe", **_experts(settings), num_dense_layers=num_dense)


_QWEN3_5_CHANGES = {
    "less_one": r"(?<!linear_attn\.)norm\.weight",
    "log_of_negative": "A_log",
    "grouped_heads": r"A_log|dt_bias|in_proj_[ab]\.",
    "grouped_values": "in_proj_(qkv|z)|conv1d",
    "grouped_inputs": "out_proj",
}

ARCHITECTURES = {
    "gemma3": Architecture(_gemma3, {"less_one": r"norm\.weight"}),
    "gemma4": Architecture(_gemma4),
    "gpt-oss": Architecture(_gpt_oss, {"interleaved": "gate_up_proj", "transposed": r"experts\.\w+_proj$"}),
    "lfm2": Architecture(_lfm2),
    "lfm2moe": Architecture(_lfm2_moe),
    "llama": Architecture(_llama, {"halves_of_heads": r"\.[qk]_proj"}),
    "phi3": Architecture(_phi3),
    "qwen2": Architecture(partial(_decoder, "qwen2")),
    "qwen3": Architecture(partial(_decoder, "qwen3")),
    "qwen3moe": Architecture(_qwen3_moe),
    "qwen35": Architecture(_qwen3_5, _QWEN3_5_CHANGES),
    "qwen35moe": Architecture(_qwen3_5_moe, _QWEN3_5_CHANGES),
}
