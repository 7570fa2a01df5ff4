import numpy as np
import pytest
import torch

from omni.qwen3_omni.speech_parts import SpeechParts
from omni.qwen3_omni.vocoder import StreamingVocoder
from tests.qwen3_omni.checkpoint import CODEBOOK_SIZE, NUM_CODE_GROUPS
from tests.qwen3_omni.reference import assert_same_sound


@pytest.fixture(scope="module")
def vocoder(tiny_omni):
    return StreamingVocoder(SpeechParts(tiny_omni, device="cpu"))


def random_frames(seed, count):
    return np.random.default_rng(seed).integers(0, CODEBOOK_SIZE, (count, NUM_CODE_GROUPS))


@torch.no_grad()
def whole(reference, frames):
    return reference.model.code2wav(torch.tensor(frames.T[None])).flatten().numpy()


@pytest.mark.parametrize("sizes", [[1], [1] * 20, [2, 4, 8, 16, 1, 25, 3], [310, 5]])
def test_pieces_join_into_one_whole_call(vocoder, omni_reference, sizes):
    frames, carry = random_frames(0, sum(sizes)), vocoder.start()
    pieces = [vocoder.decode(piece, carry) for piece in np.split(frames, np.cumsum(sizes)[:-1])]
    assert_same_sound(np.concatenate(pieces), whole(omni_reference, frames))


def test_interleaved_streams_keep_their_own_state(vocoder, omni_reference):
    streams = [(random_frames(seed, 12), vocoder.start(), []) for seed in range(3)]
    for start in range(0, 12, 3):
        for frames, carry, pieces in streams:
            pieces.append(vocoder.decode(frames[start : start + 3], carry))
    for frames, _, pieces in streams:
        assert_same_sound(np.concatenate(pieces), whole(omni_reference, frames))


def test_carried_state_does_not_grow_with_the_stream(vocoder):
    carry, sizes = vocoder.start(), []
    for seed in range(3):
        vocoder.decode(random_frames(seed, 10), carry)
        tensors = [*carry.tails.values(), *(layer.keys for layer in carry.attention.layers)]
        sizes.append(sum(tensor.numel() for tensor in tensors))
    assert sizes[0] == sizes[2] > 0
