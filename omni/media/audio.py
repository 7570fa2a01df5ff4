"""A sound file, or a video's sound track, as samples."""

from itertools import chain

import av
import numpy as np

from omni.config import ServerConfig
from omni.media.container import check_length, check_whole, opened
from omni.media.parts import read_media

_STREAMED_WAV_BYTES = 0x7FFF0000  # a writer that can't seek declares a size about this large


def decode_audio(data: bytes, sample_rate: int, config: ServerConfig) -> np.ndarray:
    """Mono float32: the mean of the channels."""
    if data.startswith(b"RIFF") and len(data) < (size := int.from_bytes(data[4:8], "little")) < _STREAMED_WAV_BYTES:
        raise ValueError(f"the audio is truncated: it declares {size} bytes, and holds {len(data)}")
    pieces, num_samples, end_seconds = [], 0, 0.0
    with opened("the audio", data) as container:
        if not container.streams.audio:
            raise ValueError("the audio file has no sound track")
        resampler = av.AudioResampler("flt", rate=sample_rate)
        for frame in chain(container.decode(audio=0), [None]):  # None flushes the resampler
            if frame is not None:
                end_seconds = (frame.time or 0) + frame.samples / frame.sample_rate
            for resampled in resampler.resample(frame):
                pieces.append(resampled.to_ndarray().reshape(resampled.samples, -1).mean(axis=1))
                num_samples += resampled.samples
            check_length("the audio", num_samples / sample_rate, config)
        check_whole("the audio", container, end_seconds)
    if not num_samples:
        raise ValueError("the audio has no samples")
    samples: np.ndarray = np.concatenate(pieces)
    if not np.isfinite(samples).all():
        raise ValueError("the audio holds NaN or infinity")
    return samples


def prompt_audio(prompt: object, sample_rate: int, config: ServerConfig) -> list[np.ndarray]:
    """The samples of each audio part of a chat, in order."""
    return [decode_audio(data, sample_rate, config) for kind, data in read_media(prompt, config) if kind == "audio"]
