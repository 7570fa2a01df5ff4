"""A codec that looks both ways, as DAC does. Each piece is decoded with all the frames that its sound depends on."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from torch import nn

from omni.kernels.upload import upload
from omni.models.speech.codec import Codec, CodecStream, samples_of


class WindowedCodec(Codec):
    def __init__(self, model: Any, decoder: nn.Module, sample_rate: int, num_codebooks: int) -> None:
        """`decoder` is the part of the model that mixes frames."""
        reach, self._hop = 0.0, 1
        for module in decoder.modules():
            if isinstance(module, nn.ConvTranspose1d):
                self._hop *= module.stride[0]
                reach += (module.kernel_size[0] - 1 - int(module.padding[0])) / self._hop
            elif isinstance(module, nn.Conv1d):
                reach += int(module.padding[0]) / self._hop
        super().__init__(sample_rate / self._hop, num_codebooks)
        self.lookahead, self._model = math.ceil(reach), model

    def shape_of(self, stream: CodecStream, count: int) -> Hashable:
        return self._margins(stream, count)

    def sounds(self, streams: Sequence[CodecStream], count: int) -> Sequence[np.ndarray]:
        before, after = self._margins(streams[0], count)
        codes = np.array(
            [each.frames[each.num_decoded - before : each.num_decoded + count + after] for each in streams]
        )
        audio = self._model.decode(audio_codes=upload(codes, self._model.device).mT).audio_values
        return samples_of(audio[..., before * self._hop : (before + count) * self._hop])

    def _margins(self, stream: CodecStream, count: int) -> tuple[int, int]:
        later = len(stream.frames) - stream.num_decoded - count
        return min(self.lookahead, stream.num_decoded), min(self.lookahead, later)
