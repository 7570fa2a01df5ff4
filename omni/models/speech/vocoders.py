"""The codecs that follow Qwen's talkers. Each reads only its own tensors of the checkpoint."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as qwen3

from omni.checkpoint import Checkpoint
from omni.kernels import kernels_for
from omni.kernels.interface import Kernels
from omni.kernels.upload import upload
from omni.models.config import read_config, refusing
from omni.models.live_weights import LiveWeights
from omni.models.speech import talker_of
from omni.models.speech.causal_codec import CausalCodec
from omni.models.speech.codec import Codec, CodecStream, samples_of
from omni.models.speech.qwen2_5_talker import read_speakers
from omni.models.transformers.products import load_module
from omni.models.tuned.parts import PartLoader
from omni.models.weights import StoredWeights
from omni.options.speech import QWEN_SAMPLE_RATE


def load_vocoder(checkpoint: Checkpoint, kernels: Kernels) -> Codec:
    config: Any = read_config(checkpoint, trust_remote_code=False)
    with refusing(checkpoint, "loading its vocoder"):
        talker_of(checkpoint, config)
        if config.model_type == "qwen3_omni_moe":
            model = _load(checkpoint, qwen3.Qwen3OmniMoeCode2Wav, config.code2wav_config, "code2wav.", kernels)
            return _code2wav(model, kernels)
        kernels = kernels_for(kernels.device, torch.float32)  # as transformers runs it, whatever the checkpoint's dtype
        model = _load(
            checkpoint, transformers.Qwen2_5OmniToken2WavModel, config.token2wav_config, "token2wav.", kernels
        )
        return _Token2Wav(model, read_speakers(checkpoint))


def _load(checkpoint: Checkpoint, kind: Any, config: Any, prefix: str, kernels: Kernels) -> Any:
    stored = StoredWeights(checkpoint, kernels.device)
    model = load_module(kind, config, PartLoader(stored, LiveWeights(kernels), {"": prefix}))
    stored.check_all_read(lambda name: not name.startswith(prefix))
    return model


def _code2wav(model: Any, kernels: Kernels) -> Codec:
    def run(frames: Tensor) -> Tensor:
        return model(frames.mT)

    sizes = QWEN_SAMPLE_RATE / model.total_upsample, model.config.num_quantizers
    codec = CausalCodec(run, model.pre_transformer, kernels, *sizes)
    for module in model.modules():
        if isinstance(module, qwen3.Qwen3OmniMoeCausalConvNet):
            codec.resume(module, module.conv, module.padding)
        elif isinstance(module, qwen3.Qwen3OmniMoeCausalTransConvNet):
            # It trims the outputs that lack a neighbouring input, so it needs no padding at the start.
            codec.resume(module, module.forward, module.left_pad // module.conv.stride[0], pads=False)
    return codec


class _Token2Wav(Codec):
    """Each of its dozens of passes looks further ahead, so a frame's sound depends on seconds of later ones.

    It therefore decodes a stream once that has ended.
    """

    lookahead = sys.maxsize
    max_streams = 1

    def __init__(self, model: Any, speakers: dict[str, dict[str, Any]]) -> None:
        super().__init__(0, 1)
        self._model, self._speakers = model, speakers
        self._device = next(model.parameters()).device

    def shape_of(self, stream: CodecStream, count: int) -> CodecStream:
        return stream

    def sounds(self, streams: Sequence[CodecStream], count: int) -> Sequence[np.ndarray]:
        (stream,) = streams
        voice = (self._speakers[stream.speaker][name].to(self._device, torch.float32) for name in ("cond", "ref_mel"))
        torch.manual_seed(stream.seed % 2**64)  # it draws its own noise
        return samples_of(self._model(upload(np.array(stream.frames), self._device).T, *voice).reshape(1, -1))
