"""Reads the folder in which SAELens saves a sparse autoencoder or a transcoder."""

import re
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from omni.loadables import read_floats
from omni.loadables.source import Reading, Source, check_keys, check_tensors, matrix_shape, read_json
from omni.program.sites import own_name, split_site

_TENSORS = {  # of each kind, with a value for each feature
    "standard": ("b_enc",),
    "jumprelu": ("b_enc", "threshold"),
    "topk": ("b_enc",),
    "gated": ("b_gate", "b_mag", "r_mag"),
}
_TRANSCODERS = {  # the kind of autoencoder that each encodes like
    "transcoder": "standard",
    "skip_transcoder": "standard",
    "jumprelu_transcoder": "jumprelu",
    "jumprelu_skip_transcoder": "jumprelu",
    "topk_transcoder": "topk",
    "topk_skip_transcoder": "topk",
}
# What SAELens's list of releases sets for these repositories, whatever their own configs say.
_CENTERED = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
_RELEASE_SETTINGS: dict[str, dict[str, Any]] = {
    "jbloom/GPT2-Small-SAEs-Reformatted": _CENTERED,
    "jbloom/GPT2-Small-Feature-Splitting-Experiment-Layer-8": _CENTERED,
    "tommmcgrath/gpt2-small-mlp-out-saes": _CENTERED,
    "JoshEngels/Mistral-7B-Residual-Stream-SAEs": {"normalize_activations": "constant_norm_rescale"},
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
    d_out: int | None = None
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
    hook_name_out: str | None = None
    hook_head_index_out: int | None = None

    @property
    def is_transcoder(self) -> bool:
        return self.architecture in _TRANSCODERS


def read_saelens(source: Source, file: Path) -> Reading:
    config = _read_config(source)
    if config.hook_head_index_out is not None:
        raise ValueError("its config sets hook_head_index_out, and a decoder can write only a whole site here")
    arguments = _folded(config, read_floats(file)) | {"site": config.hook_name or None, "head": config.hook_head_index}
    if config.is_transcoder or config.hook_name_out != config.hook_name:
        arguments["output_site"] = config.hook_name_out or None
    return Reading(arguments, config.is_transcoder)


def _read_config(source: Source) -> _Config:
    """SAELens computes nothing from the rest of the metadata, nor from the other keys of a version before 6."""
    if (saved := read_json(source, "cfg.json")) is None:
        raise ValueError("it has SAELens's sae_weights.safetensors, and no cfg.json")
    if "metadata" in saved:
        metadata = msgspec.convert(saved.pop("metadata"), dict[str, Any])
        if saved.get("architecture") in (*_TENSORS, *_TRANSCODERS):  # any other kind is refused by its own name
            check_keys(saved, (*_Config.__struct_fields__, *filter(_HARMLESS_KEYS.fullmatch, saved)))
        saved |= {key: value for key, value in metadata.items() if key.startswith(("hook_", "model_"))}
    saved |= _release_settings(source.location)
    if "hook_point" in saved and _WITH_LAYER_NORM.search(str(saved.get("model_name"))):
        # The versions that used this key took TransformerLens's defaults.
        defaults = dict.fromkeys(("center_writing_weights", "fold_ln", "fold_value_biases"), True)
        saved["model_from_pretrained_kwargs"] = defaults | (saved.get("model_from_pretrained_kwargs") or {})
    renamed = {"hook_point": "hook_name", "hook_point_head_index": "hook_head_index"}
    renamed |= {"activation_fn_str": "activation_fn"}
    return msgspec.convert({renamed.get(key, key): value for key, value in saved.items() if value is not None}, _Config)


def _release_settings(location: str) -> dict[str, Any]:
    """Those of a repository whose name is a part of this path, as it is in a clone and in the hub's cache."""
    parts = location.lower().replace("--", "/").split("/")
    return next((each for name, each in _RELEASE_SETTINGS.items() if name.partition("/")[2].lower() in parts), {})


def _kind_of(config: _Config) -> str:
    kind = "topk" if config.activation_fn == "topk" else _TRANSCODERS.get(config.architecture, config.architecture)
    if config.architecture == "abstopk" or (config.activation_fn_kwargs and config.activation_fn_kwargs.signed):
        kind = "signed TopK (abstopk)"
    if kind not in _TENSORS:
        raise ValueError(f"it is a {kind}, and the kinds that are read are {', '.join([*_TENSORS, *_TRANSCODERS])}")
    if config.is_transcoder and config.apply_b_dec_to_input:
        raise ValueError(f"it is a {config.architecture} with apply_b_dec_to_input, which SAELens refuses too")
    return kind


def _check_scaling(config: _Config) -> None:
    scaling = config.normalize_activations
    if scaling in (True, "expected_average_only_in") and not config.is_transcoder:  # SAELens can't fold it into those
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
            for hook in config.hook_name, config.hook_name_out or config.hook_name:
                if value and _kind_of_site(hook) in (None, *_REWRITES[name]):
                    raise ValueError(
                        f"it was trained with {name}, which changes the states at {hook}. If it was not, or once you "
                        "have folded that into its weights, set it to false in model_from_pretrained_kwargs"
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


def _check_weights(config: _Config, kind: str, weights: dict[str, np.ndarray]) -> None:
    width, count = matrix_shape(weights, "W_enc")
    if (width, count) != (config.d_in or width, config.d_sae or count):
        raise ValueError(f"W_enc has shape {[width, count]}, and [d_in, d_sae] is {[config.d_in, config.d_sae]}")
    output_width = config.d_out or width
    shapes = {"W_enc": (width, count), "W_dec": (count, output_width), "b_dec": (output_width,)}
    shapes |= dict.fromkeys((*_TENSORS[kind], *(weights.keys() & _TUNING)), (count,))
    if config.architecture.endswith("skip_transcoder"):
        shapes["W_skip"] = output_width, width
    check_tensors(weights, shapes)


def _folded(config: _Config, weights: dict[str, np.ndarray]) -> dict[str, Any]:
    kind = _kind_of(config)
    _check_scaling(config)
    if kind == "jumprelu" and "log_threshold" in weights and "threshold" not in weights:  # from the middle of training
        weights["threshold"] = np.exp(weights.pop("log_threshold"))
    _check_weights(config, kind, weights)
    encoder, decoder = weights["W_enc"], weights["W_dec"]
    skip = weights["W_skip"].T if "W_skip" in weights else None
    threshold, scale, top_k = None, np.ones(len(decoder), np.float32), None
    if kind == "gated":  # its gate opens at one value of its magnitude, which is then a threshold
        gain = np.exp(weights["r_mag"])
        encoder, bias = encoder * gain, weights["b_mag"]
        threshold = np.maximum(bias - gain * weights["b_gate"], 0)
    else:
        bias = weights["b_enc"]
    if kind == "jumprelu":
        threshold = np.maximum(weights["threshold"], 0)
    if kind == "topk":
        if (top_k := (config.activation_fn_kwargs or _Activation()).k or config.k) is None:
            raise ValueError("it is a TopK, and its config has no k")
        scale = np.linalg.norm(decoder, axis=1) if config.rescale_acts_by_decoder_norm else scale
    if config.apply_b_dec_to_input:
        bias = bias - weights["b_dec"] @ encoder
    if _reads_centered_rows(config):
        encoder = encoder - encoder.mean(axis=0)
        skip = None if skip is None else skip - skip.mean(axis=0)
    tuning = next((weights[name] for name in _TUNING if name in weights), 1)
    return {
        "encoder": encoder * scale,
        "bias": bias * scale,
        "threshold": threshold,
        "top_k": top_k,
        "decoder": decoder * (tuning / scale)[:, None],
        "decoder_bias": weights["b_dec"],
        "skip": skip,
    }
