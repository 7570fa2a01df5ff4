"""What the talkers of Qwen's omni models share. A talker reads its thinker's rows as they come, in place of a text.

After the prompt, each frame's input row is added to that of one token of the reply. When those run out, it is added
to an end marker, and then to padding.
"""

import secrets
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from torch import Tensor

from omni.checkpoint import Checkpoint
from omni.config import ServerConfig
from omni.errors import reraising
from omni.kernels.interface import PagedBatch, SequenceSpan
from omni.media.prompter import Encoded
from omni.models.config import UnsupportedError
from omni.models.interface import Model, with_media
from omni.models.speech.codec import CodecStream
from omni.models.speech.speaker import Speaker, Utterance, rows_within
from omni.models.weights import StoredWeights
from omni.program.computation import NO_TOKEN
from omni.transport.messages import Options, Prompt
from scheduling.capture import ENDLESS, Layer
from scheduling.delivery.chunks import MediaGrid


class Cue(NamedTuple):
    """What one input row is made of."""

    row: np.ndarray  # from the thinker
    codec_id: int = NO_TOKEN  # a token of the talker's own
    is_media: bool = False


class _Pictures(msgspec.Struct, forbid_unknown_fields=True):
    grids: list[MediaGrid] = []


class Script(NamedTuple):
    """How a talker reads one prompt of its thinker's."""

    is_read: np.ndarray  # for each position before the reply
    is_media: np.ndarray
    preamble: list[Cue]  # follows those
    token_ids: list[int]  # of the preamble, and of the reply's first row


class Hearing(Utterance):
    def __init__(self, talker: "Talker", script: Script, grids: Sequence[MediaGrid], stream: CodecStream) -> None:
        super().__init__(int(script.is_read.sum()) + len(script.preamble) + 1, stream)
        self.cues: list[Cue] = []  # by position
        self.grids = [
            (int(script.is_read[:first].sum()), height, width)
            for first, height, width in grids
            if first < len(script.is_read) and script.is_read[first]
        ]
        self._talker, self._script, self._num_heard = talker, script, 0

    def hear(self, hidden: Mapping[Layer, np.ndarray], *, is_last: bool) -> int | None:
        """Take the thinker's next rows. Gives how many positions have their input, or None if it has nothing to say."""
        talker, script = self._talker, self._script
        for embedding, state in zip(*talker.checked_rows(hidden), strict=True) if hidden else ():
            position, self._num_heard = self._num_heard, self._num_heard + 1
            if position >= len(script.is_read) and len(self.cues) < talker.max_positions:
                codec_id = talker.start_code if len(self.cues) < self.start else NO_TOKEN
                self.cues.append(talker.cue(embedding, state, False)._replace(codec_id=codec_id))
            elif position < len(script.is_read) and script.is_read[position]:
                self.cues.append(talker.cue(embedding, state, script.is_media[position]))
            if position == len(script.is_read) - 1:
                self.cues += script.preamble
        if not is_last:
            return len(self.cues)
        if len(self.cues) < self.start:  # a reply's last token has no row, so one token is nothing
            return None
        self.cues.append(Cue(talker.end_row))
        return ENDLESS

    def take(self, frame: np.ndarray) -> int:
        self.frames.append(frame)
        if frame[0] not in self._talker.stop_token_ids:
            self.stream.frames.append(frame)
        return int(frame[0])


