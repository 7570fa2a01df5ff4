"""A sound file, or a video's sound track, as samples."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction

import av
import numpy as np
from av.container import InputContainer

from omni.config import ServerConfig
from omni.media.audio_streams import mono_frame
from omni.media.container import check_length, check_whole, opened
from omni.media.parts import read_media
from omni.options.speech import REFERENCE_SECONDS

_ALL_AUDIO = "the request's audio, in all,"
_STREAMED_WAV_BYTES = 0x7FFF0000  # a writer that can't seek declares a size about this large


def decode_audio(data: bytes, sample_rate: int, config: ServerConfig, spent_seconds: float = 0) -> np.ndarray:
    """Mono float32: the mean of the channels. `spent_seconds` is the length of the request's earlier sounds."""
    return _decode(data, sample_rate, _within_total(config, spent_seconds))


def decode_clip(data: bytes, sample_rate: int, config: ServerConfig, max_seconds: float, advice: str) -> np.ndarray:
    """For a use that has a limit of its own."""

    def check(seconds: float) -> None:
        check_length("the audio", seconds, config)
        if seconds > max_seconds:
            raise ValueError(f"the audio is longer than {max_seconds:g} s, {advice}")

    return _decode(data, sample_rate, check)


def decode_reference(data: bytes, sample_rate: int, config: ServerConfig) -> np.ndarray:
    """The recording of a voice to clone."""
    shortest, longest = REFERENCE_SECONDS
    samples = decode_clip(data, sample_rate, config, longest, "the most that a voice is cloned from: cut it")
    if len(samples) < shortest * sample_rate:
        raise ValueError(f"the audio is shorter than {shortest:g} s, which is too little to clone a voice from")
    return samples


def _within_total(config: ServerConfig, spent_seconds: float) -> Callable[[float], None]:
    return lambda seconds: check_length(_ALL_AUDIO if spent_seconds else "the audio", spent_seconds + seconds, config)


def _decode(data: bytes, sample_rate: int, check: Callable[[float], None]) -> np.ndarray:
    to_float, resampler = av.AudioResampler("flt"), av.AudioResampler("flt", rate=sample_rate)
    pieces = []
    with _frames(data, check) as frames:
        for frame in frames:
            # Mixed first, since resampling may multiply the size of every channel.
            pieces += [piece for each in to_float.resample(frame) for piece in resampler.resample(_mono(each))]
        pieces += resampler.resample(None)
    if not pieces:
        raise ValueError("the audio has no samples")
    samples: np.ndarray = np.concatenate([piece.to_ndarray()[0] for piece in pieces])
    if not np.isfinite(samples).all():
        raise ValueError("the audio holds NaN or infinity")
    return samples


def check_total_length(files: Iterable[bytes], config: ServerConfig) -> None:
    seconds = 0.0
    for data in files:
        with _frames(data, _within_total(config, seconds)) as frames:
            seconds += float(sum(Fraction(frame.samples, frame.sample_rate) for frame in frames))


def prompt_audio(prompt: object, sample_rate: int, config: ServerConfig) -> list[np.ndarray]:
    """The samples of each audio part of a chat, in order."""
    sounds: list[np.ndarray] = []
    for kind, data in read_media(prompt, config):
        if kind == "audio":
            sounds.append(decode_audio(data, sample_rate, config, sum(map(len, sounds)) / sample_rate))
    return sounds


@contextmanager
def _frames(data: bytes, check: Callable[[float], None]) -> Iterator[Iterator[av.AudioFrame]]:
    """Each frame is counted at the file's own rate, before any work is spent on it."""
    if data.startswith(b"RIFF") and len(data) < (size := int.from_bytes(data[4:8], "little")) < _STREAMED_WAV_BYTES:
        raise ValueError(f"the audio is truncated: it declares {size} bytes, and holds {len(data)}")

    def checked(container: InputContainer) -> Iterator[av.AudioFrame]:
        stream, seconds, end_seconds = container.streams.audio[0], Fraction(), 0.0
        for frame in container.decode(stream):
            seconds += Fraction(frame.samples, frame.sample_rate)
            check(float(seconds))
            end_seconds = (frame.time or 0) + frame.samples / frame.sample_rate
            yield frame
        check_whole("the audio", container, stream, end_seconds)

    with opened("the audio", data) as container:
        if not container.streams.audio:
            raise ValueError("the audio file has no sound track")
        yield checked(container)


def _mono(frame: av.AudioFrame) -> av.AudioFrame:
    return mono_frame(frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1), frame.sample_rate)
