import numpy as np
import pytest

from omni.config import ServerConfig
from omni.media.audio import decode_audio
from omni.media.audio_streams import FORMATS, AudioEncoder, RawDecoder
from tests.media.files import tone

RAW = ("pcm", "pcmu", "pcma")


@pytest.mark.parametrize("name", FORMATS)
def test_pieces_join_into_a_file_of_the_same_tone_and_length(name):
    encoder, halves = AudioEncoder(name), np.split(tone(440, 4, 22_050), 2)
    pieces = [encoder.push(halves[0], 22_050), encoder.push(halves[1], 22_050), encoder.push(None, None, last=True)]
    assert bool(pieces[0]) == (name not in ("wav", "flac"))
    file = b"".join(pieces)
    samples = RawDecoder(name, 24_000).push(file) if name in RAW else decode_audio(file, 24_000, ServerConfig())
    assert len(samples) / 24_000 == pytest.approx(4, abs=0.1)  # a lossy codec pads its last frame
    assert np.abs(np.fft.rfft(samples)).argmax() * 24_000 / len(samples) == pytest.approx(440, abs=1)


@pytest.mark.parametrize("name", FORMATS)
def test_silent_reply_is_still_a_file(name):
    assert bool(AudioEncoder(name).push(np.empty(0), None, last=True)) == (name not in (*RAW, "aac"))
