"""A tiny checkpoint with a processor for any multimodal model type, and a trial of it in a server.

It keeps each default config's geometry, such as its patch size, so that the default processor fits it.
"""

import contextlib
import copy
import re
from typing import NamedTuple

import numpy as np
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.video_utils import VideoMetadata

from omni import Capture, Program
from omni.checkpoint import Checkpoint
from omni.config import ServerConfig
from omni.media.video import decode_frames
from omni.models.multimodal.processor import VoxtralForTemplates, load_processor
from omni.models.transformers.pretrained import MODEL_CLASSES
from tests.hooked_sites import is_like_autograd
from tests.media.files import audio_file, chat, part, picture, video_file
from tests.model_types import logit_difference, scale_query_norms, small_fields
from tests.servers import serve_in_thread
from tests.tiny_models import assert_rows_match, byte_tokenizer

MEDIA_TYPES = sorted(MODEL_CLASSES.keys() & PROCESSOR_MAPPING_NAMES.keys())
KINDS = {"image": ["image_processor"], "video": ["video_processor"], "audio": ["feature_extractor", "audio_processor"]}
VOCAB_SIZE, CONTEXT = 512, 8192
_TOKENS = """image video audio boi eoi boa eoa start_image end_image context_image vision_bos vision_eos audio_bos
    audio_eos image_start image_end video_start video_end vision_start vision_end image_wrapper eol eof img_line_break
    image_boundary image_break slice_start slice_end image_id_start image_id_end image_patch"""
_WIDTH_NAMES = """hidden_size embed_dim d_model out_hidden_size output_dim projection_dim projector_hidden_size
    mm_embed_dim text_hidden_size output_proj_dims"""
_TOKEN_NAMES, _WIDTHS = _TOKENS.split(), _WIDTH_NAMES.split()
_TOWER_DEPTHS = ("num_hidden_layers", "depth", "encoder_layers", "num_layers")
_TOWER_SIZES = dict.fromkeys(_WIDTHS, 64) | dict.fromkeys(("intermediate_size", "encoder_ffn_dim"), 128)
_TOWER_SIZES |= dict.fromkeys(("num_attention_heads", "num_heads", "encoder_attention_heads", "num_key_value_heads"), 4)
_TOWER_SIZES |= dict.fromkeys(_TOWER_DEPTHS, 2) | {"head_dim": 16, "global_head_dim": 16}
_TOWER_LISTS = {"deepstack_visual_indexes": [0, 1], "fullatt_block_indexes": [1]}
# Where a default config and its default processor don't fit each other, or the result would be slow.
_TWO_PATCHES = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
_SMALL_CLIP = {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}
_LLAVA = {"vision_config": {"image_size": 56}, "image": _SMALL_CLIP, "processor": _TWO_PATCHES}
_SQUARE = {"size": {"height": 112, "width": 112}}
_IDEFICS = {
    "vision_config": {"image_size": 64, "patch_size": 8},
    "image": {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}},
    "video": {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 64}},
    "processor": {"image_seq_len": 16},
}
_MENDED = {
    **dict.fromkeys(("llava", "vipllava"), _LLAVA),
    **dict.fromkeys(("idefics3", "smolvlm"), _IDEFICS),
    **{name: {"processor": _TWO_PATCHES} for name in ("llava_next", "llava_next_video")},
    "gemma3": {
        "config": {"mm_tokens_per_image": 16},
        "vision_config": {"image_size": 112, "patch_size": 14},
        "image": _SQUARE,
        "processor": {"image_seq_length": 16},
    },
    "internvl": {
        "vision_config": {"image_size": [112, 112]},
        "image": _SQUARE | {"max_patches": 2},
        "video": _SQUARE,
        "processor": {"image_seq_length": 16},
    },
    "mistral3": {"image": {"patch_size": 14}, "processor": {"patch_size": 14, "spatial_merge_size": 2}},
    "voxtral": {"audio_config": {"intermediate_size": 256}, "audio": {"feature_size": 128}},
    "llava_onevision": {"processor": {"num_image_tokens": 729}},
    "paligemma": {"image": {"image_seq_length": 256}},
    "mistral_large4": {"image": {"patch_size": 14}, "processor": {"patch_size": 14, "spatial_merge_size": 2}},
    "llama4": {
        "vision_config": {
            "intermediate_size": 256,
            "projector_input_dim": 64,
            "projector_output_dim": 64,
            "vision_output_dim": 64,
        }
    },
    "gemma4": {"text_config": {"use_bidirectional_attention": "vision"}},
    "glmasr": {"audio": {"feature_size": 128}},
    "aya_vision": {"vision_config": {"image_size": 364}},
    "mllama": {
        "vision_config": {"image_size": 56, "intermediate_layers_indices": [0], "vision_output_dim": 128},
        "text_config": {"cross_attention_layers": [2]},
    },
    "qwen2_audio": {"audio": {"feature_size": 128}},
}


