"""Sound to mel frames and images to patches, as the thinker's encoders take them."""

from typing import Any

import msgspec
import numpy as np
from transformers import PreTrainedConfig, WhisperFeatureExtractor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from omni.checkpoint import Checkpoint
from omni.config import ServerConfig
from omni.media.audio import decode_audio
from omni.media.image import decode_image
from omni.media.parts import Kind, Media
from omni.media.processor import Piece, Placeholder, Prepared

_FRAMES_A_ROW = 8  # three convolutions of stride 2


class _Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    max_pixels: int | None = None


class OmniProcessor:
    options_type = _Options

    def __init__(self, checkpoint: Checkpoint, thinker_config: PreTrainedConfig) -> None:
        self.placeholders: dict[Kind, Placeholder] = {
            "image": Placeholder("image", "<|image_pad|>"),
            "audio": Placeholder("audio", "<|audio_pad|>"),
        }
        self._images = Qwen2VLImageProcessorPil.from_pretrained(checkpoint.folder)
        self._sounds = WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        self._chunk_frames: int = 2 * thinker_config.audio_config.n_window

    def prepare(self, media: Media, options: Any, config: ServerConfig) -> Prepared:
        if media.kind == "image":
            piece = self._image(media.data, options.max_pixels, config)
        else:
            piece = self._sound(media.data, config)
        return Prepared(self.placeholders[media.kind].token * piece.num_rows, [piece])

    def _image(self, data: bytes, max_pixels: int | None, config: ServerConfig) -> Piece:
        # Despite their names, these two are areas.
        least, most = self._images.size["shortest_edge"], self._images.size["longest_edge"]
        if max_pixels is not None and not least <= max_pixels <= most:
            raise ValueError(f"max_pixels is {max_pixels}: this model takes {least} to {most}")
        size = {"shortest_edge": least, "longest_edge": max_pixels or most}
        output = self._images([decode_image(data, config)], size=size, return_tensors="np")
        height, width = (int(side) // self._images.merge_size for side in output["image_grid_thw"][0, 1:])
        return Piece("image", output["pixel_values"], height * width, (height, width))

    def _sound(self, data: bytes, config: ServerConfig) -> Piece:
        rate, window = self._sounds.sampling_rate, self._sounds.n_fft
        samples = decode_audio(data, rate, config)
        if len(samples) < window:
            raise ValueError(f"the audio lasts {len(samples) / rate:.3f} s: this model needs {window / rate} s or more")
        output = self._sounds(samples, sampling_rate=rate, padding="longest", truncation=False, return_tensors="np")
        frames = np.ascontiguousarray(output["input_features"][0].T)
        num_chunks, rest = divmod(len(frames), self._chunk_frames)  # each chunk is convolved by itself
        return Piece("audio", frames, num_chunks * -(-self._chunk_frames // _FRAMES_A_ROW) + -(-rest // _FRAMES_A_ROW))
