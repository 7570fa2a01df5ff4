"""transformers' Code2Wav, a piece at a time. Each layer carries on from where the last piece left it, so nothing is
computed twice, and the pieces join into exactly what one whole call gives."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import (
    Qwen3OmniMoeCausalConvNet,
    Qwen3OmniMoeCausalTransConvNet,
    Qwen3OmniMoeCode2Wav,
)

from omni.models.transformers.products import load_module
from omni.qwen3_omni.speech_parts import SpeechParts, run_cached


class Carry(NamedTuple):
    """What one stream's next piece needs from the earlier ones. It doesn't grow with the stream."""

    attention: DynamicCache
    tails: dict[nn.Module, Tensor]  # each convolution's last inputs


class _Resuming(nn.Module):
    """A convolution that sees the end of the last piece before this one."""

    def __init__(self, convolution: nn.Module, reach: int, starts_on_zeros: bool) -> None:
        super().__init__()
        self.convolution = convolution
        self.tails: dict[nn.Module, Tensor] = {}
        self._reach = reach
        self._first_padding = reach if starts_on_zeros else 0

    def forward(self, inputs: Tensor) -> Tensor:
        tail = self.tails.get(self)
        if tail is None:
            tail = inputs.new_zeros(*inputs.shape[:2], self._first_padding)
        inputs = torch.cat([tail, inputs], dim=2)
        self.tails[self] = inputs[..., inputs.shape[2] - self._reach :].clone()
        outputs: Tensor = self.convolution(inputs)
        return outputs


class StreamingVocoder:
    """Decodes one piece at a time, of any number of streams."""

    def __init__(self, parts: SpeechParts) -> None:
        self._device = parts.kernels.device
        self._model: Any = load_module(Qwen3OmniMoeCode2Wav, parts.config.code2wav_config, parts.within("code2wav."))
        parts.check_all_read("code2wav.")
        self._convolutions = []
        for name, module in list(self._model.named_modules()):
            if isinstance(module, Qwen3OmniMoeCausalConvNet):
                resuming = _Resuming(module.conv, module.padding, starts_on_zeros=True)
            elif isinstance(module, Qwen3OmniMoeCausalTransConvNet):
                # It trims the outputs that lack a neighbouring input, so it needs no padding at the start.
                resuming = _Resuming(module, module.left_pad // module.conv.stride[0], starts_on_zeros=False)
            else:
                continue
            self._model.set_submodule(name, resuming)
            self._convolutions.append(resuming)

    def start(self) -> Carry:
        return Carry(DynamicCache(config=self._model.config), {})

    @torch.inference_mode()
    def decode(self, frames: np.ndarray, carry: Carry) -> np.ndarray:
        """The float32 samples that these `[frames, code groups]` add to their stream."""
        if not len(frames):
            return np.empty(0, np.float32)
        model = self._model
        for convolution in self._convolutions:
            convolution.tails = carry.tails
        codes = torch.tensor(frames.T[None], device=self._device)
        hidden = model.code_embedding(codes + model.code_offset).mean(dim=1)
        signal = run_cached(model.pre_transformer, carry.attention, hidden).transpose(1, 2)
        for block in (*(block for blocks in model.upsample for block in blocks), *model.decoder):
            signal = block(signal)
        samples: np.ndarray = signal.clamp(-1, 1).flatten().float().cpu().numpy()
        return samples
