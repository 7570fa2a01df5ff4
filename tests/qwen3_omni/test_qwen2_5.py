"""A tiny Qwen2.5-Omni through its shipped config, against transformers' `generate` on each request alone."""

from unittest import mock

import pytest
import torch
import transformers as tf
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from omni.config import read_config_file
from omni.pipeline import Pipeline
from tests.qwen3_omni import checkpoint
from tests.qwen3_omni.checkpoint import CHAT_TEMPLATE, EOS_TOKEN_ID, TOKEN_IDS
from tests.qwen3_omni.reference import OmniReference, Speech, assert_same_sound
from tests.qwen3_omni.shipped import CONFIG_FILE
from tests.qwen3_omni.test_stages import CONVERSATIONS, sendable
from tests.speech.checkpoints import NUM_CODES, TINY, seeded

pytestmark = pytest.mark.slow

MAX_TOKENS, MAX_FRAMES, SEED = 9, 20, 5
PAD, START, END, MASK = range(NUM_CODES + 4, NUM_CODES + 8)
_MARKS = {"audio_start": "<|audio_start|>", "audio_end": "<|audio_end|>"}
_MARKS |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}


def _config():
    media = {f"{kind}_token_index": TOKEN_IDS[f"<|{kind}_pad|>"] for kind in ("audio", "image", "video")}
    media |= {f"{name}_token_id": TOKEN_IDS[mark] for name, mark in _MARKS.items()}
    decoder = TINY | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
    ears = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "output_dim": 64}
    eyes = {"depth": 2, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "out_hidden_size": 64}
    eyes |= {"patch_size": 16, "window_size": 64, "fullatt_block_indexes": [1]}
    codes = {"pad": PAD, "start": START, "end": END, "mask": MASK}
    texts = {"pad": "<tts_pad>", "start": "<tts_text_bos>", "end": "<tts_text_eod>"}
    flow = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16, "emb_dim": 16}
    flow |= {"look_ahead_layers": [1], "look_backward_layers": [0], "block_size": 4, "num_embeds": NUM_CODES}
    flow |= {"enc_channels": [8, 8, 8, 8, 24], "enc_dim": 8, "enc_emb_dim": 8}
    text = decoder | {"vocab_size": 256 + len(TOKEN_IDS), "tie_word_embeddings": False}
    return tf.Qwen2_5OmniConfig(
        thinker_config=media | {"text_config": text, "audio_config": ears, "vision_config": eyes},
        talker_config={
            **media | decoder | {"hidden_size": 48, "embedding_size": 64, "vocab_size": NUM_CODES + 16},
            **{f"tts_codec_{name}_token_id": code for name, code in codes.items()},
            **{f"tts_text_{name}_token_id": TOKEN_IDS[mark] for name, mark in texts.items()},
        },
        token2wav_config={"dit_config": flow, "bigvgan_config": {"upsample_initial_channel": 64}},
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("qwen2_5_omni"), seeded(tf.Qwen2_5OmniForConditionalGeneration, _config())
    unsounded = [code for code in range(NUM_CODES + 1, NUM_CODES + 16) if code != END]
    model.talker.codec_head.weight.data[unsounded] = 0  # a trained talker never picks one
    for name, weight in model.token2wav.named_parameters():  # or ten passes would magnify any rounding
        weight.data *= 0.3 if weight.ndim == 2 else 3 if "conv_post" in name else 1
    model.save_pretrained(folder)
    voices = {
        name: {"bos_token": TOKEN_IDS[mark], "cond": torch.randn(1, 8), "ref_mel": torch.randn(1, 30, 80)}
        for name, mark in (("Chelsie", "<tts_text_bos>"), ("Ethan", "system"))
    }
    torch.save(voices, folder / "spk_dict.pt")
    checkpoint.save_processor(folder, "Qwen2_5OmniProcessor")
    return folder


def _with_mask(_, args, options):
    """`generate` drops a mask that hides nothing, and without one the talker skips its start codes and image grids."""
    rows = options["input_ids"] if options.get("inputs_embeds") is None else options["inputs_embeds"]
    return args, options | {"attention_mask": torch.ones(1, options["cache"].get_seq_length() + rows.shape[1]).long()}


class Reference(OmniReference):
    def __init__(self, folder):
        self.model = tf.Qwen2_5OmniForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
        self.model.talker.register_forward_pre_hook(_with_mask, with_kwargs=True)
        self.processor = tf.Qwen2_5OmniProcessor(
            video_processor=tf.Qwen2VLVideoProcessor(),
            image_processor=Qwen2VLImageProcessorPil.from_pretrained(folder),
            feature_extractor=tf.WhisperFeatureExtractor.from_pretrained(folder),
            tokenizer=tf.AutoTokenizer.from_pretrained(folder),
            chat_template=CHAT_TEMPLATE,
        )

    def speak(self, messages, speaker="Chelsie"):
        inputs, plain = self.inputs(messages), self.model.token2wav.forward
        if "pixel_values" in inputs:  # or they would go to the talker too, which refuses them
            inputs["thinker_pixel_values"] = inputs.pop("pixel_values")

        def seeded_sound(*args, **options):
            torch.manual_seed(SEED)
            return plain(*args, **options)

        with mock.patch.object(self.model.token2wav, "forward", side_effect=seeded_sound) as decode:
            sequences, waveform = self.model.generate(
                **inputs,
                speaker=speaker,
                thinker_do_sample=False,
                talker_do_sample=False,
                thinker_eos_token_id=EOS_TOKEN_ID,
                talker_eos_token_id=[PAD, END],
                thinker_max_new_tokens=MAX_TOKENS,
                talker_max_new_tokens=MAX_FRAMES,
            )
        reply = sequences[0, inputs["input_ids"].shape[1] :].tolist()
        return Speech(reply, decode.call_args.args[0].T.numpy(), waveform.numpy())


@pytest.fixture(scope="module")
def pipeline(folder):
    stages = read_config_file(CONFIG_FILE.with_name("qwen2.5-omni.yaml"))["stages"]
    for stage in stages:
        stage["options"] |= {"model": str(folder), "device": "cpu"}
    stages[1]["options"] |= {"kv_cache_tokens": 192, "voice": {"temperature": 0, "max_frames": MAX_FRAMES}}
    with Pipeline(stages) as pipeline:
        yield pipeline


def assert_same_speech(result, expected):
    assert result.token_ids == expected.token_ids
    assert result.data["codes"].tolist() == expected.codes.tolist()
    assert_same_sound(result.data["audio"], expected.waveform)


def test_eight_at_once_equal_transformers(pipeline, folder):
    reference, prompts = Reference(folder), list(map(sendable, CONVERSATIONS.values()))
    results = pipeline.map(prompts, max_tokens=MAX_TOKENS, seed=SEED)
    for result, messages in zip(results, CONVERSATIONS.values(), strict=True):
        assert_same_speech(result, reference.speak(messages))


def test_the_speaker_reaches_the_talker_and_the_vocoder(pipeline, folder):
    result = pipeline.generate(CONVERSATIONS["text"], max_tokens=MAX_TOKENS, seed=SEED, speaker="ethan")
    assert_same_speech(result, Reference(folder).speak(CONVERSATIONS["text"], "Ethan"))
