"""What config.json says about a model, and what it rules out."""

import dataclasses
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as _MASKED
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES as _TEXT_TO_TEXT

from omni.checkpoint import Checkpoint
from omni.errors import LaunchError, reraising
from omni.models.formats import format_of

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
SPEECH_FAMILIES = {  # by model type, in `speech/`
    "whisper": "whisper.Whisper",
    "csm": "csm.Csm",
    "dia": "dia.Dia",
    "higgs_audio_v2": "higgs.Higgs",
    "pocket_tts": "pocket_tts.PocketTts",
}
LLAMA_LINE = {"llama", "mistral", "qwen2", "qwen3"}
_LIMIT_NAMES = ("max_position_embeddings", "max_target_positions", "max_seq_len")
# Fields that any model's config may have, and that change none of its states.
_HARMLESS_FIELDS = {
    *("transformers_version", "architectures", "dtype", "initializer_range", "use_cache", "chunk_size_feed_forward"),
    *("output_hidden_states", "return_dict", "id2label", "label2id", "problem_type"),
    *("pad_token_id", "bos_token_id", "eos_token_id"),
}
_DEFAULT_CONTEXT = 32_768  # for a model that states no limit, as recurrent ones need none
_DEFAULT_ENCODER_POSITIONS = 8192  # a step holds a whole prompt, and the Llama line states limits of 32,768 or more
_DEFAULT_SOURCE = 2048  # an encoder reads its source in one step, which others wait for


class UnsupportedError(Exception):
    """Why a model can't be served, as a clause about it: "it is an encoder"."""


