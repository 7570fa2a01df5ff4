"""Where a speaker's turn begins, pauses and ends, by Silero's voice activity detector."""

from functools import cache
from importlib.metadata import distribution
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

SPEECH_RATE = 16_000  # of Silero's model, and of Whisper
FRAME_SAMPLES = 512
FRAME_MS = 1000 * FRAME_SAMPLES // SPEECH_RATE
_CONTEXT_SAMPLES = 64  # the model sees the end of the frame before
_STATE_SHAPE = (1, 1, 128)

_MIN_SPEECH_FRAMES = 4  # 128 ms: longer than a click, and shorter than a word
_HYSTERESIS = 0.7  # speech goes on while its probability is above this share of the threshold
_MIN_PEAK = 1e-4


class Frame(NamedTuple):
    samples: np.ndarray
    probability: float


class VoiceActivity:
    """Follows one stream of sound, and says how likely each frame is to be speech."""

    def __init__(self) -> None:
        self._model = _model()
        self._state = {name: np.zeros(_STATE_SHAPE, np.float32) for name in "hc"}
        self._held = np.zeros(_CONTEXT_SAMPLES, np.float32)

    def frames(self, samples: np.ndarray) -> list[Frame]:
        """Those that these samples complete."""
        self._held = np.concatenate([self._held, samples], dtype=np.float32)
        if len(self._held) < _CONTEXT_SAMPLES + FRAME_SAMPLES:
            return []
        windows = np.lib.stride_tricks.sliding_window_view(self._held, _CONTEXT_SAMPLES + FRAME_SAMPLES)
        windows = windows[::FRAME_SAMPLES].copy()
        self._held = self._held[len(windows) * FRAME_SAMPLES :].copy()
        probabilities, self._state["h"], self._state["c"] = self._model.run(None, {"input": windows, **self._state})
        return list(map(Frame, windows[:, _CONTEXT_SAMPLES:], probabilities.tolist()))

    def rest(self) -> Frame:
        """Gives up the samples that fill no frame."""
        self._held, rest = self._held[-_CONTEXT_SAMPLES:], self._held[_CONTEXT_SAMPLES:]
        return Frame(rest, 0.0)


@cache
def _model() -> Any:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = settings.inter_op_num_threads = 1
    # By its path, since importing the package would import torch.
    file = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
    return onnxruntime.InferenceSession(str(file), settings, ["CPUExecutionProvider"])


class TurnRules(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """Under the names of OpenAI's `server_vad`."""

    threshold: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.5
    prefix_padding_ms: Annotated[int, msgspec.Meta(ge=0, le=10_000)] = 300
    silence_duration_ms: Annotated[int, msgspec.Meta(ge=0, le=60_000)] = 500


class Turn:
    """The frames of one turn. With no `rules` it keeps them all, and only its owner ends it."""

    def __init__(self, rules: TurnRules | None = None) -> None:
        self.rules = rules
        self.frames: list[np.ndarray] = []
        self.num_samples = 0
        self.has_begun = False
        self.speech_end = 0  # in `frames`, once it has begun
        self._run = 0  # frames of speech in a row

    @property
    def seconds(self) -> float:
        return self.num_samples / SPEECH_RATE

    @property
    def silence_ms(self) -> int:
        return (len(self.frames) - self.speech_end) * FRAME_MS if self.has_begun else 0

    @property
    def is_over(self) -> bool:
        return self.rules is not None and self.silence_ms >= max(1, self.rules.silence_duration_ms)

    def add(self, frame: Frame) -> None:
        threshold = (self.rules or _DEFAULT_RULES).threshold * (_HYSTERESIS if self._run else 1)
        self._run = self._run + 1 if frame.probability >= threshold else 0
        self.frames.append(frame.samples)
        self.num_samples += len(frame.samples)
        if self.rules is not None and not self.has_begun:
            num_early = max(0, len(self.frames) - self._run - self.rules.prefix_padding_ms // FRAME_MS)
            self.num_samples -= sum(map(len, self.frames[:num_early]))
            del self.frames[:num_early]
        self.has_begun |= self._run >= _MIN_SPEECH_FRAMES
        if self.has_begun and self._run:
            self.speech_end = len(self.frames)

    def samples(self, first_frame: int = 0) -> np.ndarray:
        return np.concatenate([np.empty(0, np.float32), *self.frames[first_frame:]])


_DEFAULT_RULES = TurnRules()


def has_speech(samples: np.ndarray) -> bool:
    """Of a whole recording. It is judged at full scale, since Whisper also hears very faint speech."""
    scaled = np.pad(samples / np.abs(samples).max(initial=_MIN_PEAK), (0, -len(samples) % FRAME_SAMPLES))
    activity, turn = VoiceActivity(), Turn()
    for start in range(0, len(scaled), SPEECH_RATE):
        for frame in activity.frames(scaled[start : start + SPEECH_RATE]):
            turn.add(frame)
        if turn.has_begun:
            return True
    return False
