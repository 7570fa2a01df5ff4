"""WAV files of raw mono samples, such as OpenAI's `pcm16`, which has no header."""

import struct
import wave
from io import BytesIO

import numpy as np

PCM_RATE = 24_000  # the rate that OpenAI's clients assume


def wav_from_samples(samples: np.ndarray, sample_rate: int) -> bytes:
    return wav_from_pcm16((samples * 32768).round().clip(-32768, 32767).astype("<i2").tobytes(), sample_rate)


def wav_from_floats(samples: np.ndarray, sample_rate: int) -> bytes:
    """With no rounding. The module `wave` writes only integers."""
    data, is_float = samples.astype("<f4").tobytes(), 3
    layout = struct.pack("<4sIHHIIHH", b"fmt ", 16, is_float, 1, sample_rate, 4 * sample_rate, 4, 32)
    body = b"WAVE" + layout + struct.pack("<4sI", b"data", len(data)) + data
    return struct.pack("<4sI", b"RIFF", len(body)) + body


def wav_from_pcm16(data: bytes, sample_rate: int = PCM_RATE) -> bytes:
    if len(data) % 2:
        raise ValueError(f"the pcm16 audio has {len(data)} bytes: it must have two for each sample")
    file = BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, sample_rate, 0, "NONE", ""))
        writer.writeframes(data)
    return file.getvalue()
