"""What a prompt becomes, and what the server needs from a model that reads its prompts in a way of its own."""

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, Protocol

from omni.config import ServerConfig
from omni.program.computation import InputRows, Rules
from omni.program.source import Source
from omni.program.steer import Steer
from scheduling.delivery.chunks import MediaGrid, MediaPlace

if TYPE_CHECKING:
    from omni.models.speech.speaker import Utterance
    from omni.transport.messages import Options, Prompt


class Encoded(NamedTuple):
    token_ids: list[int]  # of an encoder-decoder that has its `source`, the decoder's
    input_rows: Sequence[InputRows] = ()
    media: Sequence[MediaPlace] = ()
    source: Source | None = None
    rules: Rules | None = None
    utterance: "Utterance | None" = None
    steers: Sequence[Steer] = ()  # that are part of the prompt
    cache_keys: Sequence[tuple[int, bytes]] = ()  # whatever else shapes its rows, each from some position on
    second_text: int | None = None  # the position from which a pair's tokens are of the second type
    first_pooled: int = 0  # the positions before it are an instruction that the model's files leave out of the mean

    @property
    def media_positions(self) -> list[int]:
        return sorted(position for rows in self.input_rows for position in rows.positions)

    @property
    def media_grids(self) -> list[MediaGrid]:
        grids = []
        for place in self.media:
            starts = accumulate((height * width for height, width in place.grids), initial=0)
            grids += [(place.positions[start], *grid) for grid, start in zip(place.grids, starts, strict=False)]
        return grids


class Prompter(Protocol):
    """Safe in any thread. A `ValueError` says what is wrong with a request."""

    @property
    def job(self) -> str:
        """What the model does, as in "transcribes"."""

    @property
    def refused_options(self) -> Collection[str]: ...

    @property
    def sampling_defaults(self) -> Mapping[str, float]: ...

    def encode(self, prompt: "Prompt | None", options: "Options", config: ServerConfig) -> Encoded: ...
