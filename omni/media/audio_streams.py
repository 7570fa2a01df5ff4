"""Mono sound, piece by piece: encoded as a file, resampled, or decoded from a microphone's or a telephone's bytes."""

import io
from typing import Any, NamedTuple, cast

import av
import numpy as np

from omni.media.pcm import PCM_RATE


class Format(NamedTuple):
    container: str
    codec: str
    media_type: str
    sample_rate: int | None  # None keeps the sound's own
    streams: bool  # false if its header holds its length


FORMATS = {
    "mp3": Format("mp3", "libmp3lame", "audio/mpeg", PCM_RATE, True),
    "opus": Format("ogg", "libopus", "audio/ogg", PCM_RATE, True),
    "aac": Format("adts", "aac", "audio/aac", PCM_RATE, True),
    "flac": Format("flac", "flac", "audio/flac", None, False),
    "wav": Format("wav", "pcm_s16le", "audio/wav", None, False),
    "pcm": Format("s16le", "pcm_s16le", "audio/pcm", PCM_RATE, True),
    "pcmu": Format("mulaw", "pcm_mulaw", "audio/pcmu", 8000, True),
    "pcma": Format("alaw", "pcm_alaw", "audio/pcma", 8000, True),
}


class _Pipe(io.BytesIO):
    def seekable(self) -> bool:
        return False


class AudioEncoder:
    def __init__(self, name: str) -> None:
        self._format = FORMATS[name]
        self._file = _Pipe() if self._format.streams else io.BytesIO()
        self._container = av.open(self._file, "w", self._format.container, {"flush_packets": "1"})
        self._stream: Any = None
        self._num_samples = 0

    def push(self, samples: np.ndarray | None, sample_rate: int | None, *, last: bool = False) -> bytes:
        """The bytes that are ready: in a format that doesn't stream, none until the `last`."""
        if samples is not None and len(samples):
            if sample_rate is None:
                raise ValueError("audio needs a sample_rate")
            frame = mono_frame(samples, sample_rate)
            frame.pts = self._num_samples
            self._num_samples += len(samples)
            self._container.mux(self._open_stream(sample_rate).encode(frame))
        if last:
            stream = self._open_stream(sample_rate or PCM_RATE)
            self._container.start_encoding()  # a file with no samples still has its header
            self._container.mux(stream.encode())
            self._container.close()
        elif not self._format.streams:
            return b""
        ready = self._file.getvalue()
        self._file.seek(0)
        self._file.truncate()
        return ready

    def _open_stream(self, sample_rate: int) -> Any:
        if self._stream is None:
            rate = self._format.sample_rate or sample_rate
            self._stream = self._container.add_stream(self._format.codec, rate, layout="mono")
        return self._stream


class Resampler:
    def __init__(self, rate: int) -> None:
        self._rate = rate
        self._source_rate: int | None = None
        self._resampler = av.AudioResampler("flt", rate=rate)

    def push(self, samples: np.ndarray, source_rate: int) -> np.ndarray:
        """About a millisecond is held back for the next call."""
        if source_rate != self._source_rate:
            self._source_rate, self._resampler = source_rate, av.AudioResampler("flt", rate=self._rate)
        if not len(samples):
            return np.empty(0, np.float32)
        pieces = [piece.to_ndarray()[0] for piece in self._resampler.resample(mono_frame(samples, source_rate))]
        return np.concatenate([np.empty(0, np.float32), *pieces])


class RawDecoder:
    """Decodes a stream of samples that has no header."""

    def __init__(self, format_name: str, sample_rate: int) -> None:
        """Gives mono float32 at `sample_rate`."""
        source = FORMATS[format_name]
        self._codec = cast(Any, av.CodecContext.create(source.codec, "r"))
        self._codec.sample_rate, self._codec.layout = source.sample_rate, "mono"
        self._sample_bytes = 2 if source.codec == "pcm_s16le" else 1
        self._resampler = Resampler(sample_rate)
        self._odd = b""  # a piece may end inside a sample
        self.bytes_per_second: int = self._codec.sample_rate * self._sample_bytes

    def seconds_of(self, data: bytes) -> float:
        return len(data) / self.bytes_per_second

    def push(self, data: bytes) -> np.ndarray:
        data = self._odd + data
        end = len(data) - len(data) % self._sample_bytes
        self._odd = data[end:]
        frames = self._codec.decode(av.Packet(data[:end])) if end else []
        samples = np.concatenate([np.empty(0, np.int16), *(frame.to_ndarray()[0] for frame in frames)])
        return self._resampler.push(samples / np.float32(32768), self._codec.sample_rate)


def mono_frame(samples: np.ndarray, sample_rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples, np.float32)[None], "flt", "mono")
    frame.sample_rate = sample_rate
    return frame
