"""The one form in which outputs travel, from the splitter through the outbox and the wire to a client."""

from collections.abc import Iterable
from typing import Self, TypedDict

import msgspec
import numpy as np

from scheduling.batch import Logprobs
from scheduling.capture import Layer

MediaGrid = tuple[int, int, int]  # a tile's or a frame's first position, height and width

FILTERED = "content_filter"  # the finish reason of a request whose gate closed

POSITION_BYTES = 8
# What the server's memory pays to keep a chunk, and each log-probability in it.
CHUNK_BYTES = 256
LOGPROB_BYTES = 64


class MediaPlace(msgspec.Struct):
    """Where one image, sound or video of a prompt lies."""

    kind: str
    positions: list[int]
    grids: list[tuple[int, int]]  # the height and width of each tile or frame. They share out `positions`, line by line


class ToolCall(msgspec.Struct, frozen=True):
    """A call that the model made. In a stream it comes in pieces, which have one `id` and share out its `arguments`."""

    id: str
    name: str
    arguments: str  # a JSON object

    def for_chat(self) -> dict[str, object]:
        """As an entry of a message's `tool_calls`."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class Details(TypedDict, total=False):
    """What only some chunks carry. All but `watched_id`, `widths` and the `named` ones are fields of `Chunk`."""

    finish_reason: str
    logprobs: list[Logprobs]
    prompt_logprobs: list[Logprobs | None]
    prompt_ranks: list[int | None]
    reasoning: str
    tool_calls: list[ToolCall]
    # On a request's first chunk.
    prompt_token_ids: list[int]
    encoder_token_ids: list[int]
    metadata: dict[str, str]
    media: list[MediaPlace]
    media_grids: list[MediaGrid]
    weights_version: int  # if not 0
    weights_id: str
    widths: list[int]  # of the captured sites, if they differ: they then lie side by side, as `[1, rows, their sum]`
    # On a watch.
    watched_id: str
    dropped: int
    # From pipelines and models that speak. A stage chooses its own layers, so its rows come named.
    named_hidden: dict[Layer, np.ndarray]
    named_gradients: dict[Layer, np.ndarray]
    data: dict[str, np.ndarray]
    stage: str
    sample_rate: int
    prompt: str | list[int | dict[str, object]]
    transcripts: list[str]


def ends_stream(details: Details) -> bool:
    """A watch outlives the requests that it reports on."""
    return "finish_reason" in details and "watched_id" not in details


class ChunkBatch(msgspec.Struct):
    """A table of chunks, by column. A chunk is what one step adds to one reader's view of one request."""

    token_ids: list[list[int]] = []
    texts: list[str] = []
    positions: list[list[int]] = []
    # A chunk's rows, one for each of its positions, lie in `arrays[array_index]` from `row_start` on. Chunks
    # that have the same rows, of a cached prefix, may share them.
    array_indices: list[int] = []
    row_starts: list[int] = []
    arrays: list[np.ndarray | None] = []  # [layers, rows, width], one for all the readers that capture alike
    details: dict[int, Details] = {}  # by chunk

    @classmethod
    def of_one(
        cls, details: Details, token_ids: Iterable[int] = (), text: str = "", positions: Iterable[int] = ()
    ) -> Self:
        return cls([list(token_ids)], [text], [list(positions)], [0], [0], [None], {0: details})

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays if array is not None)

    def rows(self, index: int) -> np.ndarray | None:
        """A view of one chunk's `[layers, positions, width]`, or None if its reader captures nothing."""
        array, start = self.arrays[self.array_indices[index]], self.row_starts[index]
        return None if array is None else array[:, start : start + len(self.positions[index])]

    def set_rows(self, index: int, positions: list[int], rows: np.ndarray | None) -> None:
        self.positions[index], self.array_indices[index], self.row_starts[index] = positions, len(self.arrays), 0
        self.arrays.append(rows)

    def extend(self, other: "ChunkBatch") -> None:
        self.details |= {len(self) + index: details for index, details in other.details.items()}
        self.array_indices += [len(self.arrays) + index for index in other.array_indices]
        for column in ("token_ids", "texts", "positions", "row_starts", "arrays"):
            getattr(self, column).extend(getattr(other, column))

    def take(self, indices: Iterable[int]) -> "ChunkBatch":
        """These chunks, in ascending order. The result holds no row of any other, in its memory or on the wire."""
        taken = ChunkBatch()
        picked: dict[int, tuple[int, list[int]]] = {}  # by array: its new index, and which of its rows stay
        starts: dict[tuple[int, range], int] = {}  # by new array and old rows
        for index in indices:
            if index in self.details:
                taken.details[len(taken)] = self.details[index]
            array_index, rows = picked.setdefault(self.array_indices[index], (len(picked), []))
            taken.token_ids.append(self.token_ids[index])
            taken.texts.append(self.texts[index])
            taken.positions.append(self.positions[index])
            taken.array_indices.append(array_index)
            own = range(self.row_starts[index], self.row_starts[index] + len(self.positions[index]))
            if (array_index, own) not in starts:
                starts[array_index, own] = len(rows)
                rows += own
            taken.row_starts.append(starts[array_index, own])
        for array_index, (_, rows) in picked.items():
            array = self.arrays[array_index]
            if array is not None and (len(rows) < array.shape[1] or rows != list(range(array.shape[1]))):
                array = array.take(rows, axis=1)
            taken.arrays.append(array)
        return taken

    def sizes(self) -> list[int]:
        """The bytes that each chunk counts for, against its reader's credit."""
        row_bytes = [POSITION_BYTES + (0 if array is None else array[:, :1].nbytes) for array in self.arrays]
        pairs = zip(self.positions, self.array_indices, strict=True)
        sizes = [CHUNK_BYTES + len(positions) * row_bytes[index] for positions, index in pairs]
        for index, details in self.details.items():
            sizes[index] += _size_of(details) + len(self.texts[index]) * ("stage" in details)
        return sizes


def count_logprobs(details: Details) -> int:
    return sum(len(entry) for entry in (*details.get("logprobs", ()), *details.get("prompt_logprobs", ())) if entry)


def _size_of(details: Details) -> int:
    named = details.get("named_hidden", {}), details.get("named_gradients", {}), details.get("data", {})
    return (
        LOGPROB_BYTES * count_logprobs(details)
        + POSITION_BYTES * (len(details.get("prompt_token_ids", ())) + len(details.get("encoder_token_ids", ())))
        + POSITION_BYTES * sum(len(each.positions) for each in details.get("media", ()))
        + sum(map(len, details.get("metadata", {}).values()))
        + sum(array.nbytes for arrays in named for array in arrays.values())
        + (len(msgspec.msgpack.encode(details["prompt"])) if "prompt" in details else 0)
    )
