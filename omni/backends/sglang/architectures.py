"""The models that SGLang is known to compute as transformers does. Each is tested against it; the rest are refused."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from omni.checkpoint import Checkpoint
from omni.errors import LaunchError, reraising

logger = logging.getLogger(__name__)


class Architecture(msgspec.Struct, frozen=True, kw_only=True):
    """Where the parts of SGLang's model are, and what it gets wrong."""

    decoder: str = "model"
    blocks: str = "layers"
    final_norm: str = "norm"
    ignores_window: bool = False  # it attends to the whole context, whatever `sliding_window` says


ARCHITECTURES = {
    "ArceeForCausalLM": Architecture(),
    "GemmaForCausalLM": Architecture(),
    "Gemma3ForCausalLM": Architecture(),
    "Gemma3ForConditionalGeneration": Architecture(decoder="language_model.model"),
    "Glm4ForCausalLM": Architecture(),
    "Glm4MoeForCausalLM": Architecture(),
    "GPT2LMHeadModel": Architecture(decoder="transformer", blocks="h", final_norm="ln_f"),
    "GraniteForCausalLM": Architecture(),
    "GraniteMoeForCausalLM": Architecture(),
    "LlamaForCausalLM": Architecture(),
    "Ministral3ForCausalLM": Architecture(ignores_window=True),
    "MistralForCausalLM": Architecture(ignores_window=True),
    "MixtralForCausalLM": Architecture(ignores_window=True),
    "Olmo2ForCausalLM": Architecture(),
    "OlmoeForCausalLM": Architecture(),
    "Phi3ForCausalLM": Architecture(ignores_window=True),
    "Qwen2ForCausalLM": Architecture(ignores_window=True),
    "Qwen3ForCausalLM": Architecture(ignores_window=True),
    "Qwen3MoeForCausalLM": Architecture(ignores_window=True),
    "Starcoder2ForCausalLM": Architecture(ignores_window=True),
}
# Not "dynamic": SGLang stretches its frequencies for the longest context, even in a short one.
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope")

_WAY_OUT = "use --backend native"


class Model:
    """A checkpoint as SGLang will read it, given the settings of --sglang-arg. Refuses one that it may get wrong."""

    def __init__(self, checkpoint: Checkpoint, settings: Mapping[str, str]) -> None:
        self._name = checkpoint.name
        fields = checkpoint.config | _overrides(settings)
        self.architecture = self._find_architecture(fields.get("architectures") or [])
        if checkpoint.read_json("modules.json", list):
            raise LaunchError(f"{self._name} is an embedding model, whose pooling SGLang would not follow: {_WAY_OUT}")
        if settings.get("model_impl", "auto") not in ("auto", "sglang"):
            raise LaunchError(
                f"--sglang-arg model_impl={settings['model_impl']} is not supported, since only SGLang's own models "
                f"are tested: leave it out, or {_WAY_OUT}"
            )
        self._config = self._with_defaults(fields)
        self.num_layers: int = self._config.num_hidden_layers
        for feature in self._untested_features():
            raise LaunchError(f"{self._name} has {feature}, which SGLang computes unlike transformers: {_WAY_OUT}")

    def max_model_len(self, asked: int | None) -> int | None:
        """The context to launch with. None leaves the choice to SGLang."""
        longest, reason = min(self._context_limits(), default=(None, ""))
        if longest is None or (asked or self._config.max_position_embeddings) <= longest:
            return asked
        limit = f"SGLang computes {self._name} rightly for only {longest} tokens, since {reason}"
        if asked is not None:
            raise LaunchError(f"--max-model-len is {asked}, but {limit}: lower it")
        logger.warning("%s, so that is the context length", limit)
        return longest

    def _find_architecture(self, names: list[str]) -> Architecture:
        if not names or any(name not in ARCHITECTURES for name in names):
            raise LaunchError(
                f"{self._name} has the architecture {', '.join(map(str, names)) or 'none'}, which is not tested on "
                f"the SGLang backend: {_WAY_OUT}. SGLang serves {', '.join(ARCHITECTURES)}"
            )
        return ARCHITECTURES[names[0]]

    def _with_defaults(self, fields: dict[str, Any]) -> Any:
        from transformers import AutoConfig  # slow

        try:
            return AutoConfig.for_model(**fields).get_text_config()
        except Exception as error:  # its validators' errors share no base class
            reason = " ".join(str(error).split())[:300]
            raise LaunchError(f"transformers can't read the config of {self._name}: {reason}") from None

    def _ropes(self) -> list[dict[str, Any]]:
        """One for the model, or one for each type of layer."""
        rope = getattr(self._config, "rope_parameters", None) or {}
        return [rope] if "rope_type" in rope else [each for each in rope.values() if isinstance(each, dict)]

    def _untested_features(self) -> Iterator[str]:
        if getattr(self._config, "mlp_bias", False):
            yield "mlp_bias"
        for rope in self._ropes():
            if rope["rope_type"] not in ROPE_TYPES:
                yield f"RoPE of the type {rope['rope_type']}"

    def _context_limits(self) -> Iterator[tuple[int, str]]:
        config = self._config
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        if self.architecture.ignores_window and slides and config.sliding_window:
            yield config.sliding_window, "it ignores the model's sliding window"
        for rope in self._ropes():
            if rope["rope_type"] == "longrope":
                yield rope["original_max_position_embeddings"], "a longer request changes the RoPE of its whole batch"
            if rope.get("llama_4_scaling_beta"):
                yield rope["original_max_position_embeddings"], "it doesn't scale the queries past them"


def _overrides(settings: Mapping[str, str]) -> dict[str, Any]:
    with reraising(msgspec.DecodeError, LaunchError, "--sglang-arg json_model_override_args must be a JSON object"):
        return msgspec.json.decode(settings.get("json_model_override_args", "{}"), type=dict[str, Any])
