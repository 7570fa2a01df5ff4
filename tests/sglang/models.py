"""A tiny model of any causal type on real SGLang, compared with transformers at every layer and site that it offers."""

import json
import re

from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, Gemma3ImageProcessor, Gemma3Processor

from omni import LaunchError
from tests.model_types import Trial, check_sites, check_updates, load_reference, save_tiny_type, try_in_server
from tests.sglang.servers import prompt_of, serve_on_sglang
from tests.tiny_models import rope

_LONGEST = 96  # of the trial's requests
_YARN = rope("yarn", factor=8.0, original_max_position_embeddings=64, mscale=1.0, mscale_all_dim=1.0)
# SGLang's code expects what published checkpoints have, which transformers' default configs may not.
_SHAPES = {
    **{name: {"num_key_value_heads": 4} for name in ("olmo", "olmoe", "phi")},
    **{name: {"rope_parameters": _YARN} for name in ("deepseek_v2", "deepseek_v3")},
    "glm4_moe_lite": {"rope_parameters": _YARN, "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "gemma3_text": {
        "rope_parameters": {"full_attention": rope("linear", factor=8.0), "sliding_attention": rope("default")}
    },
    "gemma2": {"attn_logit_softcapping": None},
    "exaone4": {"rms_norm_eps": 1e-6},
    "gemma4_text": {"global_head_dim": 32},
    "llama4_text": {"use_qk_norm": False},  # SGLang rounds that norm's result to bfloat16
}
_FIELDS = {
    "deepseek_v2": {
        "moe_layer_freq": 1,
        "topk_method": "greedy",
        "scoring_func": "softmax",
        "n_group": 1,
        "topk_group": 1,
    },
    "deepseek_v3": {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "exaone4": {"sliding_window_pattern": "LG"},
    "exaone_moe": {"is_moe_layer": [False, True, False, True], "sliding_window_pattern": "LG"},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "glm4_moe_lite": {"first_k_dense_replace": 1, "moe_layer_freq": 1, "topk_method": "noaux_tc"},
    "qwen3_5_text": {"full_attention_interval": 2},
    "minimax_m2": {"scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True, "rotary_dim": 16},
}
_NEED_TRITON = ("exaone4", "exaone_moe", "gemma4_text", "gpt_oss")  # SGLang gives them no plain torch attention
TRITON = {"sglang_arg": ["attention_backend=triton"]}


def save_as_published(name, folder, **overrides):
    model_type = name.partition(":")[0]
    save_tiny_type(name, folder, **_SHAPES.get(model_type, {}) | overrides)
    path = folder / "config.json"
    config = re.sub(r'"rope_theta": [\d.]+', '"rope_theta": 700.0', path.read_text())  # so that no default can match it
    path.write_text(json.dumps(json.loads(config) | _FIELDS.get(model_type, {})))
    if model_type == "gemma3":
        _mend_gemma3(folder)
    return folder


def _mend_gemma3(folder):
    """SGLang wants a processor, and can't read the tower under the names that transformers now saves. Text skips it."""
    weights = load_file(path := folder / "model.safetensors")
    weights = {name: each for name, each in weights.items() if "vision_tower" not in name}
    save_file(weights, path, {"format": "pt"})
    markers = {"boi_token": "<|im_start|>", "eoi_token": "<|im_end|>", "image_token": "<|endoftext|>"}
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=markers)
    Gemma3Processor(Gemma3ImageProcessor(), tokenizer).save_pretrained(folder)


def try_on_sglang(name, folder, **settings):
    """A model whose window SGLang misses is served only within it, so it is then tried with a longer one."""
    if name.partition(":")[0] in _NEED_TRITON and "device" not in settings:
        return _try_briefly(save_as_published(name, folder), **settings)
    try:
        return try_in_server(save_as_published(name, folder), serve_on_sglang, max_model_len=_LONGEST, **settings)
    except LaunchError as error:
        if "the model's sliding window" not in str(error):
            raise
    return try_in_server(save_as_published(name, folder, sliding_window=_LONGEST + 1), serve_on_sglang, **settings)


def _try_briefly(folder, **settings):
    """Triton's interpreter takes minutes for the whole trial. This is one prompt, longer than a window."""
    with serve_on_sglang(model=str(folder), kv_cache_tokens=512, allow_load=True, **TRITON | settings) as client:
        site_kinds = check_sites(client, load_reference(folder), prompt := prompt_of(15, 0))
        check_updates(client, folder, prompt)
        return Trial(None, 0, client.stats().cached_tokens, site_kinds)