class Talker(Speaker):
    job = "speaks its thinker's rows"
    refused_options = (*Speaker.refused_options, "ref_audio", "ref_text")
    sampling_defaults: Mapping[str, float] = {}  # its stage has them
    tensor_prefix = "talker."
    start_code: int
    code_width: int  # of its codes' embeddings
    filler_code = NO_TOKEN  # the token of each position that is the thinker's
    end_row: np.ndarray
    pad_row: np.ndarray

    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        if not config.enable_audio_output:
            raise UnsupportedError("it has no talker: use the Instruct checkpoint, or serve its text with --model")
        super().__init__(checkpoint, config.talker_config)
        self.whole_config = config

    def complete(self, model: Model) -> Model:
        self.max_positions = model.decoder.max_positions
        return super().complete(model)._replace(rope_axes=3)

    def encode(self, prompt: Prompt | None, options: Options, config: ServerConfig) -> Encoded:
        if not (isinstance(prompt, list) and prompt and all(isinstance(each, int) for each in prompt)):
            raise ValueError("a talker's prompt is the token ids of its thinker's: use a Talker stage")
        with reraising(ValueError, ValueError, "bad media_options"):
            grids = msgspec.convert(options.media_options, _Pictures).grids
        script = self.script(np.array(prompt), options.speaker or self.info.speakers[0])
        token_ids = [self.filler_code] * int(script.is_read.sum()) + script.token_ids
        utterance = Hearing(self, script, grids, self.codec.open())
        return Encoded(token_ids, utterance=utterance, cache_keys=[(0, secrets.token_bytes(16))])  # no id tells a row

    def fill(self, inputs: Tensor, batch: PagedBatch, spans: Sequence[tuple[Hearing, SequenceSpan]]) -> PagedBatch:
        cues = []
        for each, span in spans:
            heard = each.cues[span.first_position : span.end_position]
            cues += heard + [Cue(self.pad_row)] * (span.num_rows - len(heard))
        rows, frames = rows_within([(each.start, each.frames, span) for each, span in spans])
        added = inputs.new_zeros(len(cues), self.code_width)
        if rows:
            added[self.upload(rows)] = self.embed_frames(self.upload(np.stack(frames)))
        if coded := [index for index, cue in enumerate(cues) if cue.codec_id != NO_TOKEN]:
            added[self.upload(coded)] = self.embed_codes(self.upload([cues[index].codec_id for index in coded]))
        inputs[: len(cues)] = self.input_rows(cues, self.upload(np.stack([cue.row for cue in cues])).to(inputs), added)
        if not any(each.grids for each, _ in spans):
            return batch
        coordinates = np.zeros((3, len(inputs)), np.float32)
        for each, span in spans:
            coordinates[:, span.rows] = _coordinates(each.grids, span.first_position, span.end_position)
        return with_media(batch, coordinates=self.upload(coordinates))

    def checked_rows(self, hidden: Mapping[Layer, np.ndarray]) -> list[np.ndarray]:
        layers, width = self.info.thinker_layers, len(self.pad_row)
        rows = [np.array(hidden[layer], np.float32) for layer in layers if layer in hidden]
        if len(rows) < len(layers) or len({each.shape for each in rows}) > 1 or rows[0].shape[1:] != (width,):
            raise ValueError(f"a talker's input has as many rows of each of the layers {layers}, {width} wide")
        return rows

    def embed_codes(self, codes: Tensor) -> Tensor:
        return self.module.get_input_embeddings()(codes)

    def thinker_rows(self, token_ids: Sequence[int]) -> np.ndarray:
        """Their embeddings."""
        text, stored = self.whole_config.thinker_config.text_config, StoredWeights(self.checkpoint, self.module.device)
        table = stored.read("thinker.model.embed_tokens.weight", text.vocab_size, text.hidden_size)
        return table[list(token_ids)].float().cpu().numpy()

    @abstractmethod
    def script(self, token_ids: np.ndarray, speaker: str) -> Script: ...

    @abstractmethod
    def cue(self, embedding: np.ndarray, state: np.ndarray, is_media: bool) -> Cue:
        """From one position's rows of the thinker's two layers."""

    @abstractmethod
    def embed_frames(self, frames: Tensor) -> Tensor: ...

    @abstractmethod
    def input_rows(self, cues: Sequence[Cue], thinkers: Tensor, own: Tensor) -> Tensor:
        """From the cues' rows, and the embeddings of each position's codes."""


def _coordinates(grids: Iterable[tuple[int, int, int]], start: int, stop: int) -> np.ndarray:
    """`[3, stop - start]`, given each image's first position, height and width, in order.

    Text has its position on all three axes. An image is one moment, and text goes on from the end of its longer side.
    """
    positions = np.arange(start, stop, dtype=np.int32)
    coordinates = np.tile(positions, (3, 1))
    for first, height, width in grids:
        index = positions - first
        inside = (index >= 0) & (index < height * width)
        index_in = index[inside]
        coordinates[:, inside] += np.stack([0 * index_in, index_in // width, index_in % width]) - index_in
        coordinates[:, index >= height * width] -= height * width - max(height, width)
    return coordinates
