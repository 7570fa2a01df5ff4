"""Reads the folder in which SAELens saves a sparse autoencoder."""

import re
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from safetensors import SafetensorError

from omni.loadables import read_floats
from omni.program.sites import own_name, split_site

_TENSORS = {  # of each kind, beside W_enc, W_dec and b_dec
    "standard": ("b_enc",),
    "jumprelu": ("b_enc", "threshold", "log_threshold"),
    "topk": ("b_enc",),
    "gated": ("b_gate", "b_mag", "r_mag"),
}
_TUNING = ("finetuning_scaling_factor", "scaling_factor")
_HARMLESS_KEYS = re.compile(
    r"dtype|device|reshape_activations|sae_lens(_training)?_version"
    # A checkpoint from the middle of training also has these.
    r"|decoder_init_norm|lp_norm|target_l0|use_sparse_activations|jumprelu_\w+|\w+_coefficient|\w+_warm_up_steps"
)
_HARMLESS_MODEL_OPTIONS = re.compile(
    r"(torch_)?dtype|device(_map)?|n_devices|move_to_device|attn_implementation|trust_remote_code|cache_dir|revision"
    r"|checkpoint_(index|value)|n_ctx|default_(prepend_bos|padding_side)|center_unembed|center_writing_weights"
    r"|low_cpu_mem_usage|local_files_only|use_safetensors|use_cache"
)
# TransformerLens's ways to rewrite a model's weights, and the kinds of site that each changes.
_REWRITES = {
    "fold_ln": ("attn_in", "mlp_in"),
    "fold_value_biases": ("value", "z"),
    "refactor_factored_attn_matrices": ("q", "k", "value", "z", "hook_q", "hook_k"),
}
_CENTERED_KINDS = re.compile(r"resid_\w+|(attn|mlp)_out(_post)?|hook_embed")
_WITH_LAYER_NORM = re.compile(r"gpt2|gpt-j|gpt-neo|pythia|opt-\d|bloom|tiny-?stories|gelu|solu|attn[-_]only", re.I)


class _Activation(msgspec.Struct, forbid_unknown_fields=True):
    k: int | None = None
    signed: bool = False


class _Config(msgspec.Struct):
    """Of version 6 with its metadata, and of those before it, which call a TopK standard and name its activation."""

    architecture: str = "standard"
    d_in: int | None = None
    d_sae: int | None = None
    apply_b_dec_to_input: bool = True
    normalize_activations: str | bool | None = None
    k: int | None = None
    rescale_acts_by_decoder_norm: bool = False
    activation_fn: Literal["relu", "topk"] = "relu"
    activation_fn_kwargs: _Activation | None = None
    model_name: str | None = None
    model_from_pretrained_kwargs: dict[str, Any] | None = None
    hook_name: str | None = None
    hook_head_index: int | None = None


def read_saelens(folder: Path) -> dict[str, Any]:
    """The arguments of a `Features`."""
    try:
        config = _read_config(folder / "cfg.json")
        arguments = _folded(config, read_floats(folder / "sae_weights.safetensors"))
        return arguments | {"site": config.hook_name or None, "head": config.hook_head_index}
    except KeyError as error:
        raise ValueError(f"can't read the autoencoder in {folder}: its weights have no {error}") from None
    except (OSError, ValueError, SafetensorError) as error:
        raise ValueError(f"can't read the autoencoder in {folder}: {error}") from None


def _read_config(path: Path) -> _Config:
    """SAELens computes nothing from the rest of the metadata, nor from the other keys of a version before 6."""
    saved = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any])
    if "metadata" in saved:
        metadata = msgspec.convert(saved.pop("metadata"), dict[str, Any])
        unknown = [key for key in saved if key not in _Config.__struct_fields__ and not _HARMLESS_KEYS.fullmatch(key)]
        if unknown and saved.get("architecture") in _TENSORS:  # any other kind is refused by its own name
            raise ValueError(f"its config sets {', '.join(unknown)}, which isn't followed here")
        saved |= {key: value for key, value in metadata.items() if key.startswith(("hook_", "model_"))}
    if "hook_point" in saved and _WITH_LAYER_NORM.search(str(saved.get("model_name"))):
        # The versions that used this key took TransformerLens's defaults.
        defaults = dict.fromkeys(("center_writing_weights", "fold_ln", "fold_value_biases"), True)
        saved["model_from_pretrained_kwargs"] = defaults | (saved.get("model_from_pretrained_kwargs") or {})
    renamed = {"hook_point": "hook_name", "hook_point_head_index": "hook_head_index"}
    renamed |= {"activation_fn_str": "activation_fn"}
    return msgspec.convert({renamed.get(key, key): value for key, value in saved.items() if value is not None}, _Config)


