"""transformers' own Qwen3-Omni, greedy and on one request at a time, and prompts to give it."""

from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from PIL import Image
from transformers import (
    AutoTokenizer,
    Qwen2VLVideoProcessor,
    Qwen3OmniMoeForConditionalGeneration,
    Qwen3OmniMoeProcessor,
    WhisperFeatureExtractor,
)
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.qwen3_omni.checkpoint import CHAT_TEMPLATE, EOS_TOKEN_ID


def image(seed, height=64, width=96):
    """A content part. Its default size takes 2 x 3 positions."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return {"type": "image", "image": Image.fromarray(pixels)}


def audio(seed, seconds=0.7):
    """A content part, at 16 kHz. Its samples survive a 16-bit WAV file unchanged."""
    samples = np.random.default_rng(seed).integers(-8000, 8000, int(16000 * seconds))
    return {"type": "audio", "audio": (samples / 32768).astype(np.float32)}


def turn(role, *parts):
    return {"role": role, "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


@dataclass
class Speech:
    token_ids: list[int]
    codes: np.ndarray  # [frames, code groups]
    waveform: np.ndarray  # of one whole `code2wav` call


class OmniReference:
    def __init__(self, folder):
        self.model = Qwen3OmniMoeForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
        # Without this, audio together with an image crashes the talker's position code.
        self.model.talker.config.audio_config = self.model.thinker.config.audio_config
        self.processor = Qwen3OmniMoeProcessor(
            video_processor=Qwen2VLVideoProcessor(),
            image_processor=Qwen2VLImageProcessorPil.from_pretrained(folder),
            feature_extractor=WhisperFeatureExtractor.from_pretrained(folder),
            tokenizer=AutoTokenizer.from_pretrained(folder),
            chat_template=CHAT_TEMPLATE,
        )

    def inputs(self, *conversations):
        """The processor's tensors. Several conversations make a left-padded batch."""
        tokenizer = self.processor.tokenizer
        texts = [
            tokenizer.apply_chat_template(c, chat_template=CHAT_TEMPLATE, add_generation_prompt=True, tokenize=False)
            for c in conversations
        ]
        parts = [p for c in conversations for m in c if not isinstance(m["content"], str) for p in m["content"]]
        images, clips = ([part[kind] for part in parts if part["type"] == kind] or None for kind in ("image", "audio"))
        return self.processor(text=texts, images=images, audio=clips, return_tensors="pt", padding=True)

    @torch.no_grad()
    def think(self, messages, max_tokens) -> tuple[list[int], dict[int, np.ndarray]]:
        """The reply's tokens, and `hidden_states[k]` at every position that was fed."""
        inputs = self.inputs(messages)
        output = self.model.thinker.generate(
            **inputs,
            max_new_tokens=max_tokens,
            do_sample=False,
            eos_token_id=EOS_TOKEN_ID,
            output_hidden_states=True,
            return_dict_in_generate=True,
        )
        layers = zip(*output.hidden_states, strict=True)
        states = {k: torch.cat(steps, dim=1)[0].numpy() for k, steps in enumerate(layers)}
        return output.sequences[0, inputs["input_ids"].shape[1] :].tolist(), states

    @torch.no_grad()
    def speak(self, messages, max_tokens, max_frames, speaker="ethan") -> Speech:
        inputs, vocoder = self.inputs(messages), self.model.code2wav
        # `generate` doesn't return its frames.
        with mock.patch.object(vocoder, "chunked_decode", side_effect=lambda codes, **_: vocoder(codes)) as decode:
            sequences, waveform = self.generate(inputs, max_tokens, max_frames, speaker)
        reply = sequences[0, inputs["input_ids"].shape[1] :].tolist()
        return Speech(reply, decode.call_args.args[0][0].T.numpy(), waveform.flatten().numpy())

    def generate(self, inputs, max_tokens, max_frames, speaker="ethan"):
        return self.model.generate(
            **inputs,
            speaker=speaker,
            thinker_do_sample=False,
            talker_do_sample=False,
            thinker_eos_token_id=EOS_TOKEN_ID,
            thinker_max_new_tokens=max_tokens,
            talker_max_new_tokens=max_frames + 1,  # the last token starts no frame
        )


def assert_same_sound(actual, expected):
    """The lengths are equal, and no sample is off by 1e-3 of the RMS, which must be audible and unclipped."""
    assert actual.shape == expected.shape
    assert expected.std() > 0.01
    assert np.abs(expected).max() < 1
    assert np.abs(actual - expected).max() < 1e-3 * np.sqrt(np.mean(expected**2))
