"""A tiny seeded Qwen3-Omni, saved in the published layout."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3OmniMoeConfig, Qwen3OmniMoeForConditionalGeneration
from transformers.convert_slow_tokenizer import bytes_to_unicode

_MEDIA_TOKENS = {
    "audio_token": "<|audio_pad|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
}
_CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tts_pad>", "<tts_text_bos>", "<tts_text_eod>"]
_ROLES = ["system", "user", "assistant"]  # one token each, as the talker expects
# A token id below 256 is that byte of UTF-8.
TOKEN_IDS = {token: 256 + i for i, token in enumerate([*_MEDIA_TOKENS.values(), *_CONTROL_TOKENS, *_ROLES])}
EOS_TOKEN_ID = TOKEN_IDS["<|im_end|>"]
ACCEPT_LAYER = 3
CODEBOOK_SIZE = 64
NUM_CODE_GROUPS = 4

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' or 'image' in part or 'image_url' in part %}"
    "<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type == 'audio' or 'audio' in part or 'audio_url' in part %}"
    "<|audio_start|><|audio_pad|><|audio_end|>"
    "{% elif part.type == 'video' or 'video' in part %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% elif 'text' in part %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}"
    "{{ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# One file describes both the audio and the image preprocessing, as published.
_PREPROCESSOR = {
    "feature_extractor_type": "WhisperFeatureExtractor",
    "feature_size": 128,
    "sampling_rate": 16000,
    "hop_length": 160,
    "n_fft": 400,
    "dither": 0.0,
    "padding_side": "right",
    "padding_value": 0.0,
    "return_attention_mask": True,
    "image_processor_type": "Qwen2VLImageProcessor",
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "min_pixels": 3136,
    "max_pixels": 12845056,
    "patch_size": 16,
    "merge_size": 2,
    "temporal_patch_size": 2,
}


def save_tiny_omni(folder: Path) -> Path:
    folder = Path(folder)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = Qwen3OmniMoeForConditionalGeneration(_config())
        for name, parameter in model.named_parameters():
            _draw(name, parameter)
    model.save_pretrained(folder, max_shard_size="1MB")
    save_processor(folder, "Qwen3OmniMoeProcessor")
    return folder


def save_processor(folder, class_name):
    _tokenizer().save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    (folder / "preprocessor_config.json").write_text(json.dumps(_PREPROCESSOR | {"processor_class": class_name}))


def _draw(name, parameter):
    """transformers' own initialisation gives a silent waveform, and leaves the talker's experts as raw memory."""
    if parameter.ndim > 1:
        fan_in = parameter.shape[-1] if "experts" in name else parameter[0].numel()
        gain = 0.65 if "code2wav.decoder" in name else 1  # any louder and the waveform clips
        parameter.normal_(0, 1 if "embed" in name and parameter.ndim == 2 else gain / fan_in**0.5)
    elif name.endswith(("gamma", "scale")):
        parameter.fill_(0.5)
    else:  # or a dropped bias or norm would pass
        parameter.add_(torch.randn_like(parameter), alpha=0.02 if "code2wav.decoder" in name else 0.1)


def _config():
    def decoder(**overrides):
        shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
        return shape | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16} | overrides

    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
    experts["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    media = {
        "audio_token_id": TOKEN_IDS["<|audio_pad|>"],
        "image_token_id": TOKEN_IDS["<|image_pad|>"],
        "video_token_id": TOKEN_IDS["<|video_pad|>"],
        "audio_start_token_id": TOKEN_IDS["<|audio_start|>"],
        "vision_start_token_id": TOKEN_IDS["<|vision_start|>"],
        "position_id_per_seconds": 13,
    }
    codec_controls = ["pad", "bos", "eos_token", "nothink", "think_bos", "think_eos"]
    return Qwen3OmniMoeConfig(
        im_start_token_id=TOKEN_IDS["<|im_start|>"],
        im_end_token_id=EOS_TOKEN_ID,
        tts_pad_token_id=TOKEN_IDS["<tts_pad>"],
        tts_bos_token_id=TOKEN_IDS["<tts_text_bos>"],
        tts_eos_token_id=TOKEN_IDS["<tts_text_eod>"],
        **{f"{role}_token_id": TOKEN_IDS[role] for role in _ROLES},
        thinker_config={
            **media,
            "user_token_id": TOKEN_IDS["user"],
            "text_config": decoder(**experts, vocab_size=256 + len(TOKEN_IDS), num_hidden_layers=4),
            "audio_config": {
                "d_model": 32,
                "encoder_layers": 1,
                "encoder_attention_heads": 2,
                "encoder_ffn_dim": 32,
                "downsample_hidden_size": 8,
                "output_dim": 64,
            },
            "vision_config": {
                "depth": 2,
                "hidden_size": 32,
                "num_heads": 2,
                "intermediate_size": 32,
                "out_hidden_size": 64,
                "deepstack_visual_indexes": [0, 1],
            },
        },
        talker_config={
            **media,
            **{f"codec_{name}_id": 70 + i for i, name in enumerate(codec_controls)},
            "thinker_hidden_size": 64,
            "accept_hidden_layer": ACCEPT_LAYER,
            "num_code_groups": NUM_CODE_GROUPS,
            "spatial_merge_size": 2,
            "speaker_id": {"ethan": 80, "aiden": 81},
            "text_config": decoder(**experts, vocab_size=CODEBOOK_SIZE + 1024, shared_expert_intermediate_size=32),
            "code_predictor_config": decoder(vocab_size=CODEBOOK_SIZE, num_code_groups=NUM_CODE_GROUPS),
        },
        code2wav_config=decoder(
            codebook_size=CODEBOOK_SIZE, num_quantizers=NUM_CODE_GROUPS, decoder_dim=64, sliding_window=8
        ),
    )


def _tokenizer():
    tokenizer = Tokenizer(models.BPE({symbol: byte for byte, symbol in bytes_to_unicode().items()}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*_MEDIA_TOKENS.values(), *_CONTROL_TOKENS])
    tokenizer.add_tokens(_ROLES)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=_MEDIA_TOKENS,
    )
