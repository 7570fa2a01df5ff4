"""Models that hear or speak. Each file is one family, and is imported only to serve it."""

from importlib import import_module
from typing import TYPE_CHECKING

from transformers import PreTrainedConfig

from omni.checkpoint import Checkpoint
from omni.models.config import SPEECH_FAMILIES

if TYPE_CHECKING:
    from omni.models.transformers.family import Family


def family_of(checkpoint: Checkpoint, config: PreTrainedConfig) -> "Family | None":
    is_decoder_alone = config.model_type == "whisper" and not config.is_encoder_decoder
    if is_decoder_alone or config.model_type not in SPEECH_FAMILIES:
        return None
    module, name = SPEECH_FAMILIES[config.model_type].split(".")
    family: Family = getattr(import_module(f"{__name__}.{module}"), name)(checkpoint, config)
    return family
