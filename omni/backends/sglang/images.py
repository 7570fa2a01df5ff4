"""Images pass our own checks and the checkpoint's processor. SGLang gets the tensors, and encodes them itself."""

from collections.abc import Sequence

import numpy as np
import torch

from omni.checkpoint import Checkpoint
from omni.models.multimodal.processor import PretrainedProcessor, load_processor
from omni.program.computation import InputRows

# Those for which SGLang takes a processor's tensors beside our token ids, and then computes what transformers does.
IMAGE_TYPES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_OF_THE_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


def image_processor(checkpoint: Checkpoint, trust_remote_code: bool) -> PretrainedProcessor | None:
    if checkpoint.config.get("model_type") not in IMAGE_TYPES or not checkpoint.has_processor:
        return None
    processor = PretrainedProcessor(load_processor(checkpoint, trust_remote_code))
    processor.token_ids = {processor.tokenizer.convert_tokens_to_ids(processor.placeholders["image"].token)}
    processor.settle(dict.fromkeys(processor.placeholders.keys() - {"image"}, "the SGLang backend takes only images"))
    return processor


def joined_tensors(images: Sequence[InputRows]) -> dict[str, np.ndarray]:
    """As if the processor had been given them all at once."""
    inputs = [each.content.inputs for each in images]
    names = inputs[0].keys() - _OF_THE_TEXT if inputs else ()
    return {name: torch.cat([each[name] for each in inputs]).numpy() for name in names}
