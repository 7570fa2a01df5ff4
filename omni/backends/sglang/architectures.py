"""What no check at start-up can show: where SGLang is known to compute a model unlike transformers.

`python -m benchmarks sglang-census` finds these.
"""

import logging
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import msgspec

from omni.backends.sglang.arguments import attention_backend, passed_settings, takes_adapters
from omni.checkpoint import Checkpoint
from omni.config import ServerConfig
from omni.errors import LaunchError, reraising
from omni.models.config import SPEECH_FAMILIES, is_classifier, is_encoder, read_config
from omni.runner.torch_device import resolve_device

logger = logging.getLogger(__name__)

# Not "dynamic": SGLang stretches its frequencies for the longest context, even in a short one.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
# By type: sites that are there, and are not the tensors that transformers has at that place.
_WITHHELD_KINDS = {
    "opt": ("q", "resid_mid"),  # its queries are scaled later, and its norms may follow the additions
    **dict.fromkeys(("llama4", "llama4_text"), ("q", "k")),  # their columns are reordered as the weights load
    **dict.fromkeys(("gemma3", "gemma3n", "gemma4", "gemma4_unified"), ("q", "k")),  # they count positions from 1
}
_WAY_OUT = "use --backend native"


class Model:
    """A checkpoint as SGLang will read it, given the settings of --sglang-arg. Refuses one that it would get wrong."""

    def __init__(self, checkpoint: Checkpoint, config: ServerConfig) -> None:
        self._name, self._asked_length, settings = checkpoint.name, config.max_model_len, passed_settings(config)
        if checkpoint.gguf is not None:
            raise LaunchError(f"a GGUF file is not supported on the SGLang backend: {_WAY_OUT}")
        whole = read_config(checkpoint, config.trust_remote_code, checks_format=False)  # SGLang reads the weights
        if is_classifier(checkpoint):
            raise LaunchError(f"{self._name} is a classifier, whose head the SGLang backend can't run: {_WAY_OUT}")
        if checkpoint.read_json("modules.json", list) or is_encoder(whole):
            raise LaunchError(f"{self._name} is an embedding model, whose pooling SGLang would not follow: {_WAY_OUT}")
        if whole.is_encoder_decoder:
            raise LaunchError(f"{self._name} is an encoder-decoder, which the SGLang backend can't read: {_WAY_OUT}")
        if whole.model_type in SPEECH_FAMILIES:
            raise LaunchError(f"{self._name} is a speech model, which the SGLang backend can't run: {_WAY_OUT}")
        whole.update(_overrides(settings))
        self._config: Any = whole.get_text_config()
        self.num_layers: int = self._config.num_hidden_layers
        self.withheld_kinds = _WITHHELD_KINDS.get(whole.model_type, ())
        slides = "sliding_attention" in (getattr(self._config, "layer_types", None) or ["sliding_attention"])
        self.window: int | None = getattr(self._config, "sliding_window", None) if slides else None
        device = resolve_device(config.device)
        is_quantized = checkpoint.quantization_config or "quantization" in settings  # those kernels take only 16 bits
        self.dtype = "float32" if config.dtype == "auto" and device == "cpu" and not is_quantized else config.dtype
        for feature in self._miscomputed(attention_backend(config, device)):
            raise LaunchError(f"{self._name} has {feature}, which SGLang computes unlike transformers: {_WAY_OUT}")
        if self._config.model_type == "llama4_text" and takes_adapters(config):
            raise LaunchError(f"SGLang reorders the queries and keys of {self._name}, but not an adapter's: {_WAY_OUT}")

    def max_model_len(self, window: int | None) -> int | None:
        """None leaves the choice to SGLang. `window` is that of its own model, and is known once it has started."""
        asked, (longest, reason) = self._asked_length, min(self._context_limits(window), default=(None, ""))
        if longest is None or (asked or self._config.max_position_embeddings) <= longest:
            return asked
        limit = f"SGLang computes {self._name} rightly for only {longest} tokens, since {reason}"
        if asked is not None:
            raise LaunchError(f"--max-model-len is {asked}, but {limit}: lower it")
        logger.warning("%s, so that is the context length", limit)
        return longest

    def _ropes(self) -> list[dict[str, Any]]:
        """One for the model, or one for each type of layer."""
        rope = getattr(self._config, "rope_parameters", None) or {}
        return [rope] if "rope_type" in rope else [each for each in rope.values() if isinstance(each, dict)]

    def _miscomputed(self, attention: str | None) -> Iterator[str]:
        config = self._config
        if getattr(config, "mlp_bias", False):
            yield "mlp_bias"
        if config.model_type in ("gptj", "phi") or getattr(config, "lm_head_bias", False):
            yield "a bias in its LM head"
        if config.model_type == "glm4_moe_lite" and ("sparse", "dense") in pairwise(config.mlp_layer_types):
            yield "a dense MLP after a mixture of experts"
        if config.model_type == "exaone4" and config.rms_norm_eps != 1e-6:
            yield "norms of its queries and keys whose epsilon is not 1e-6"
        if attention == "torch_native" and getattr(config, "attn_logit_softcapping", None):
            yield "soft-capped attention on the torch_native backend"
        if self.dtype == "float32" and getattr(config, "hidden_act", None) == "xielu":
            yield "the xIELU activation in float32"
        yield from (
            f"RoPE of the type {each['rope_type']}" for each in self._ropes() if each["rope_type"] not in _ROPE_TYPES
        )

    def _context_limits(self, window: int | None) -> Iterator[tuple[int, str]]:
        if self.window and window != self.window:
            yield min(self.window, window or self.window), "it ignores or misreads the model's sliding window"
        for rope in self._ropes():
            if rope["rope_type"] == "longrope":
                yield rope["original_max_position_embeddings"], "a longer request changes the RoPE of its whole batch"
            if rope.get("llama_4_scaling_beta"):
                yield rope["original_max_position_embeddings"], "it doesn't scale the queries past them"


def _overrides(settings: Mapping[str, str]) -> dict[str, Any]:
    with reraising(msgspec.DecodeError, LaunchError, "--sglang-arg json_model_override_args must be a JSON object"):
        return msgspec.json.decode(settings.get("json_model_override_args", "{}"), type=dict[str, Any])