def _kind_of(config: _Config) -> str:
    kind = "topk" if config.activation_fn == "topk" else config.architecture
    if config.architecture == "abstopk" or (config.activation_fn_kwargs and config.activation_fn_kwargs.signed):
        kind = "signed TopK (abstopk)"
    if kind not in _TENSORS:
        raise ValueError(f"it is a {kind}, and the kinds that are read are {', '.join(_TENSORS)}")
    return kind


def _check_scaling(scaling: str | bool | None) -> None:
    if scaling in (True, "expected_average_only_in"):
        raise ValueError(
            "its normalize_activations is expected_average_only_in, so its inputs need a factor that these files lack. "
            "Fold it in with SAELens's SAE.from_pretrained or fold_activation_norm_scaling_factor, and save it again"
        )
    if scaling not in (None, False, "none"):
        raise ValueError(f"normalize_activations {scaling!r} can't be folded into its weights")


def _reads_centered_rows(config: _Config) -> bool:
    """Refuses any other way in which the model that it was trained on had other states than its checkpoint gives."""
    options, kind = config.model_from_pretrained_kwargs or {}, _kind_of_site(config.hook_name)
    for name, value in options.items():
        if name in _REWRITES:
            if value and kind in (None, *_REWRITES[name]):
                raise ValueError(
                    f"it was trained with {name}, which changes the states at {config.hook_name}. If it was not, or "
                    "once you have folded that into its weights, set it to false in model_from_pretrained_kwargs"
                )
        elif not _HARMLESS_MODEL_OPTIONS.fullmatch(name):
            raise ValueError(f"its model_from_pretrained_kwargs sets {name}, which isn't followed here")
    if not options.get("center_writing_weights") or (kind and not _CENTERED_KINDS.fullmatch(kind)):
        return False
    if kind is None or not _WITH_LAYER_NORM.search(config.model_name or ""):
        raise ValueError(
            "it was trained with center_writing_weights, which TransformerLens applies only to the stream of a model "
            f"with LayerNorm, and it is not known whether that is so of {config.hook_name} in {config.model_name}. "
            "If it is, subtract each column's mean from W_enc. Then set the option to false"
        )
    return True


def _kind_of_site(hook: str | None) -> str | None:
    if not hook:
        return None
    try:
        parts = split_site(own_name(hook))
    except ValueError:  # only the served model knows whether it has this hook
        parts = None
    return parts[0] if parts else hook.rpartition(".")[2]


def _folded(config: _Config, weights: dict[str, np.ndarray]) -> dict[str, Any]:
    kind = _kind_of(config)
    _check_scaling(config.normalize_activations)
    if unknown := sorted(weights.keys() - {"W_enc", "W_dec", "b_dec", *_TENSORS[kind], *_TUNING}):
        raise ValueError(f"it has the tensor {', '.join(unknown)}, which a {kind} autoencoder lacks")
    encoder, decoder = weights["W_enc"], weights["W_dec"]
    if encoder.shape != (config.d_in or len(encoder), config.d_sae or len(decoder)):
        raise ValueError(f"W_enc has shape {list(encoder.shape)}, and [d_in, d_sae] is {[config.d_in, config.d_sae]}")
    threshold, scale, top_k = None, np.ones(len(decoder), np.float32), None
    if kind == "gated":  # its gate opens at one value of its magnitude, which is then a threshold
        gain = np.exp(weights["r_mag"])
        encoder, bias = encoder * gain, weights["b_mag"]
        threshold = np.maximum(bias - gain * weights["b_gate"], 0)
    else:
        bias = weights["b_enc"]
    if kind == "jumprelu":
        threshold = np.maximum(weights["threshold"] if "threshold" in weights else np.exp(weights["log_threshold"]), 0)
    if kind == "topk":
        if (top_k := (config.activation_fn_kwargs or _Activation()).k or config.k) is None:
            raise ValueError("it is a TopK, and its config has no k")
        scale = np.linalg.norm(decoder, axis=1) if config.rescale_acts_by_decoder_norm else scale
    if config.apply_b_dec_to_input:
        bias = bias - weights["b_dec"] @ encoder
    if _reads_centered_rows(config):
        encoder = encoder - encoder.mean(axis=0)
    tuning = next((weights[name] for name in _TUNING if name in weights), 1)
    return {
        "encoder": encoder * scale,
        "bias": bias * scale,
        "threshold": threshold,
        "top_k": top_k,
        "decoder": decoder * (tuning / scale)[:, None],
        "decoder_bias": weights["b_dec"],
    }
