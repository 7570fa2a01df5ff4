"""A codec whose sound depends on no later frame, as Mimi's doesn't. Each layer carries on from where the last piece
left it, so nothing is computed twice, and the pieces join into what one whole call gives."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from omni.kernels.interface import Kernels
from omni.kernels.upload import upload
from omni.models.config import UnsupportedError
from omni.models.live_weights import LiveWeights
from omni.models.speech.codec import Codec, CodecStream, samples_of
from omni.models.transformers.hooked import cache_name, replace_forward
from omni.models.transformers.products import replace_linears


class _Carry(NamedTuple):
    """It doesn't grow with the stream."""

    position: int  # the transformer's next
    attention: list[tuple[Tensor, Tensor]]  # each layer's keys and values, as far back as its window
    tails: dict[nn.Module, Tensor]  # each convolution's last inputs


class CausalCodec(Codec):
    def __init__(self, run: Callable[[Tensor], Tensor], transformer: Any, kernels: Kernels, *sizes: Any) -> None:
        """`run` turns `[streams, frames, width]` into sound, through the transformer and convolutions that resume."""
        super().__init__(*sizes)
        self._run, self._device = run, kernels.device
        self._window: int = transformer.config.sliding_window
        self._cache_name = str(cache_name(transformer))
        replace_linears(transformer, LiveWeights(kernels))
        replace_forward(transformer, self._attend)

    def resume(self, module: nn.Module, run: Callable[[Tensor], Tensor], reach: int, *, pads: bool = True) -> None:
        """In the module's place, `run` gets the last piece's last inputs and then this one's.

        The first piece follows zeros if it `pads`, and otherwise nothing.
        """

        def forward(inputs: Tensor, **_: Any) -> Tensor:
            if (tail := self._tails.get(module)) is None:
                tail = inputs.new_zeros(*inputs.shape[:2], reach * pads)
            inputs = torch.cat([tail, inputs], dim=2) if reach else inputs
            self._tails[module] = inputs[..., inputs.shape[2] - reach :].clone()
            return run(inputs)

        module.forward = forward

    def shape_of(self, stream: CodecStream, count: int) -> Hashable:
        return stream.carry and stream.carry.attention[0][0].shape

    def sounds(self, streams: Sequence[CodecStream], count: int) -> Sequence[np.ndarray]:
        carries: list[_Carry] = [each.carry or _Carry(0, [], {}) for each in streams]
        self._positions = upload([[each.position] for each in carries], self._device)
        self._tails = {module: torch.cat([each.tails[module] for each in carries]) for module in carries[0].tails}
        self._cache = DynamicCache()
        for layer, pairs in enumerate(zip(*(each.attention for each in carries), strict=True)):
            keys, values = map(torch.cat, zip(*pairs, strict=True))
            self._cache.update(keys, values, layer)
        audio = self._run(upload(np.array([each.frames[each.num_decoded :][:count] for each in streams]), self._device))
        for index, (stream, carry) in enumerate(zip(streams, carries, strict=True)):
            own = slice(index, index + 1), slice(None), slice(1 - self._window, None)
            attention = [(layer.keys[own].clone(), layer.values[own].clone()) for layer in self._cache.layers]  # type: ignore[union-attr,index]
            tails = {module: tail[index : index + 1] for module, tail in self._tails.items()}
            stream.carry = _Carry(carry.position + self._num_rows, attention, tails)
        return samples_of(audio)

    def _attend(self, forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        self._num_rows: int = (args[0] if args else options["inputs_embeds"]).shape[1]
        positions = self._positions + torch.arange(self._num_rows, device=self._device)
        return forward(*args, **options | {"position_ids": positions, "use_cache": True, self._cache_name: self._cache})


def mimi_codec(model: Any, run: Callable[[Tensor], Tensor], kernels: Kernels, *sizes: Any) -> CausalCodec:
    """For Mimi, and for Pocket TTS's, which is built of the same parts."""
    config = model.config
    if not config.use_causal_conv or config.pad_mode != "constant" or config.trim_right_ratio != 1:
        raise UnsupportedError("its codec's convolutions are not causal with zeros for padding, so it can't stream")
    model.set_attn_implementation("sdpa")
    codec = CausalCodec(run, model.decoder.decoder_transformer, kernels, config.frame_rate, *sizes)
    for module in model.decoder.modules():
        if isinstance(conv := getattr(module, "conv", None), nn.Conv1d):
            codec.resume(module, conv, int(module.padding_total))
        elif isinstance(conv, nn.ConvTranspose1d):
            codec.resume(module, partial(_without_edges, conv), conv.kernel_size[0] // conv.stride[0] - 1)
    return codec


def _without_edges(conv: nn.ConvTranspose1d, inputs: Tensor) -> Tensor:
    """Only the outputs that have all their inputs."""
    overlap = conv.kernel_size[0] - conv.stride[0]
    outputs: Tensor = conv(inputs)
    return outputs[..., overlap : outputs.shape[2] - overlap]
