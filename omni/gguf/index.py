"""Finds each weight of a transformers model among a GGUF file's tensors."""

import math
import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import gguf
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from omni.gguf.architectures import ARCHITECTURES
from omni.gguf.contents import Contents

_ARCHITECTURE_IDS = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
# The weights that llama.cpp's map lacks, since its converter renames them first. By how transformers' names end.
_RENAMED = {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
}
# Tensors whose rows are those of several weights, in some files.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


def index_of(kind: str, config: dict[str, Any], contents: Contents) -> dict[str, Any]:
    """For each of the model's weights, the arguments of `read_weight`."""
    shapes, depth = _shapes_of(config), config["num_hidden_layers"]
    name_map = gguf.get_tensor_name_map(_ARCHITECTURE_IDS[kind], depth)
    stored_names = {name: _stored_name(name, name_map) for name in shapes}
    _cut_fused(contents, {stored_names[name]: shape[0] for name, shape in shapes.items()})
    index = {}
    for name, stored in stored_names.items():
        is_apart = "gate_up" in stored and stored not in contents
        pieces = [stored.replace("gate_up", half) for half in ("gate", "up")] if is_apart else [stored]
        locations = [contents.take(piece) for piece in pieces]
        if sum(math.prod(each.shape) for each in locations) != math.prod(shapes[name]):
            raise ValueError(f"its {pieces[0]} has the shape {locations[0].shape}, which doesn't fit its settings")
        if len(kinds := {each.kind for each in locations}) > 1:  # joined, they would be held as floats
            raise ValueError(f"its {' and '.join(pieces)} are {' and '.join(sorted(kinds))}, and must have one type")
        changes = [change for change, pattern in ARCHITECTURES[kind].changes.items() if re.search(pattern, name)]
        index[name] = {"locations": locations, "changes": changes, "shape": shapes[name]}
    return index


def _shapes_of(config: dict[str, Any]) -> dict[str, list[int]]:
    """The model itself says which weights these settings call for."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**deepcopy(config)))
    tied = ["lm_head.weight"] if config["tie_word_embeddings"] else []
    return {name: list(weight.shape) for name, weight in model.state_dict().items() if name not in tied}


def _stored_name(name: str, name_map: gguf.TensorNameMap) -> str:
    for ending, stored in _RENAMED.items():
        if name.endswith(f".{ending}"):
            return f"blk.{name.split('.')[2]}.{stored}"
    if (mapped := name_map.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
        raise ValueError(f"its settings call for {name}, for which the gguf package has no name")
    return mapped


def _cut_fused(contents: Contents, heights: Mapping[str, int]) -> None:
    """`heights` are those of the tensors that the model needs."""
    for name in [each for each in heights if each not in contents]:
        for fused, members in _FUSED.items():
            if (whole := name.replace(f".{members[0]}.", f".{fused}.")) in contents:
                pieces = [name.replace(members[0], member) for member in members]
                contents.cut(whole, {piece: heights[piece] for piece in pieces if piece in heights})
