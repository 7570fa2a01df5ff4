"""A checkpoint's own processor, given one file at a time: its tensors, and the text that replaces its placeholder."""

import copy
import math
import threading
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers import AutoImageProcessor, AutoProcessor, BatchFeature, VoxtralProcessor
from transformers.image_processing_backends import TorchvisionBackend
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.video_processing_utils import BaseVideoProcessor
from transformers.video_utils import VideoMetadata

from omni.checkpoint import Checkpoint
from omni.config import ServerConfig
from omni.media.audio import decode_audio
from omni.media.image import decode_image
from omni.media.parts import Kind, Media
from omni.media.processor import Piece, Placeholder, Prepared, wants_special_tokens
from omni.media.video import Timeline, decode_frames, evenly
from omni.models.config import UnsupportedError, is_built_in, reason_for
from omni.models.multimodal.options import MediaOptions

_VOXTRAL_FRAMES_A_ROW = 8  # a convolution halves them, and the projector joins four
_VOXTRAL_BEGIN = "[BEGIN_AUDIO]"

_PARTS: dict[Kind, tuple[str, ...]] = {
    "image": ("image_processor",),
    "video": ("video_processor",),
    "audio": ("feature_extractor", "audio_processor"),
}
_FPS, _MAX_FRAMES, _MAX_OWN_FRAMES = 1.0, 16, 64  # the last, for a video processor that chooses frames itself
_WORD = "Hello"

_MAX_SKEW = 1.35  # between a grid's shape and its picture's, which rounding to whole patches can explain


def load_processor(checkpoint: Checkpoint, trust_remote_code: bool = False) -> Any:
    folder, is_remote = checkpoint.folder, not is_built_in(checkpoint, trust_remote_code)
    parts = {} if is_remote else _unnamed_video_processor(checkpoint)
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=is_remote, **parts)
    if isinstance(getattr(processor, "image_processor", None), TorchvisionBackend):
        # Pillow's form, if it has one. The two resize a little differently, and stored rows must stay comparable.
        images = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=is_remote)
        processor.image_processor = images
    if type(processor) is VoxtralProcessor:
        processor.__class__ = VoxtralForTemplates
    processor.chat_template = processor.chat_template or processor.tokenizer.chat_template
    return processor


def _unnamed_video_processor(checkpoint: Checkpoint) -> dict[str, Any]:
    """If its files name none. transformers would go by the image processor's name, and give Qwen3-VL Qwen2-VL's."""
    name = PROCESSOR_MAPPING_NAMES.get(checkpoint.config.get("model_type", ""), "")
    own = getattr(transformers, f"{name.removesuffix('Processor')}VideoProcessor", None)
    if own is None or not issubclass(own, BaseVideoProcessor):  # LlavaNextVideoProcessor is another model's whole one
        return {}
    settings, _ = own.get_video_processor_dict(checkpoint.folder)
    return {} if settings.get("video_processor_type") else {"video_processor": own.from_dict(settings)}


