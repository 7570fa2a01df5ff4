"""The `rope_parameters` of transformers, from a GGUF file's keys and its tensors of factors."""

import math
from typing import Any

import numpy as np

from omni.gguf.contents import Contents
from omni.gguf.metadata import Metadata

_SLOWDOWNS = "rope_freqs.weight"  # what each frequency is divided by
_STOPPED = 1e29  # a slowdown past this stands for a pair that doesn't turn
_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def rope_parameters(settings: Metadata, contents: Contents) -> dict[str, Any]:
    """`settings` are the keys under the architecture's name."""
    theta = settings.get("rope.freq_base", 10_000.0)
    settings.pass_over(r"rope\.scaling\.finetuned")
    if "rope_factors_long.weight" in contents:
        return {"rope_theta": theta, **_long_rope(settings, contents)}
    rope = {"rope_theta": theta, **_scaling(settings)}
    if _SLOWDOWNS not in contents:
        return rope
    if rope["rope_type"] != "default":
        raise ValueError(f"it scales RoPE both by {_SLOWDOWNS} and by {rope['rope_type']}, and only one loads")
    slowdowns = contents.values(_SLOWDOWNS)
    return rope | (_proportional_rope(slowdowns) if slowdowns[-1] > _STOPPED else _llama3_rope(slowdowns, theta))


def _long_rope(settings: Metadata, contents: Contents) -> dict[str, Any]:
    scaling = settings.within("rope.scaling")
    scaling.require("type", "longrope")
    original_length = scaling.get("original_context_length")
    return {
        "rope_type": "longrope",
        "factor": settings.get("context_length") / original_length,
        "original_max_position_embeddings": original_length,
        "attention_factor": scaling.get("attn_factor", 1.0),
        **{f"{each}_factor": contents.values(f"rope_factors_{each}.weight").tolist() for each in ("short", "long")},
    }


def _scaling(settings: Metadata) -> dict[str, Any]:
    scaling = settings.within("rope.scaling")
    kind = scaling.get("type", "linear")  # older files give only a factor
    factor = scaling.get("factor", settings.get("rope.scale_linear", 0)) or 1.0
    original_length = scaling.get("original_context_length", 0) or settings.get("context_length")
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


def _proportional_rope(slowdowns: np.ndarray) -> dict[str, Any]:
    """Gemma 4 turns only the fastest pairs."""
    num_turning = int((slowdowns < _STOPPED).sum())
    if (slowdowns[:num_turning] != 1).any():
        raise ValueError("its RoPE has other factors than Gemma 4's, which don't load from GGUF")
    return {"rope_type": "proportional", "partial_rotary_factor": num_turning / len(slowdowns)}


def _llama3_rope(slowdowns: np.ndarray, theta: float) -> dict[str, Any]:
    """Every Llama 3 gets its slowdowns from the same three settings, which the file lacks."""
    low, high, length = _LLAMA3_ROPE.values()
    turns = length / (2 * np.pi * theta ** (np.arange(len(slowdowns)) / len(slowdowns)))
    kept, factor = np.clip((turns - low) / (high - low), 0, 1), float(slowdowns.max())
    if not np.allclose(slowdowns, 1 / ((1 - kept) / factor + kept), rtol=1e-4):
        raise ValueError("its RoPE has other factors than Llama 3's, which don't load from GGUF")
    return {"rope_type": "llama3", "factor": factor, **_LLAMA3_ROPE}
