"""What the adapter refuses, and why. Paged attention would run many of these, and be silently wrong."""

from typing import Any

from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from omni.models.config import UnsupportedError

_LAYER_TYPES = {"full_attention", "sliding_attention"}
# The arguments that paged attention applies, then those that have no bearing on its result.
_KNOWN_ARGUMENTS = {"scaling", "sliding_window", "softcap", "is_causal"} | {
    "dropout",
    "position_ids",
    "use_cache",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "deterministic",
}


def check_config(config: PreTrainedConfig) -> None:
    text = config.get_text_config()
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        raise UnsupportedError("it is an encoder, and of those only BERT, RoBERTa and XLM-R run here")
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and "AutoModelForCausalLM" not in getattr(
        config, "auto_map", ()
    ):
        raise UnsupportedError("transformers has no causal language model for it")
    if others := set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES:
        raise UnsupportedError(
            f"it has {' and '.join(sorted(others))} layers; only full and sliding attention run here"
        )
    if getattr(text, "attention_chunk_size", None):
        raise UnsupportedError("it has chunked attention; only full and sliding attention run here")
    if getattr(text, "hidden_size_per_layer_input", None):
        # Given rows, such a model searches its whole embedding table for each one's token id.
        raise UnsupportedError("it has per-layer embeddings, which need token ids where the adapter passes rows")


def check_modules(model: PreTrainedModel) -> None:
    """Needs no weights, so `model` may be on the meta device."""
    body = model.get_decoder()
    if getattr(body.config, "alibi", False) or any("alibi" in name for name in dir(type(body))):
        raise UnsupportedError("it has ALiBi position biases, which paged attention doesn't apply")
    for module in body.modules():
        if isinstance(module, nn.Conv1d | nn.RNNBase):
            raise UnsupportedError("it has convolution or recurrent layers, whose state a KV cache doesn't hold")
        if getattr(module, "sinks", None) is not None:
            raise UnsupportedError("it has attention sinks, which paged attention doesn't apply")
        if hasattr(module, "qk_head_dim") and hasattr(module, "v_head_dim"):
            _check_head_dims(module.qk_head_dim, module.v_head_dim)
    if not body.is_backend_compatible():
        raise UnsupportedError("its code doesn't let attention be replaced through transformers' AttentionInterface")
    find_blocks(body)


def check_attention_call(module: nn.Module, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> None:
    if unknown := sorted(
        name for name, given in arguments.items() if given is not None and name not in _KNOWN_ARGUMENTS
    ):
        raise UnsupportedError(f"its attention takes {', '.join(unknown)}, which paged attention doesn't apply")
    if arguments.get("is_causal") is False or getattr(module, "is_causal", None) is False:
        raise UnsupportedError("its attention is not causal")
    _check_head_dims(key.shape[-1], value.shape[-1])


def find_blocks(body: PreTrainedModel) -> nn.ModuleList:
    for child in body.children():
        if isinstance(child, nn.ModuleList) and len(child) == body.config.num_hidden_layers:
            return child
    raise UnsupportedError("its layers are not one list of blocks, so they can't be numbered")


def _check_head_dims(key_dim: object, value_dim: object) -> None:
    if key_dim != value_dim:
        raise UnsupportedError(f"its keys have {key_dim} dimensions a head and its values {value_dim}, as in MLA")