class VoxtralForTemplates(VoxtralProcessor):
    """Voxtral's processor leaves a sound's tokens to Mistral's own tokenizer, so that one step is done here."""

    def __call__(self: Any, text: list[str], audio: list[Any], **options: Any) -> BatchFeature:
        settings = self._merge_kwargs(**options)["audio_kwargs"]
        num_frames = settings.pop("max_source_positions")
        features = self._retrieve_input_features(audio, num_frames, **settings)
        expanded, *rest = text[0].replace(_VOXTRAL_BEGIN + self.audio_token, self.audio_token).split(self.audio_token)
        for samples, after in zip(audio, rest, strict=True):
            num_chunks = -(-len(samples) // settings["pad_to_multiple_of"])
            expanded += _VOXTRAL_BEGIN + self.audio_token * (num_chunks * num_frames // _VOXTRAL_FRAMES_A_ROW) + after
        token_ids = self.tokenizer([expanded], add_special_tokens=options["add_special_tokens"], return_tensors="pt")
        return BatchFeature({"input_ids": token_ids["input_ids"], "input_features": features})


class Clip(NamedTuple):
    frames: np.ndarray  # [frames, height, width, 3]
    metadata: VideoMetadata


class PretrainedProcessor:
    """The `MediaProcessor` of any of transformers' models. Start-up fills in what only a run of the model can show."""

    def __init__(self, processor: Any) -> None:
        if not processor.chat_template:
            raise UnsupportedError("it has no chat template to put media in")
        self.chat_template = processor.chat_template
        self.tokenizer = processor.tokenizer
        self.token_ids: set[int] = set()
        self.bidirectional_kinds: set[Kind] = set()
        self.lone_kinds: set[Kind] = set()
        self.refusals: dict[Kind, str] = {}
        self.placeholders: dict[Kind, Placeholder] = {}
        self._processor = processor
        self._options = MediaOptions(processor)
        self.check_options = self._options.check
        self._tokenizer_lock = threading.Lock()
        for kind in _PARTS:
            if self.part(kind) and (token := str(getattr(processor, f"{kind}_token", None) or "")):
                is_known = token in self.render([{"type": kind}])
                self.placeholders[kind] = Placeholder({"type": kind} if is_known else _text(token), token)
        self.takes_strings = _WORD in self.render(_WORD)
        self._reads_clips = "video" in self.placeholders

    def part(self, kind: Kind) -> Any:
        return next(filter(None, (getattr(self._processor, name, None) for name in _PARTS[kind])), None)

    def settle(self, refusals: Mapping[Kind, str]) -> None:
        """Withdraw the kinds that failed their check. A model that reads only images reads a video as its frames."""
        self.refusals = dict(refusals)
        self.placeholders = {kind: each for kind, each in self.placeholders.items() if kind not in refusals}
        if not self._reads_clips and "image" in self.placeholders.keys() - self.lone_kinds:
            self.placeholders["video"] = self.placeholders["image"]
            self.bidirectional_kinds |= {"video"} if "image" in self.bidirectional_kinds else set()

    def render(self, content: Any) -> str:
        """A user's turn. It is empty if the template can't take such content."""
        try:
            options = {"chat_template": self.chat_template, "add_generation_prompt": True, "tokenize": False}
            return str(self.tokenizer.apply_chat_template([{"role": "user", "content": content}], **options))
        except Exception:  # a template can raise anything
            return ""

    def prepare(self, media: Media, options: Mapping[str, Any], config: ServerConfig) -> Prepared:
        if media.kind == "image":
            return self.prepare_decoded("image", decode_image(media.data, config), options)
        if media.kind == "audio":
            return self._prepare_sound(decode_audio(media.data, self.part("audio").sampling_rate, config))
        if self._reads_clips:
            return self.prepare_decoded("video", self._decode_clip(media.data, options, config), options)

        def choose(timeline: Timeline) -> list[int]:
            count = options.get("num_frames") or timeline.seconds * (options.get("fps") or _FPS)
            most = options.get("max_frames") or max(_MAX_FRAMES, options.get("num_frames") or 0)
            return evenly(timeline.num_frames, min(count, most))

        frames = decode_frames(media.data, choose, config)
        each = [self.prepare_decoded("image", frame, {**options, "split": False}) for frame in frames]
        # Each frame gets the marks that the template puts around an image.
        text = self._between_images().join(one.text for one in each)
        return Prepared(text, [piece for one in each for piece in one.pieces], each[0].also_replaces)

    def _between_images(self) -> str:
        image = self.placeholders["image"]
        return self.render([image.part, image.part]).split(image.token)[1]

    def prepare_decoded(self, kind: Kind, item: Any, options: Mapping[str, Any]) -> Prepared:
        """It goes through in a chat of its own, so that the model can encode it alone."""
        placeholder = self.placeholders[kind]
        before, _, after = (text := self.render([placeholder.part, _text(_WORD)])).partition(placeholder.token)
        try:
            inputs, expanded = self.run(text, kind, [item], options)
        except Exception as error:  # its refusals, such as of an aspect ratio, are of any class
            raise ValueError(f"the model's processor can't take this {kind}: {reason_for(error, 'it')}") from None
        # What the processor wrote in the placeholder's place lies between the two ends that it left alone.
        start, num_last = _num_shared(before, expanded), _num_shared(after[::-1], expanded[::-1])
        replacement = expanded[start : len(expanded) - num_last]
        around = before[start:], after[: len(after) - num_last]
        positions = np.flatnonzero(np.isin(inputs["input_ids"][0], list(self.token_ids))).tolist()
        if not positions:
            raise ValueError(f"the {kind} is too small: the model's processor gives it no position")
        height, width = item.frames.shape[1:3] if kind == "video" else item.size[::-1] if kind == "image" else (1, 1)
        grids = [] if kind == "audio" else _grids_for(inputs, positions, width / height)
        size = sum(each.nbytes for each in inputs.values() if isinstance(each, torch.Tensor))
        return Prepared(replacement, [Piece(inputs, positions, grids, size)], around)

    def run(
        self, text: str, kind: Kind, items: Sequence[Any], options: Mapping[str, Any]
    ) -> tuple[dict[str, Any], str]:
        """The processor's tensors, and the text that it tokenized."""
        arguments: dict[str, Any] = {"images": list(items), "images_kwargs": self._options.arguments(kind, options)}
        if kind == "audio":
            arguments = {"audio": list(items), "sampling_rate": self.part(kind).sampling_rate}
        elif kind == "video":
            own = {"do_sample_frames": False, "video_metadata": [copy.copy(clip.metadata) for clip in items]}
            arguments = {"videos": [clip.frames for clip in items], "videos_kwargs": own | arguments["images_kwargs"]}
        processor = copy.copy(self._processor)
        processor.tokenizer = tokenizer = _WatchedTokenizer(self.tokenizer, self._tokenizer_lock)
        add_special_tokens = wants_special_tokens(text, self.tokenizer.bos_token)
        inputs = processor(text=[text], add_special_tokens=add_special_tokens, return_tensors="pt", **arguments)
        return {name: value for name, value in inputs.items() if name != "video_metadata"}, tokenizer.text

    def _prepare_sound(self, samples: np.ndarray) -> Prepared:
        extractor = self.part("audio")
        rate, window, most = extractor.sampling_rate, getattr(extractor, "n_fft", 1), getattr(extractor, "n_samples", 0)
        if len(samples) < window:
            raise ValueError(f"the audio lasts {len(samples) / rate:.3f} s: this model needs {window / rate} s or more")
        prepared = self.prepare_decoded("audio", samples, {})
        # Many extractors cut a long sound without a word. Half a second more must give more rows.
        may_be_cut = most and len(samples) > most + rate // 2
        if may_be_cut and prepared.text == self.prepare_decoded("audio", samples[:most], {}).text:
            seconds = len(samples) / rate
            raise ValueError(f"the audio lasts {seconds:.1f} s, and this model hears {most / rate:g} s: cut it")
        return prepared

    def _decode_clip(self, data: bytes, options: Mapping[str, Any], config: ServerConfig) -> Clip:
        sampler, metadata = self.part("video"), VideoMetadata(0)

        def choose(timeline: Timeline) -> list[int]:
            metadata.total_num_frames, metadata.duration, metadata.width, metadata.height = timeline
            metadata.fps = timeline.num_frames / timeline.seconds
            indices, most = np.arange(timeline.num_frames), _MAX_FRAMES
            if options.get("fps") or options.get("num_frames"):
                indices = indices[evenly(len(indices), options.get("num_frames") or timeline.seconds * options["fps"])]
                most = options.get("num_frames") or _MAX_OWN_FRAMES
            elif sampler.do_sample_frames or sampler.fps:
                indices, most = _chosen_by(sampler, metadata), _MAX_OWN_FRAMES
            kept: list[int] = indices[evenly(len(indices), options.get("max_frames") or most)].tolist()
            # Some models read frames in pairs, and their processors refuse a lone one.
            kept += kept[-1:] * ((getattr(sampler, "temporal_patch_size", None) or 1) - len(kept))
            metadata.frames_indices = kept
            return kept

        frames = list(decode_frames(data, choose, config, together=True))
        return Clip(np.stack([np.asarray(frame.resize(frames[0].size)) for frame in frames]), metadata)


def _chosen_by(sampler: Any, metadata: VideoMetadata) -> np.ndarray:
    """All the frames, of a clip that is too short for the video processor to choose from."""
    try:
        indices = np.asarray(sampler.sample_frames(metadata=metadata))
    except (ValueError, ArithmeticError, IndexError):
        indices = np.empty(0)
    return indices if len(indices) else np.arange(metadata.total_num_frames)


class _WatchedTokenizer:
    """Stands in for a processor's tokenizer, in one call, and keeps the text that it is given."""

    def __init__(self, tokenizer: Any, lock: threading.Lock) -> None:
        self.text = ""
        self._tokenizer = tokenizer
        self._lock = lock  # each call sets its padding, which another must not be using

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: Any, *args: Any, **kwargs: Any) -> Any:
        self.text = text if isinstance(text, str) else text[0]
        with self._lock:
            return self._tokenizer(text, *args, **kwargs)


def _num_shared(one: str, other: str) -> int:
    return len(commonprefix([one, other]))  # noqa: RUF071


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _grids_for(inputs: Mapping[str, Any], positions: Sequence[int], aspect: float) -> list[tuple[int, int]]:
    """The height and width of each tile or frame, in the rows' order. Empty if they fit no such layout."""
    count = len(positions)
    if (patches := next((value for name, value in inputs.items() if name.endswith("grid_thw")), None)) is not None:
        merge = math.isqrt(int(patches.prod(dim=1).sum()) // count) or 1
        grids = [(height // merge, width // merge) for times, height, width in patches.tolist() for _ in range(times)]
        return grids if sum(map(math.prod, grids)) == count else []
    pixels = next((value for name, value in inputs.items() if name.startswith("pixel_values")), None)
    shape, num_runs = list(getattr(pixels, "shape", ())), 1 + int(np.count_nonzero(np.diff(positions) > 1))
    num_tiles, aspect = (math.prod(shape[:-3]), shape[-1] / shape[-2]) if len(shape) >= 4 else (num_runs, aspect)
    if count % num_tiles:
        return []
    size = count // num_tiles
    # If one tile is cut into runs, a token ends each of its lines.
    heights = [num_runs] if num_tiles == 1 < num_runs else range(1, size + 1)
    fits = ((abs(math.log(size / height**2 / aspect)), height) for height in heights if size % height == 0)
    skew, height = min(fits, default=(math.inf, 1))
    return [(height, size // height)] * num_tiles if skew <= math.log(_MAX_SKEW) else []
