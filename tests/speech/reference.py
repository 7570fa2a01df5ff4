"""transformers' own processor, greedy `generate` and codec, for each model that speaks."""

from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers as tf
from safetensors.torch import load_file

from omni.media.pcm import wav_from_floats
from tests.qwen3_omni.reference import assert_same_sound
from tests.speech.checkpoints import NUM_CODES


class Spoken(NamedTuple):
    codes: np.ndarray  # [frames, width]
    audio: np.ndarray  # of one whole call of the codec


class Recording(NamedTuple):
    samples: np.ndarray
    text: str
    rate: int

    @classmethod
    def of_noise(cls, seed, rate, seconds=1.7):
        """Its samples survive a 16-bit WAV file unchanged."""
        samples = np.random.default_rng(seed).integers(-8000, 8000, int(rate * seconds)) / 32768
        return cls(samples.astype(np.float32), "Some words.", rate)

    @property
    def options(self):
        return {"ref_audio": wav_from_floats(self.samples, self.rate), "ref_text": self.text}


def assert_same_speech(result, expected):
    """Codes are equal, and latents nearly so."""
    np.testing.assert_allclose(result.data["codes"], expected.codes, rtol=0, atol=1e-3)
    assert_same_sound(result.data["audio"], expected.audio)


def _turn(role, *parts):
    content = [{"type": "text", "text": each} if isinstance(each, str) else {"type": "audio"} for each in parts]
    return {"role": role, "content": content}


class _Reference:
    def __init__(self, folder, **options):
        self.folder, self.processor = folder, tf.AutoProcessor.from_pretrained(folder)
        self.model = getattr(tf, self.class_name).from_pretrained(folder, **{"dtype": torch.float32} | options)
        self.sample_rate = self.processor.feature_extractor.sampling_rate

    @torch.no_grad()
    def speak(self, texts, max_tokens, recording=None, **options):
        """Several texts are one batch."""
        with mock.patch.object(self.codec, "decode", wraps=self.codec.decode) as decode:
            sounds = self.generate(texts, recording, {"max_new_tokens": max_tokens, "do_sample": False} | options)
        given = [next(iter([*call.args, *call.kwargs.values()]))[0] for call in decode.call_args_list]
        frames = [each if each.is_floating_point() else each.T for each in given]
        return [Spoken(each.numpy(), sound.flatten().numpy()) for each, sound in zip(frames, sounds, strict=True)]

    @property
    def codec(self):
        return self.processor.audio_tokenizer

    def inputs(self, chats, recording, **options):
        prompts = self.processor.apply_chat_template(chats, add_generation_prompt=True)
        audio = recording and [recording.samples] * len(chats)
        return self.processor(text=prompts, audio=audio, return_tensors="pt", padding=True, **options)


class Csm(_Reference):
    class_name = "CsmForConditionalGeneration"

    @property
    def codec(self):
        return self.model.codec_model

    def generate(self, texts, recording, options):
        role = options.pop("speaker", "0")
        before = [_turn(role, recording.text, recording)] if recording else []
        inputs = self.inputs([[*before, _turn(role, text)] for text in texts], recording)
        unsounded = list(range(NUM_CODES, self.model.config.vocab_size))  # which would crash the codec
        options |= {"depth_decoder_do_sample": options["do_sample"], "depth_decoder_suppress_tokens": unsounded}
        return self.model.generate(**inputs, suppress_tokens=unsounded, output_audio=True, **options)


class Dia(_Reference):
    class_name = "DiaForConditionalGeneration"

    def generate(self, texts, recording, options):
        config, speaker = self.model.config, options.pop("speaker", "S1")
        marks = {f"{name}_token_id": getattr(config.decoder_config, f"{name}_token_id") for name in ("bos", "pad")}
        marks["delay_pattern"] = config.delay_pattern
        inputs = self.processor(
            [f"[{speaker}] {f'{recording.text} ' if recording else ''}{text}" for text in texts],
            recording and [recording.samples] * len(texts),
            eos_token_id=config.decoder_config.eos_token_id,
            **marks,
        )
        length = self.processor.get_audio_prompt_len(inputs["decoder_attention_mask"], **marks) if recording else None
        return self.processor.batch_decode(self.model.generate(**inputs, **options), length, **marks)


class Higgs(_Reference):
    class_name = "HiggsAudioV2ForConditionalGeneration"

    def generate(self, texts, recording, options):
        before = [_turn("system", "Generate audio following instruction.")]
        before += [_turn("scene", "Audio is recorded from a quiet room.")]
        before += [_turn("user", recording.text), _turn("assistant", recording)] if recording else []
        inputs = self.inputs([[*before, _turn("user", text)] for text in texts], recording)
        plain = {} if options["do_sample"] else {"ras_win_len": None}  # or it would draw, even so
        return self.processor.batch_decode(self.model.generate(**inputs, **options, **plain))


class PocketTts(_Reference):
    class_name = "PocketTTSForConditionalGeneration"

    def generate(self, texts, recording, options):
        inputs = self.inputs([[_turn("user", *filter(None, [recording, text]))] for text in texts], recording)
        if recording is None:
            options["cache"] = cache = tf.DynamicCache()
            voice = load_file(self.folder / "voices" / f"{options.pop('speaker', 'alba')}.safetensors")
            for layer in range(self.model.config.num_hidden_layers):
                pair = (voice[f"layers.{layer}.{kind}"].repeat(len(texts), 1, 1, 1) for kind in ("keys", "values"))
                cache.update(*pair, layer)
        return [self.processor.decode(latents) for latents in self.model.generate(**inputs, **options)]


REFERENCES = {"csm": Csm, "dia": Dia, "higgs": Higgs, "pocket_tts": PocketTts}
