"""Models that hear or speak. A family's file is imported only to serve it."""

from importlib import import_module
from typing import TYPE_CHECKING

from transformers import PreTrainedConfig

from omni.checkpoint import Checkpoint
from omni.models.config import SPEECH_FAMILIES, UnsupportedError

if TYPE_CHECKING:
    from omni.models.transformers.family import Family

_TALKERS = {"qwen3_omni_moe": "qwen3_talker.Qwen3Talker", "qwen2_5_omni": "qwen2_5_talker.Qwen25Talker"}


def family_of(checkpoint: Checkpoint, config: PreTrainedConfig) -> "Family | None":
    is_decoder_alone = config.model_type == "whisper" and not config.is_encoder_decoder
    if is_decoder_alone or config.model_type not in SPEECH_FAMILIES:
        return None
    return _built(SPEECH_FAMILIES[config.model_type], checkpoint, config)


def talker_of(checkpoint: Checkpoint, config: PreTrainedConfig) -> "Family":
    if config.model_type not in _TALKERS:
        raise UnsupportedError(f"it is a {config.model_type}, and only Qwen3-Omni and Qwen2.5-Omni have a talker")
    return _built(_TALKERS[config.model_type], checkpoint, config)


def _built(path: str, checkpoint: Checkpoint, config: PreTrainedConfig) -> "Family":
    module, name = path.split(".")
    return getattr(import_module(f"{__name__}.{module}"), name)(checkpoint, config)
