"""Streams of frames, cut into pieces in any way, against one whole call of the codec."""

import numpy as np
import pytest
import torch
from transformers import MimiModel

from omni.checkpoint import Checkpoint
from omni.kernels import kernels_for
from omni.models.speech.causal_codec import mimi_codec
from omni.models.speech.vocoders import load_vocoder
from omni.models.speech.windowed_codec import WindowedCodec
from tests.media.speech import RATE, said
from tests.qwen3_omni.checkpoint import save_tiny_omni
from tests.qwen3_omni.reference import OmniReference, assert_same_sound
from tests.speech.checkpoints import NUM_CODEBOOKS, NUM_CODES
from tests.speech.reference import REFERENCES

pytestmark = pytest.mark.slow


def kernels():
    return kernels_for(torch.device("cpu"), torch.float32)


def streaming(mimi, width):
    return mimi_codec(mimi, lambda codes: mimi.decode(codes.mT).audio_values, kernels(), width)


@pytest.fixture(scope="module", params=["csm", "dia", "higgs", "qwen3_omni"])
def codecs(request, folder_of, tmp_path_factory):
    """Ours, and a function that decodes `[1, codebooks, frames]` whole."""
    if request.param == "qwen3_omni":
        folder = save_tiny_omni(tmp_path_factory.mktemp("omni"))
        return load_vocoder(Checkpoint.open(folder), kernels()), OmniReference(folder).model.code2wav
    own, other = (REFERENCES[request.param](folder_of(request.param)).codec for _ in range(2))
    if request.param == "csm":
        codec = streaming(own, NUM_CODEBOOKS)
    else:
        decoder = own.decoder if request.param == "dia" else own.acoustic_decoder
        codec = WindowedCodec(own, decoder, RATE, NUM_CODEBOOKS)
    return codec, lambda codes: other.decode(audio_codes=codes).audio_values


def streamed(codec, all_frames, rng):
    """They start at different times, and each comes at a pace of its own."""
    streams, sounds = [codec.open() for _ in all_frames], [[] for _ in all_frames]
    while live := [index for index, stream in enumerate(streams) if not stream.has_ended]:
        for index in live:
            streams[index].frames = list(all_frames[index][: len(streams[index].frames) + rng.choice([0, 1, 1, 3])])
            streams[index].has_ended = len(streams[index].frames) == len(all_frames[index])
        for index, piece in zip(live, codec.decode([streams[index] for index in live]), strict=True):
            sounds[index] += [piece.audio] if piece else []
    return sounds


@pytest.mark.parametrize(("first", "longest"), [(1, 1), (2, 8), (3, 25)])
def test_pieces_join_into_one_whole_call(codecs, first, longest):
    (codec, whole), rng = codecs, np.random.default_rng(first)
    codec.first_piece_frames, codec.max_piece_frames = first, longest
    all_frames = [rng.integers(0, NUM_CODES, (count, NUM_CODEBOOKS)) for count in (1, 13, 40, 40, 41, 70)]
    for frames, pieces in zip(all_frames, streamed(codec, all_frames, rng), strict=True):
        with torch.no_grad():
            assert_same_sound(np.concatenate(pieces), whole(torch.tensor(frames.T[None])).flatten().numpy())


def test_what_a_stream_carries_does_not_grow(folder_of):
    codec, sizes = streaming(REFERENCES["csm"](folder_of("csm")).codec, NUM_CODEBOOKS), []
    stream = codec.open()
    for _ in range(3):
        stream.frames += [np.zeros(NUM_CODEBOOKS, int)] * (count := 10)
        stream.piece_frames = count
        codec.decode([stream])
        sizes.append(sum(each.numel() for each in (*stream.carry.tails.values(), *stream.carry.attention[0])))
    assert sizes[0] == sizes[2] > 0


@torch.no_grad()
def test_real_mimi_streams_a_sentence_as_it_decodes_it_whole():
    """The sentence is said often enough to pass the 10 s that its transformer looks back."""
    mimi = MimiModel.from_pretrained("kyutai/mimi")
    samples = np.tile(said("The train left the station early in the morning."), 5)
    times = np.arange(0, len(samples), RATE / mimi.config.sampling_rate)
    samples = 0.5 * np.interp(times, np.arange(len(samples)), samples).astype(np.float32)
    codes = mimi.encode(torch.tensor(samples)[None, None]).audio_codes
    whole = mimi.decode(codes).audio_values.flatten().numpy()
    (pieces,) = streamed(streaming(mimi, codes.shape[1]), [codes[0].T.numpy()], np.random.default_rng(0))
    assert len(pieces) > 5 and 2 * codes.shape[2] > mimi.config.sliding_window
    assert_same_sound(np.concatenate(pieces), whole)
    assert np.corrcoef(whole[: len(samples)], samples)[0, 1] > 0.9