@contextmanager
def refusing(checkpoint: Checkpoint, activity: str) -> Iterator[None]:
    """Turn whatever goes wrong during `activity` into one line that names the architecture."""
    try:
        yield
    except (LaunchError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a config or a model class can raise anything
        reason = reason_for(error, activity)
        raise LaunchError(f"can't serve {architecture(checkpoint)} ({checkpoint.name}): {reason}") from error


def reason_for(error: Exception, activity: str) -> str:
    detail = " ".join(str(error).split())
    return detail if isinstance(error, UnsupportedError) else f"{activity} failed with {type(error).__name__}: {detail}"


def checkpoint_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The dtype that the checkpoint declares; float32 if it declares none."""
    name = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype") or "float32"
    if str(name) not in _DTYPES:
        raise LaunchError(
            f"model {checkpoint.name!r} declares dtype {name!r}: use a checkpoint in {', '.join(_DTYPES)}"
        )
    return _DTYPES[name]


def read_config(checkpoint: Checkpoint, trust_remote_code: bool, *, checks_format: bool = True) -> PreTrainedConfig:
    """Parse the config, and refuse what no implementation here can run."""
    with refusing(checkpoint, "reading config.json"):
        _check_origin(checkpoint, trust_remote_code)
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=trust_remote_code)
        text = config.get_text_config()
        if checks_format:
            with reraising(ValueError, UnsupportedError):
                format_of(checkpoint)
        for each in config, text:  # we read the codes ourselves, and transformers sees plain weights
            vars(each).pop("quantization_config", None)
        is_text_to_text = config.model_type in _TEXT_TO_TEXT and not checkpoint.has_processor
        if config.is_encoder_decoder and not (is_text_to_text or config.model_type in SPEECH_FAMILIES):
            raise UnsupportedError("it is an encoder-decoder that reads or writes more than text")
        if getattr(config, "expert_capacity", None):
            raise UnsupportedError("its experts drop the rows past their capacity, so a row would depend on its batch")
        _check_task(checkpoint, config, trust_remote_code)
    return config


def _check_task(checkpoint: Checkpoint, config: PreTrainedConfig, trust_remote_code: bool) -> None:
    if re.search(r"((?<!ForSequence)Classification|ForQuestionAnswering)$", architecture(checkpoint)):
        raise UnsupportedError("it is a classifier of something other than whole texts, and only those run here")
    is_own_code = not is_built_in(checkpoint, trust_remote_code)
    if is_classifier(checkpoint) and (config.is_encoder_decoder or is_own_code):
        kind = "has its own code" if is_own_code else "is an encoder-decoder"
        raise UnsupportedError(
            f"it is a classifier that {kind}, and only transformers' encoders and decoders run as one"
        )
    if _is_bidirectional(config.get_text_config()) and (is_own_code or not is_encoder(config)):
        raise UnsupportedError("its attention is bidirectional, which runs only in transformers' own text encoders")
    if is_encoder(config):
        _check_encoder(config, is_own_code)


def _check_encoder(config: PreTrainedConfig, is_own_code: bool) -> None:
    if is_own_code:
        raise UnsupportedError("it is an encoder with its own code, and only transformers' encoders run here")
    if (kind := str(getattr(config, "position_embedding_type", ""))).startswith("relative_key"):
        raise UnsupportedError(f"it has {kind} position embeddings, which transformers no longer applies")
    if getattr(config, "attention_type", None) == "block_sparse":
        raise UnsupportedError("its attention is sparse only for long prompts, so no start-up check can vouch for it")
    # Under `is_causal`, an encoder's mask in transformers depends on the kind of attention that runs it.
    for name in ("is_causal", "add_cross_attention"):
        if getattr(config, name, False):
            raise UnsupportedError(f"it is an encoder, and its config.json sets {name}: remove that key")


def unknown_fields(config: PreTrainedConfig, known: Collection[str]) -> list[str]:
    """For our own model code: what transformers' code may act on, is not at its default, and is not among `known`.

    A key that the config's class doesn't declare is read by no code there either, but for the two named here.
    """
    if config.is_heterogeneous:
        return ["per_layer_config"]
    fields = dataclasses.fields(CONFIG_MAPPING[config.model_type])
    changed = [each.name for each in fields if getattr(config, each.name, each.default) != each.default]
    changed += ["is_causal"] if getattr(config, "is_causal", None) else []
    return [name for name in changed if name not in known and name not in _HARMLESS_FIELDS]


def is_built_in(checkpoint: Checkpoint, trust_remote_code: bool) -> bool:
    """If not, the checkpoint's own code runs it."""
    return not (trust_remote_code and "auto_map" in checkpoint.config)


def is_classifier(checkpoint: Checkpoint) -> bool:
    return architecture(checkpoint).endswith("ForSequenceClassification")


def is_encoder(config: PreTrainedConfig) -> bool:
    if config.is_encoder_decoder or config.get_text_config() is not config:
        return False
    is_masked = config.model_type in _MASKED and not getattr(config, "is_decoder", False)
    return is_masked or _is_bidirectional(config)


def _is_bidirectional(config: PreTrainedConfig) -> bool:
    return getattr(config, "is_causal", None) is False or getattr(config, "use_bidirectional_attention", None) is True


def context_length(config: PreTrainedConfig, max_model_len: int | None, reserved: int = 0) -> int:
    """The longest sequence to serve: `max_model_len`, or else all the positions that the model has not `reserved`."""
    limit = _position_limit(config.get_text_config(), reserved)
    if max_model_len is None and config.is_encoder_decoder and config.model_type not in SPEECH_FAMILIES:
        return min(limit or _DEFAULT_SOURCE, _DEFAULT_SOURCE)
    if max_model_len is None:
        return short_context(config) or limit or _DEFAULT_CONTEXT
    if max_model_len < 1:
        raise LaunchError(f"--max-model-len is {max_model_len}, but must be at least 1")
    if limit is not None and max_model_len > limit:
        raise LaunchError(
            f"--max-model-len {max_model_len} is past this model's {limit} positions: set it to {limit} or less"
        )
    return max_model_len


def encoder_length(config: PreTrainedConfig, max_model_len: int | None, trained: int | None, reserved: int = 0) -> int:
    """As `context_length`, but by default no longer than the model was `trained` to embed."""
    limit = context_length(config, max_model_len, reserved)
    return max_model_len or min(limit, trained or _DEFAULT_ENCODER_POSITIONS)


def short_context(config: PreTrainedConfig, max_positions: int | None = None) -> int | None:
    """The length past which long RoPE takes other frequencies, for earlier positions too. None if never passed."""
    for rope in _rope_settings(config.get_text_config()):
        if rope["rope_type"] == "longrope":
            length: int = rope["original_max_position_embeddings"]
            return length if max_positions is None or length < max_positions else None
    return None


def architecture(checkpoint: Checkpoint) -> str:
    names = checkpoint.config.get("architectures")
    return str(names[0] if isinstance(names, list) and names else checkpoint.config.get("model_type", "the model"))


def _check_origin(checkpoint: Checkpoint, trust_remote_code: bool) -> None:
    model_type = checkpoint.config.get("model_type")
    if "auto_map" in checkpoint.config:
        # Given a known model type, transformers would run its own class in place of a custom one, without a word.
        built_in = model_type in CONFIG_MAPPING and architecture(checkpoint) in {model_type, *dir(transformers)}
        if not (built_in or trust_remote_code):
            raise UnsupportedError("it brings its own code; read that code, then pass --trust-remote-code")
    elif model_type not in CONFIG_MAPPING:
        raise UnsupportedError(
            f"transformers {transformers.__version__} doesn't know model_type {model_type!r}; a newer release may"
        )


def _position_limit(config: PreTrainedConfig, reserved: int) -> int | None:
    limit = next((value - reserved for name in _LIMIT_NAMES if (value := getattr(config, name, None) or 0) > 0), None)
    for rope in _rope_settings(config):
        if rope["rope_type"] == "yarn" and rope.get("factor"):
            # YaRN is usually switched on by hand, with max_position_embeddings left as it was.
            limit = max(limit or 0, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return limit


def _rope_settings(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """A model has one set of RoPE parameters, one for each type of layer, or none."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [rope for rope in (parameters, *parameters.values()) if isinstance(rope, dict) and "rope_type" in rope]
