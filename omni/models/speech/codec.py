"""Turns streams of frames into sound, a piece at a time. Pieces start short, for a quick first sound, and double."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

_FIRST_PIECE_S, _LONGEST_PIECE_S = 0.16, 2.0
_BATCH_S = 3.0  # of sound in one call. More would outgrow a CPU's caches, and the memory that a GPU keeps free


@dataclass(eq=False)
class CodecStream:
    piece_frames: int  # of its next piece
    frames: list[np.ndarray] = field(default_factory=list)
    num_decoded: int = 0
    has_ended: bool = False
    carry: Any = None  # what the codec keeps from one piece for the next
    speaker: str = ""  # these two are for a codec that adds the voice itself
    seed: int = 0


class Piece(NamedTuple):
    codes: np.ndarray  # [frames, width]
    audio: np.ndarray | None  # None if a later stage makes it

    @property
    def data(self) -> dict[str, np.ndarray]:
        return {"codes": self.codes} | ({} if self.audio is None else {"audio": self.audio})


class Codec(ABC):
    lookahead = 0  # how many later frames shape a frame's sound
    max_streams = 32  # that a vocoder decodes at once, and that then wait for one another
    fade_in = np.empty(0, np.float32)  # the gains of a stream's first samples

    def __init__(self, frame_rate: float, width: int, dtype: type = np.int32) -> None:
        self.first_piece_frames = max(1, round(_FIRST_PIECE_S * frame_rate))
        self.max_piece_frames = max(1, round(_LONGEST_PIECE_S * frame_rate))
        self._batch_frames = round(_BATCH_S * frame_rate)
        self.frame_rate, self.width, self._dtype = frame_rate, width, dtype

    def open(self) -> CodecStream:
        return CodecStream(self.first_piece_frames)

    def num_due(self, stream: CodecStream) -> int | None:
        """The frames of its next piece, if that can be made now. One that has ended gets all the rest, if only none."""
        waiting = len(stream.frames) - stream.num_decoded
        if stream.has_ended:
            return waiting
        return stream.piece_frames if waiting >= stream.piece_frames + self.lookahead else None

    @torch.inference_mode()
    def decode(self, streams: Sequence[CodecStream]) -> list[Piece | None]:
        """Each one's next piece, if it is due. Pieces of one shape are one batch."""
        counts = {stream: count for stream in streams if (count := self.num_due(stream)) is not None}
        batches, sounds = defaultdict(list), dict[CodecStream, np.ndarray | None]()
        for stream, count in counts.items():
            batches[count, self.shape_of(stream, count)].append(stream)
        for (count, _), alike in batches.items():
            for start in range(0, len(alike), size := max(1, self._batch_frames // max(1, count))):
                batch = alike[start : start + size]
                made = self.sounds(batch, count) if count else self.silences(len(batch))
                sounds.update(zip(batch, made, strict=True))
        return [self._advance(each, counts[each], sounds[each]) if each in counts else None for each in streams]

    @abstractmethod
    def shape_of(self, stream: CodecStream, count: int) -> Hashable:
        """Whatever else two pieces of this many frames must share to be one batch."""

    @abstractmethod
    def sounds(self, streams: Sequence[CodecStream], count: int) -> Sequence[np.ndarray | None]:
        """The float32 samples of each one's next frames."""

    def silences(self, count: int) -> Sequence[np.ndarray | None]:
        return [np.empty(0, np.float32)] * count

    def _advance(self, stream: CodecStream, count: int, audio: np.ndarray | None) -> Piece:
        codes: np.ndarray = np.array(stream.frames[stream.num_decoded :][:count], self._dtype).reshape(
            count, self.width
        )
        if audio is not None and count and not stream.num_decoded:
            audio[: len(self.fade_in)] *= self.fade_in[: len(audio)]
        stream.num_decoded += count
        stream.piece_frames = min(2 * stream.piece_frames, self.max_piece_frames)
        return Piece(codes, audio)


class NoCodec(Codec):
    """For a talker, whose frames go on to a vocoder as they come."""

    def __init__(self, width: int) -> None:
        super().__init__(0, width)

    def shape_of(self, stream: CodecStream, count: int) -> None:
        return None

    def sounds(self, streams: Sequence[CodecStream], count: int) -> Sequence[None]:
        return self.silences(len(streams))

    def silences(self, count: int) -> Sequence[None]:
        return [None] * count


def samples_of(audio: torch.Tensor) -> list[np.ndarray]:
    """Of each member of a batch."""
    return [each.copy() for each in audio.flatten(1).float().cpu().numpy()]