def _small_tower(config):
    fields = config.to_dict()
    small = {name: size for name, size in _TOWER_SIZES.items() if type(fields.get(name)) is int}
    small |= {name: value for name, value in _TOWER_LISTS.items() if name in fields}
    if isinstance(fields.get("layer_types"), list):
        small["layer_types"] = fields["layer_types"][-2:]
    parts = {name: getattr(config, name) for name in config.sub_configs if getattr(config, name, None) is not None}
    return fields | small | {name: _small_tower(each) for name, each in parts.items()}


def _small_text(config):
    fields = small_fields(config) | {"model_type": config.model_type, "vocab_size": VOCAB_SIZE}
    fields |= {name: VOCAB_SIZE for name in ("vocab_size_per_layer_input",) if name in fields}
    if rope := copy.deepcopy(getattr(config, "rope_parameters", None)):
        num_pairs = int(8 * (rope.get("partial_rotary_factor") or getattr(config, "partial_rotary_factor", None) or 1))
        is_multimodal = "mrope_section" in rope or any(
            word in config.model_type for word in ("vl", "4v", "qwen3_5", "qwen4", "omni")
        )
        if is_multimodal and "rope_type" in rope:
            rope["mrope_section"] = [num_pairs - 2 * (num_pairs // 3), num_pairs // 3, num_pairs // 3]
        fields["rope_parameters"] = rope
    return fields | {"max_position_embeddings": CONTEXT}


def _config(model_type, processor, mended):
    default = CONFIG_MAPPING[model_type]()
    towers = {
        name: kind()
        for name, kind in default.sub_configs.items()
        if model_type.startswith("gemma4") and not getattr(default, name)
    }
    default = type(default)(**towers)
    text = default.get_text_config()
    fields = _small_text(text) if text is default else {}
    for name, value in default.to_dict().items():
        if name in default.sub_configs and (own := getattr(default, name)) is not None:
            fields[name] = (_small_text if own is text else _small_tower)(own) | mended.get(name, {})
        elif name in _WIDTHS and type(value) is int:
            fields[name] = 64
        elif name in ("vision_feature_layer", "vision_feature_layers") and isinstance(value, list):
            fields[name] = [-1] * len(value)
        elif name.endswith(("_token_id", "_token_index")) and name not in fields:
            stem, tokenizer = name.rpartition("_")[0], processor.tokenizer
            own = getattr(processor, f"{stem}_id", None)
            token = getattr(processor, stem, None) or getattr(tokenizer, stem, None) or "<|endoftext|>"
            if stem == "image_token" and hasattr(processor, "img_patch_token"):
                own = tokenizer.convert_tokens_to_ids(processor.img_patch_token)
            if stem == "image_token" and hasattr(processor, "full_image_sequence"):  # its own is the opening mark
                own = tokenizer.image_token_id
            fields[name] = own if isinstance(own, int) else tokenizer.convert_tokens_to_ids(str(token))
    return type(default)(**fields | mended.get("config", {}))


def _geometry(model_type):
    """What the default config says of images, which its default processor doesn't always agree with."""
    config = CONFIG_MAPPING[model_type]()
    fields = (getattr(config, "vision_config", None) or config).to_dict() | _MENDED.get(model_type, {}).get(
        "vision_config", {}
    )
    fields["merge_size"] = fields.get("spatial_merge_size")
    return {name: fields[name] for name in ("image_size", "patch_size", "merge_size") if type(fields.get(name)) is int}


def _video_processor_class(*relatives):
    """It is named like its processor, or like its image processor."""
    names = (re.sub(r"(Image)?Processor(Pil)?$", "VideoProcessor", each.__name__) for each in relatives)
    return getattr(transformers, next(name for name in names if hasattr(transformers, name)))


def _part(name, kind, model_type, mended):
    if name not in ("image_processor", "video_processor"):
        return getattr(transformers, FEATURE_EXTRACTOR_MAPPING_NAMES[model_type])(**mended.get("audio", {}))
    names = IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type.removesuffix("_moe"), {})
    own = getattr(
        transformers, names.get("pil") or names.get("torchvision") or kind.__name__.replace("Proc", "ImageProc")
    )
    own = own if name == "image_processor" else _video_processor_class(kind, own)
    geometry, default = _geometry(model_type), own()
    settings = {key: value for key, value in geometry.items() if type(getattr(default, key, None)) is int}
    for key in "size", "crop_size":
        sides = [side for side, length in dict(getattr(default, key, None) or {}).items() if length]
        if "image_size" in geometry and sides in (["height", "width"], ["shortest_edge"]):
            settings[key] = dict.fromkeys(sides, geometry["image_size"])
    return own(**settings | mended.get(name.removesuffix("_processor"), {}))


def _processor(model_type, mended):
    """Its tokenizer gains whatever tokens it turns out to write."""
    kind, tokenizer = getattr(transformers, PROCESSOR_MAPPING_NAMES[model_type]), byte_tokenizer()
    tokenizer._set_model_specific_special_tokens({f"{name}_token": f"<{name}>" for name in _TOKEN_NAMES})
    tokenizer.add_special_tokens(
        {"extra_special_tokens": [f"<{name}>" for name in _TOKEN_NAMES], "bos_token": "<|im_start|>"}
    )
    tokenizer.pad_token = "<|endoftext|>"
    parts = {
        name: tokenizer if "tokenizer" in name else _part(name, kind, model_type, mended)
        for name in kind.get_attributes()
    }
    names = vars(kind(**parts, **mended.get("processor", {}))).items()
    tokenizer.add_tokens(
        [str(value) for name, value in names if name.endswith("_token") and value], special_tokens=True
    )
    processor = kind(**parts, **mended.get("processor", {}))
    if model_type == "voxtral":  # which fixes its token's id at that of a control character here
        tokenizer.add_tokens(["[BEGIN_AUDIO]"], special_tokens=True)
    marks = {name: str(getattr(processor, f"{name}_token", "") or "") for name in KINDS}
    if hasattr(processor, "vision_start_token"):
        marks |= {
            name: processor.vision_start_token + marks[name] + processor.vision_end_token for name in ("image", "video")
        }
    cases = "".join(f"{{% if part.type == '{name}' %}}{mark}{{% endif %}}" for name, mark in marks.items())
    processor.chat_template = (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
        f"{cases}{{{{ part.text }}}}{{% endfor %}}<|im_end|>\n{{% endfor %}}<|im_start|>assistant\n"
    )
    return processor


@torch.no_grad()
def save_tiny_media_type(model_type, folder):
    """Raises if transformers itself can't run the result on a kind of media."""
    mended = _MENDED.get(model_type, {})
    processor = _processor(model_type, mended)
    config, kind = _config(model_type, processor, mended), getattr(transformers, MODEL_CLASSES[model_type])
    assert not config.is_encoder_decoder, "it is an encoder-decoder"
    with torch.device("meta"):
        assert kind._from_config(config).num_parameters() < 6 * 10**7, "it is still large"
    torch.manual_seed(0)
    model = kind._from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    for weight in model.parameters():
        if weight.ndim == 1:
            weight += 0.2 * torch.randn_like(weight)
        elif weight.ndim and weight.is_floating_point():
            weight.normal_(std=weight[0].numel() ** -0.5 if weight.ndim != 3 else weight.shape[-1] ** -0.5)
    scale_query_norms(model)
    model.generation_config = GenerationConfig()
    first = next(name for name in KINDS if has_part(processor, name))
    tried = copy.deepcopy(processor)
    if model_type == "voxtral":  # transformers' own takes no text
        tried.__class__ = VoxtralForTemplates
    most_pieces(model, tried, first)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def has_part(processor, kind):
    return any(getattr(processor, name, None) for name in KINDS[kind])


def sample(kind, seed, count):
    """A chat with one or two pieces of media: as it is sent, and decoded."""
    if kind == "image":
        sent = decoded = [picture(seed, 84, 56), picture(seed + 1, 56, 112)]
    elif kind == "audio":
        decoded = list(np.random.default_rng(seed).uniform(-0.3, 0.3, (2, 24000)).astype(np.float32))
        sent = [audio_file(each, 16000) for each in decoded]
    else:
        sent = [video_file([picture(seed + at + frame, 64, 64) for frame in range(4)], 2) for at in (0, 9)]
        decoded = [np.stack(list(decode_frames(each, lambda _: range(4), ServerConfig()))) for each in sent]
    pairs = [[(" and this ", part(kind, each)) for each in pieces[:count]] for pieces in (sent, decoded)]
    return [chat(*(each for pair in own for each in pair), ", please.") for own in pairs]


def most_pieces(model, processor, kind):
    """Two, or one if transformers takes no more. Raises if it takes none."""
    with contextlib.suppress(ValueError):
        forward(model, processor, sample(kind, 0, 2)[1], [])
        return 2
    assert forward(model, processor, sample(kind, 0, 1)[1], [])[0].logits.isfinite().all(), "its logits aren't finite"
    return 1


def forward(model, processor, messages, reply, has_gradients=False):
    """transformers' own output for the whole chat at once, and the prompt's ids."""
    text = processor.tokenizer.apply_chat_template(messages, chat_template=processor.chat_template, tokenize=False)
    kind = messages[0]["content"][1]["type"]
    items = [each[kind] for each in messages[0]["content"] if each["type"] == kind]
    metadata = [VideoMetadata(4, 2.0, 64, 64, 2.0, frames_indices=[0, 1, 2, 3]) for _ in items]
    arguments = {
        "image": {"images": items},
        "video": {"videos": items, "video_metadata": metadata, "do_sample_frames": False},
        "audio": {"audio": items, "sampling_rate": 16000},
    }
    inputs = dict(processor(text=[text], add_special_tokens=False, return_tensors="pt", **arguments[kind]))
    inputs.pop("video_metadata", None)
    prompt = inputs["input_ids"][0].tolist()
    assert len(prompt) < CONTEXT - 8, "its prompt is too long"
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            inputs[name] = value.to(model.dtype)
        if name == "input_ids" or name == "attention_mask" or name.endswith("token_type_ids"):
            more = reply if name == "input_ids" else [int(name == "attention_mask")] * len(reply)
            inputs[name] = torch.cat([value, value.new_tensor([more])], dim=1)
        elif name == "cross_attention_mask":
            inputs[name] = torch.cat([value, *[value[:, -1:]] * len(reply)], dim=1)
    with torch.set_grad_enabled(has_gradients):
        return model(**inputs, use_cache=False, output_hidden_states=True), prompt


class MediaTrial(NamedTuple):
    implementation: str
    matched: list  # the kinds of media
    refused: dict  # the others that transformers runs, with the reasons
    lone: list  # those that were tried one a prompt, since the server or transformers takes no more
    media: dict  # by kind: where the last result says that its pieces are


def try_media_in_server(folder, serve=serve_in_thread, **settings):
    """Two pieces cut across steps, cold and then cached. Raises `AssertionError` if a result is wrong."""
    config = AutoConfig.from_pretrained(folder)
    processor = load_processor(Checkpoint.open(folder))
    model = getattr(transformers, config.architectures[0]).from_pretrained(folder, attn_implementation="eager")
    settings = {"device": "cpu", "max_num_batched_tokens": 24, "kv_cache_tokens": 2 * CONTEXT} | settings
    with serve(model=str(folder), **settings) as client:
        trial = MediaTrial(client.info().implementation, [], {}, [], {})
        for kind in (kind for kind in KINDS if has_part(processor, kind)):
            try:
                chats = [sample(kind, seed, most_pieces(model, processor, kind)) for seed in (0, 5)]
            except Exception:
                continue  # it was not built for this kind
            options = {"max_tokens": 4, "ignore_eos": True, "capture": Capture([1, "final"])}
            options["media_options"] = {"num_frames": 4} if kind == "video" else {}
            if "only media" in str(
                next(client.map([chats[0][0]], True, **options | {"max_tokens": 0, "cache_salt": "-"}))
            ):
                chats = [sample(kind, seed, 1) for seed in (0, 5)]
            trial.lone.extend([kind] * (len(chats[0][0][0]["content"]) < 4))
            before = client.stats().cached_tokens
            results = [each for _ in range(2) for each in client.map([c[0] for c in chats], True, **options)]
            if isinstance(results[0], Exception):
                trial.refused[kind] = str(results[0])
                continue
            assert client.stats().cached_tokens > before
            for result, (_, decoded) in zip(results, 2 * chats, strict=True):
                assert_like_reference(result, *forward(model, processor, decoded, result.token_ids[:-1]))
            if client.info().reruns is not None:
                asked = {"program": Program(logit_difference), "capture": Capture([1], gradient_of="metric")}
                result = client.generate(chats[0][0], **options | asked)
                # Over an image's positions, float32's own error nears 1e-3. Gemma 4's audio tower takes no float64.
                exact = copy.deepcopy(model) if kind == "audio" else copy.deepcopy(model).double()
                exact.set_experts_implementation("eager")
                output, _ = forward(exact, processor, chats[0][1], result.token_ids[:-1], has_gradients=True)
                metric = (output.logits[..., 7] - output.logits[..., 9]).sum()
                (expected,) = torch.autograd.grad(metric, output.hidden_states[1])
                assert is_like_autograd(result.gradients[1], expected[0].numpy()), "its gradients are not autograd's"
            trial.matched.append(kind)
            trial.media[kind] = results[-1].media
    return trial


def assert_like_reference(result, output, prompt):
    assert result.prompt_token_ids == prompt
    assert_rows_match(result.hidden[1], output.hidden_states[1][0])
    assert_rows_match(result.hidden["final"], output.hidden_states[-1][0])
    assert result.token_ids == output.logits[0, len(prompt) - 1 :].argmax(dim=1).tolist()
