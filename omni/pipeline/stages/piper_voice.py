"""A Piper voice. piper-tts is under the GPL, and only this module imports it."""

import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from piper import PiperConfig, PiperVoice, SynthesisConfig

from omni.errors import LaunchError
from omni.runtime import progress

_REPOSITORY = "rhasspy/piper-voices"
_NAME = re.compile(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)")
# Piper takes [[...]] for phonemes, stops at a NUL, and would spell out Markdown's marks.
_UNSPOKEN = re.compile(r"[\[\]`\x00]|\*{2,}|#{2,}")


class Voice:
    def __init__(self, name: str, device: str, threads: int) -> None:
        """`name` is one of rhasspy/piper-voices, or an .onnx file with its .onnx.json beside it."""
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # other stages need the cores
        session = onnxruntime.InferenceSession(_file(name, ""), settings, [_provider(device)])
        config = PiperConfig.from_dict(json.loads(Path(_file(name, ".json")).read_bytes()))
        self.name = Path(name).name.removesuffix(".onnx")
        self.sample_rate: int = config.sample_rate
        self.speaker_ids: dict[str, int] = dict(config.speaker_id_map)
        self._piper = PiperVoice(session, config)

    def say(self, text: str, speaker_id: int | None = None, speed: float = 1.0) -> np.ndarray:
        # Not normalized: each clause would get a loudness of its own.
        settings = SynthesisConfig(speaker_id, self._piper.config.length_scale / speed, normalize_audio=False)
        sentences = self._piper.synthesize(_UNSPOKEN.sub(" ", text), settings) if text.strip() else ()
        return np.concatenate([np.empty(0, np.float32), *(sentence.audio_float_array for sentence in sentences)])


def _file(name: str, suffix: str) -> str:
    if name.endswith(".onnx"):
        if not Path(name + suffix).is_file():
            raise LaunchError(f"the voice's file {name}{suffix} doesn't exist")
        return name + suffix
    if not (parts := _NAME.fullmatch(name)):
        raise LaunchError(f"voice {name!r} must be an .onnx file, or a name such as en_US-ljspeech-medium")
    path = f"{parts[2]}/{parts[1]}/{parts[3]}/{parts[4]}/{name}.onnx{suffix}"
    if isinstance(cached := try_to_load_from_cache(_REPOSITORY, path), str):
        return cached
    progress.downloading(f"the voice's file {name}.onnx{suffix}")
    try:
        return hf_hub_download(_REPOSITORY, path)
    except OSError as error:
        raise LaunchError(f"can't fetch voice {name!r} from {_REPOSITORY}: {str(error).splitlines()[0]}") from None


def _provider(device: str) -> str | tuple[str, dict[str, str]]:
    kind, _, number = device.partition(":")
    if device == "cpu":
        return "CPUExecutionProvider"
    if kind != "cuda" or not (number or "0").isdecimal():
        raise LaunchError(f"device {device!r} is unknown: use cpu, cuda or cuda:N")
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise LaunchError(f"device {device} needs onnxruntime-gpu in place of onnxruntime")
    return "CUDAExecutionProvider", {"device_id": number or "0"}
