"""What the talker says and how: its voice, which of the thinker's rows it reads, and where its images lie."""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta

from omni.errors import RequestError
from omni.options.sampling import Sampling
from omni.program.computation import NO_TOKEN

Grid = tuple[int, int, int]  # an image's first position, and its height and width in positions

_HEADER_LENGTH = 3  # <|im_start|>, "assistant" and a newline


class Voice(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Who speaks, and how the talker picks its codes. The defaults are those of transformers' `generate`."""

    speaker: str = "ethan"
    max_frames: Annotated[int, Meta(ge=1)] = 4095
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 0.9
    top_k: Annotated[int, Meta(ge=0)] = 50
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1.05
    seed: int | None = None

    @property
    def first_code_sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            repetition_penalty=self.repetition_penalty,
            seed=self.seed,
        )

    @property
    def later_code_sampling(self) -> Sampling:
        """The code predictor is greedy when the talker is. Otherwise the model fixes its settings."""
        seed = None if self.seed is None else ~self.seed  # or it would draw the first codes' noise again
        return Sampling(temperature=float(self.temperature > 0), top_k=50, top_p=0.8, seed=seed)


class Markers(NamedTuple):
    """The thinker's embeddings of the three tokens that frame the text to be spoken."""

    pad: np.ndarray
    start: np.ndarray
    end: np.ndarray


class Cue(NamedTuple):
    """One input row of the talker: a thinker's row, projected, plus a codec token's embedding."""

    row: np.ndarray
    is_media: bool = False  # then `row` is from the thinker's middle layer, which has a projection of its own
    codec_id: int = NO_TOKEN


class Script:
    """The talker's prompt is every user turn, the assistant's header and the speaker. Then each frame is added to
    one token of the reply, and when those run out, to an end marker and padding."""

    def __init__(
        self, config: Any, markers: Markers, token_ids: Sequence[int], grids: Sequence[Grid], speaker: str
    ) -> None:
        talker, thinker = config.talker_config, config.thinker_config
        ids = np.array(token_ids)
        turn_starts = np.flatnonzero(ids[:-1] == config.im_start_token_id)
        if not turn_starts.size or ids[turn_starts[-1] + 1] != config.assistant_token_id:
            raise RequestError(
                "the talker speaks an assistant's turn, and this prompt doesn't end in one: "
                "send chat messages with the generation prompt, or ask for text only"
            )
        self._reply_start = int(turn_starts[-1]) + _HEADER_LENGTH
        self._is_read = np.zeros(self._reply_start, bool)
        for start, end in pairwise(turn_starts):
            self._is_read[start:end] = ids[start + 1] == config.user_token_id
        self._is_read[-_HEADER_LENGTH:] = True
        media_ids = [thinker.audio_token_id, thinker.image_token_id, thinker.video_token_id]
        self._media = set(np.flatnonzero(np.isin(ids[:-_HEADER_LENGTH], media_ids)).tolist())

        controls = [talker.codec_nothink_id, talker.codec_think_bos_id, talker.codec_think_eos_id]
        controls.append(speaker_code(config, speaker))
        self._preamble = [Cue(markers.pad, codec_id=codec_id) for codec_id in controls]
        self._preamble.append(Cue(markers.start, codec_id=talker.codec_pad_id))
        self._markers = markers

        self.prompt_length = int(self._is_read.sum()) + len(self._preamble)
        self.grids = [
            (int(self._is_read[:first].sum()), height, width)
            for first, height, width in grids
            if first < self._reply_start and self._is_read[first]
        ]

        self._prompt: list[Cue] = []
        self._reply: deque[np.ndarray] = deque()
        self._num_heard = 0
        self._has_ended = False

    def hear(self, embeddings: np.ndarray, middle: np.ndarray) -> None:
        """Take the thinker's next rows: its layer 0, and the layer that the talker accepts."""
        for position, (embedding, state) in enumerate(zip(embeddings, middle, strict=True), self._num_heard):
            if position >= self._reply_start:
                self._reply.append(embedding)
            elif self._is_read[position]:
                self._prompt.append(Cue(state, is_media=True) if position in self._media else Cue(embedding))
                if position == self._reply_start - 1:
                    self._prompt += self._preamble
        self._num_heard += len(embeddings)

    def end(self) -> None:
        """The thinker has finished."""
        self._has_ended = True
        self._reply.append(self._markers.end)

    @property
    def is_blank(self) -> bool:
        """Whether the reply ended with nothing to say. Its last token has no row, so one token is nothing."""
        return self._has_ended and self._num_heard <= self._reply_start

    def take_prompt(self) -> list[Cue]:
        """The prompt's rows that have come since the last call."""
        cues, self._prompt = self._prompt, []
        return cues

    def take_text(self) -> np.ndarray | None:
        """The row that goes with the next frame, if it has come."""
        if self._reply:
            return self._reply.popleft()
        return self._markers.pad if self._has_ended else None


def speaker_code(config: Any, speaker: str) -> int:
    codes: dict[str, int] = config.talker_config.speaker_id
    if speaker.lower() not in codes:
        raise RequestError(f"speaker {speaker!r} is unknown: this model has {', '.join(sorted(codes))}")
    return codes[speaker.lower()]
