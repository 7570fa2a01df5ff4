"""Seeded models that speak, each saved by transformers with its processor and codec, as they are published."""

import json

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from tests.tiny_models import byte_tokenizer

NUM_CODES, NUM_CODEBOOKS = 64, 4
TINY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_MIMI = TINY | {"num_filters": 4, "upsample_groups": 64, "sliding_window": 6, "layer_scale_initial_scale": 0.5}


def _template(before, text, audio, after, opening=""):
    """What each turn and each of its parts is written as, and what opens the reply."""
    parts = f"{{% for part in turn.content %}}{{% if part.type == 'text' %}}{text}{{% else %}}{audio}{{% endif %}}"
    turns = f"{{% for turn in messages %}}{before}{parts}{{% endfor %}}{after}{{% endfor %}}"
    return f"{turns}{{% if add_generation_prompt %}}{opening}{{% endif %}}"


def _tokenizer(**marks):
    """With the id of each mark, named as the configs name it."""
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer().backend_tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        padding_side="left",
        extra_special_tokens=marks,
    )
    return tokenizer, {f"{name}_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()}


@torch.no_grad()
def seeded(kind, config, volume=0.05):
    """transformers' own initialisation gives silence, and one code over and over."""
    torch.manual_seed(0)
    model = kind(config).eval()
    for name, weight in [*model.named_parameters(), *(each for each in model.named_buffers() if "embed" in each[0])]:
        if weight.ndim == 2 and ("embed" in name or "codebook.weight" in name) and "proj" not in name:
            weight.normal_()
        elif "codebooks_head" in name:
            weight.normal_(0, weight.shape[1] ** -0.5)
        elif weight.ndim > 1 and "alpha" not in name:
            weight.normal_(0, weight[0].numel() ** -0.5)
        elif isinstance(weight, torch.nn.Parameter):  # or a dropped bias or norm would pass
            weight.add_(torch.randn_like(weight), alpha=0.02)
    for layer in model.modules():  # the sound must depend on the codes far more than on the biases, and not clip
        if isinstance(layer, torch.nn.ConvTranspose1d):
            layer.weight.normal_(0, (3 * layer.in_channels / layer.groups) ** -0.5)
        elif isinstance(layer, torch.nn.Conv1d):
            layer.weight *= volume if layer.out_channels == 1 else 0.7
    return model


def _save(folder, model, processor, **settings):
    model.generation_config.update(do_sample=True, **settings, _from_model_config=False, allow_custom_entries=True)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _saved_codec(folder, codec):
    """A processor's files only name its codec."""
    codec.save_pretrained(folder / "codec")
    return type(codec).from_pretrained(folder / "codec")


def save_csm(folder, shape=TINY, depth=TINY | {"hidden_size": 32}, codec=_MIMI, num_codebooks=NUM_CODEBOOKS):
    tokenizer, ids = _tokenizer(audio_token="<|AUDIO|>", audio_eos_token="<|audio_eos|>")
    codes = {"num_codebooks": num_codebooks, "vocab_size": NUM_CODES + 3}
    sizes = {"codebook_size": NUM_CODES, "num_quantizers": num_codebooks}
    config = tf.CsmConfig(
        **shape | codes | ids,
        text_vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=None,
        codebook_pad_token_id=NUM_CODES + 2,
        depth_decoder_config=depth | codes | {"backbone_hidden_size": shape["hidden_size"]},
        codec_config=tf.MimiConfig(**codec, **sizes, codebook_dim=16, vector_quantization_hidden_dimension=16),
    )
    template = _template("", "[{{ turn.role }}]{{ part.text }}<|im_end|>", "<|AUDIO|><|audio_eos|>", "")
    processor = tf.CsmProcessor(tf.EncodecFeatureExtractor(sampling_rate=24_000), tokenizer, chat_template=template)
    sampling = {"temperature": 0.9, "top_k": 50, "do_sample": True}
    own = {f"depth_decoder_{name}": value for name, value in sampling.items()}
    model = seeded(tf.CsmForConditionalGeneration, config)
    with torch.no_grad():  # a frame of zeros ends the speech, so here one zero leads to the next
        own_depth, zero = model.depth_decoder, torch.randn(shape["hidden_size"])
        own_depth.model.embed_tokens.weight[:: NUM_CODES + 3] = 4 * zero
        direction = own_depth.model.inputs_embeds_projector(zero)
        own_depth.codebooks_head.weight[..., 0] = direction / direction.norm()
    return _save(folder, model, processor, temperature=0.9, top_k=50, **own)


def save_dia(folder, shape=TINY, encoder=TINY, codec_width=64, delays=(0, 2, 3, 4)):
    heads = {"cross_num_attention_heads": shape["num_attention_heads"], "cross_head_dim": shape["head_dim"]}
    heads |= {"cross_num_key_value_heads": shape["num_attention_heads"], "cross_hidden_size": encoder["hidden_size"]}
    marks = {f"{name}_token_id": NUM_CODES + number for number, name in enumerate(("eos", "pad", "bos"))}
    config = tf.DiaConfig(
        encoder_config=encoder | {"num_key_value_heads": encoder["num_attention_heads"]},
        decoder_config=shape | heads | marks | {"vocab_size": NUM_CODES + 4, "num_channels": len(delays)},
        delay_pattern=list(delays),
    )
    sizes = {"n_codebooks": len(delays), "codebook_size": NUM_CODES, "sampling_rate": 44_100}
    dac = seeded(tf.DacModel, tf.DacConfig(encoder_hidden_size=4, decoder_hidden_size=codec_width, **sizes))
    extractor = tf.DiaFeatureExtractor(sampling_rate=44_100, hop_length=512)
    processor = tf.DiaProcessor(extractor, tf.DiaTokenizer(), _saved_codec(folder, dac))
    model = seeded(tf.DiaForConditionalGeneration, config)
    with torch.no_grad():  # its attention has no scale of its own, and would be so sharp that rounding decides
        for name, weight in model.named_parameters():
            weight *= shape["head_dim"] ** -0.5 if "q_proj" in name else 1
    return _save(folder, model, processor, guidance_scale=3.0, temperature=1.8, top_k=20, top_p=0.9)


def save_higgs(folder, shape=TINY, codec_width=64, num_codebooks=NUM_CODEBOOKS):
    marks = {"audio_token": "<|AUDIO_OUT|>", "audio_bos_token": "<|audio_out_bos|>"}
    tokenizer, ids = _tokenizer(**marks, audio_delay_token="<|delay|>", audio_eos_token="<|audio_eos|>")
    del ids["audio_eos_token_id"]
    edges = {"audio_stream_bos_id": NUM_CODES, "audio_stream_eos_id": NUM_CODES + 1}
    config = tf.HiggsAudioV2Config(
        **shape | ids | edges,
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        num_codebooks=num_codebooks,
        codebook_size=NUM_CODES + 2,
    )
    hearing = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes = {"encoder_hidden_size": 2, "decoder_hidden_size": codec_width}
    sizes |= {f"{way}sampling_ratios": [8, 5, 4, 2, 3] for way in ("up", "down")}
    codec_config = tf.HiggsAudioV2TokenizerConfig(
        target_bandwidths=[(num_codebooks + 0.5) * 25 * 6 / 1000],  # 25 frames a second, and 6 bits a code
        codebook_size=NUM_CODES,
        codebook_dim=8,
        acoustic_model_config={"model_type": "dac", **sizes},
        semantic_model_config={"model_type": "hubert", "conv_dim": [8] * 7, **hearing},
    )
    codec = _saved_codec(folder, seeded(tf.HiggsAudioV2TokenizerModel, codec_config, volume=0.02))
    sound = "<|audio_out_bos|><|AUDIO_OUT|><|audio_eos|>"
    template = _template("{{ turn.role }}: ", "{{ part.text }}", sound, "<|im_end|>", "assistant: <|audio_out_bos|>")
    extractor = tf.DacFeatureExtractor(sampling_rate=24_000, hop_length=1)
    processor = tf.HiggsAudioV2Processor(extractor, tokenizer, codec, chat_template=template, **edges)
    model = seeded(tf.HiggsAudioV2ForConditionalGeneration, config)
    with torch.no_grad():  # a trained model never starts again, and only its first codebook ends the speech
        head = model.audio_lm_head.weight.view(num_codebooks, NUM_CODES + 2, -1)
        head[:, NUM_CODES], head[1:, NUM_CODES + 1] = 0, 0
        head[0, NUM_CODES + 1] *= 1.6
    _save(folder, model, processor, top_k=50, top_p=0.95, ras_win_len=7, ras_win_max_num_repeat=2)
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    tensors["audio_decoder_proj.audio_lm_head.weight"] = tensors[
        "audio_lm_head.weight"
    ].clone()  # as its converter has it
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_pocket_tts(folder, shape=TINY, flow=(32, 2), codec=_MIMI):
    names = "audio_prompt_token", "audio_latent_token", "audio_prompt_bos_token", "audio_bos_token"
    tokenizer, ids = _tokenizer(**{name: f"<|{name.removesuffix('_token')}|>" for name in names})
    head = {"hidden_size": flow[0], "num_hidden_layers": flow[1], "condition_dim": shape["hidden_size"]}
    config = tf.PocketTTSConfig(
        **shape | ids, vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, flow_head_config=head
    )
    mimi = _saved_codec(folder, seeded(tf.PocketTTSAudioTokenizerModel, tf.PocketTTSAudioTokenizerConfig(**codec), 0.2))
    template = _template("", "{{ part.text }}", "<|audio_prompt_bos|><|audio_prompt|>", "<|audio_bos|>")
    processor = tf.PocketTTSProcessor(tf.PocketTTSFeatureExtractor(), tokenizer, mimi, chat_template=template)
    model = seeded(tf.PocketTTSForConditionalGeneration, config)
    model.latent_mean.normal_(0, 0.1), model.latent_std.uniform_(1, 2)
    model.model.audio_latent_proj.weight.data *= 0.2  # or each frame would magnify the rounding of the last
    (folder / "voices").mkdir()
    for name, length in ("marius", 5), ("alba", 19):
        size = 1, shape["num_key_value_heads"], length, shape["head_dim"]
        layers = range(shape["num_hidden_layers"])
        prefix = {f"layers.{layer}.{kind}": torch.randn(size) for layer in layers for kind in ("keys", "values")}
        save_file(prefix, folder / "voices" / f"{name}.safetensors")
    return _save(folder, model, processor, temperature=0.7, eos_threshold=0)


SAVERS = {"csm": save_csm, "dia": save_dia, "higgs": save_higgs, "pocket_tts": save_pocket_tts}


def change_settings(folder, **changes):
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
