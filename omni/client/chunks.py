"""What a client hands to its caller."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Self, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from omni.errors import RequestError
from omni.program.device import DTYPES
from omni.transport.messages import Content, Prompt
from scheduling.batch import Logprobs
from scheduling.capture import Capture, Layer
from scheduling.delivery.chunks import FILTERED, ChunkBatch, Details, MediaGrid, MediaPlace, ToolCall

Name = TypeVar("Name")
LayerSplitter = Callable[[np.ndarray], tuple[dict[Layer, np.ndarray], dict[Layer, np.ndarray]]]

_UNCOPIED_BYTES = 1 << 16
_FIELD_OF = {"watched_id": "request_id", "named_hidden": "hidden", "named_gradients": "gradients"}
_DETAIL_NAMES = [name for name in Details.__annotations__ if name not in (*_FIELD_OF, "widths")]
# A result takes each of these from the first chunk that has it.
_GIVEN_ONCE = (
    *("prompt_token_ids", "encoder_token_ids", "metadata", "media", "media_grids", "weights_version", "weights_id"),
    *("sample_rate", "prompt", "transcripts"),
)


@dataclass(kw_only=True, slots=True, eq=False)
class Chunk:
    """One piece of a request's output: the new tokens, their text, and the new rows of hidden states.

    `hidden` maps each captured layer to an array `[rows, width]`, and `positions` has the position of each row. If the
    capture has `gradient_of`, `gradients` is shaped like `hidden`. Only a request's last chunk has a `finish_reason`.
    """

    request_id: str = ""
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    positions: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    hidden: dict[Layer, np.ndarray] = field(default_factory=dict)
    gradients: dict[Layer, np.ndarray] = field(default_factory=dict)
    heads: Sequence[int] | None = None  # the capture's: those that `hidden` holds at q, k, value and z, in its order
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs | None] = field(default_factory=list)
    prompt_ranks: list[int | None] = field(default_factory=list)
    finish_reason: str | None = None
    prompt_token_ids: list[int] | None = None
    # An encoder-decoder's prompt. `prompt_token_ids` are then what its decoder began with.
    encoder_token_ids: list[int] = field(default_factory=list)
    metadata: dict[str, str] | None = None
    media: list[MediaPlace] = field(default_factory=list)  # these two come with `prompt_token_ids`
    media_grids: list[MediaGrid] = field(default_factory=list)
    weights_version: int = 0  # so do these two
    weights_id: str | None = None  # of the weights and the adapter that the request ran on
    dropped: int = 0
    # From pipelines.
    data: dict[str, np.ndarray] = field(default_factory=dict)
    stage: str | None = None
    sample_rate: int | None = None  # of `data["audio"]`
    prompt: Prompt | None = None  # for a later `Generate` to run
    transcripts: list[str] = field(default_factory=list)  # what a stage heard in each of the request's recordings

    @property
    def num_prompt_tokens(self) -> int:
        """That the model read, in both halves of an encoder-decoder."""
        return len(self.prompt_token_ids or ()) + len(self.encoder_token_ids)

    def with_data(self, **arrays: ArrayLike) -> Self:
        """A copy of this chunk with these arrays added to its `data`, for a pipeline stage to yield."""
        return replace(self, data=self.data | {name: np.asarray(array) for name, array in arrays.items()})


class Result(Chunk):
    """All of a request's chunks joined into one, with the same fields as a `Chunk`."""

    __slots__ = ()

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a chat message, to append to the chat that it answers."""
        calls = [each.for_chat() for each in self.tool_calls]
        others = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {name: value for name, value in others.items() if value}


def chunk_from(chunks: ChunkBatch, index: int, request_id: str) -> Chunk:
    """All but its captured rows."""
    chunk = Chunk(
        request_id=request_id,
        token_ids=list(chunks.token_ids[index]),
        text=chunks.texts[index],
        positions=np.array(chunks.positions[index], np.int64),
    )
    if index in chunks.details:
        for name, value in _owned(chunks.details[index]).items():
            if name != "widths":
                setattr(chunk, _FIELD_OF.get(name, name), value)
    return chunk


def own_rows(chunks: ChunkBatch, index: int) -> np.ndarray | None:
    """A copy, so that keeping one chunk doesn't keep a whole step's rows, unless they are a good part of those.

    Rows that other chunks share are then read-only, so that each is copied only when its caller comes to it.
    """
    if (rows := chunks.rows(index)) is None:
        return None
    if rows.nbytes < _UNCOPIED_BYTES or 3 * rows.nbytes < chunks.nbytes or not rows.flags.aligned:
        return rows.copy()
    if chunks.row_starts.count(chunks.row_starts[index]) > 1:
        rows.flags.writeable = False
    return rows


def layer_splitter(capture: Capture, depth: int, widths: list[int] | None) -> LayerSplitter:
    """What turns a request's rows, as they travel, into its `hidden` and `gradients`. A stream makes it only once."""
    depth = depth if capture.gradient_of is None else depth // 2
    dtype, numbered = DTYPES[capture.dtype or "float32"], list(enumerate(capture.layer_names(depth - 1)))

    def by_layer(rows: np.ndarray) -> dict[Layer, np.ndarray]:
        rows = rows if rows.dtype is dtype and rows.flags.writeable else rows.astype(dtype)
        if widths is None:
            return {name: rows[index] for index, name in numbered}
        sites = np.split(rows[0], np.cumsum(widths[:-1]), axis=1)
        return {name: np.ascontiguousarray(sites[index]) for index, name in numbered}

    if capture.gradient_of is None:
        return lambda rows: (by_layer(rows), {})
    return lambda rows: (by_layer(rows[:depth]), by_layer(rows[depth:]))


def batch_of(chunk: Chunk) -> ChunkBatch:
    """A stage's chunk, in the form that travels."""
    details: Any = {name: getattr(chunk, name) for name in _DETAIL_NAMES}
    details["named_hidden"] = {layer: np.asarray(rows) for layer, rows in chunk.hidden.items()}
    details["named_gradients"] = {layer: np.asarray(rows) for layer, rows in chunk.gradients.items()}
    details["data"] = {name: np.atleast_1d(array) for name, array in chunk.data.items()}
    kept = ("prompt_token_ids", "metadata", "prompt")  # they say something even when empty
    details = {name: value for name, value in details.items() if value is not None and (name in kept or value)}
    return ChunkBatch.of_one(details, chunk.token_ids, chunk.text, np.asarray(chunk.positions).tolist())


def content_of(chunk: Chunk) -> Content:
    """A chunk of live input, in the form that travels."""
    batch = batch_of(chunk)
    columns = {"token_ids": batch.token_ids[0], "text": batch.texts[0], "positions": batch.positions[0]}
    return cast(Content, {**batch.details.get(0, {}), **{name: value for name, value in columns.items() if value}})


def chunk_with(content: Content) -> Chunk:
    details: Any = dict(content)
    columns = details.pop("token_ids", []), details.pop("text", ""), details.pop("positions", [])
    return chunk_from(ChunkBatch.of_one(details, *columns), 0, "")


class ResultBuilder:
    """Joins a request's chunks, without making a `Chunk` of each."""

    def __init__(self) -> None:
        self._token_ids: list[int] = []
        self._texts: list[str] = []
        self._positions: list[int] = []
        self._rows: list[np.ndarray] = []
        self._details: list[Details] = []

    def add(self, chunks: ChunkBatch, index: int) -> None:
        self._token_ids += chunks.token_ids[index]
        self._texts.append(chunks.texts[index])
        self._positions += chunks.positions[index]
        if (rows := own_rows(chunks, index)) is not None:
            self._rows.append(rows)
        if index in chunks.details:
            self._details.append(_owned(chunks.details[index]))

    def build(self, request_id: str, capture: Capture | None) -> Result:
        def every(name: str) -> list[Any]:
            return [value for details in self._details if (value := details.get(name))]

        firsts: dict[str, Any] = {"prompt_token_ids": [], "metadata": {}}
        firsts |= {name: values[0] for name in _GIVEN_ONCE if (values := every(name))}
        hidden, gradients = _join_arrays(every("named_hidden")), _join_arrays(every("named_gradients"))
        if capture is not None and self._rows:
            rows = np.concatenate(self._rows, axis=1)
            hidden, gradients = layer_splitter(capture, len(rows), next(iter(every("widths")), None))(rows)
        return Result(
            request_id=request_id,
            token_ids=self._token_ids,
            text="".join(self._texts),
            reasoning="".join(every("reasoning")),
            tool_calls=_join_calls(piece for pieces in every("tool_calls") for piece in pieces),
            positions=np.array(self._positions, np.int64),
            hidden=hidden,
            gradients=gradients,
            heads=None if capture is None else capture.heads,
            logprobs=[entry for entries in every("logprobs") for entry in entries],
            prompt_logprobs=[entry for entries in every("prompt_logprobs") for entry in entries],
            prompt_ranks=[rank for ranks in every("prompt_ranks") for rank in ranks],
            finish_reason=self._details[-1].get("finish_reason") if self._details else None,
            data=_join_arrays(every("data")),
            stage=next(reversed(every("stage")), None),
            **firsts,
        )


def join_chunks(chunks: Iterable[Chunk]) -> Result:
    """One or more chunks of a request, as `generate` would have joined them."""
    builder, listed = ResultBuilder(), list(chunks)
    for chunk in listed:
        builder.add(batch_of(chunk), 0)
    return replace(builder.build(listed[0].request_id, None), heads=listed[0].heads)


def check_not_filtered(results: Iterable[Chunk]) -> None:
    """For callers that can return only a whole result."""
    for result in results:
        if result.finish_reason == FILTERED:
            raise RequestError(f"a monitor stopped the request {result.request_id!r} ({FILTERED})")


def _owned(details: Details) -> Details:
    """With copies of its arrays, which come as views of a message."""
    owned: Any = details.copy()
    for name in owned.keys() & {"named_hidden", "named_gradients", "data"}:
        owned[name] = {key: array.copy() for key, array in owned[name].items()}
    return cast(Details, owned)


def _join_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    calls = groupby(pieces, lambda each: (each.id, each.name))
    return [ToolCall(*head, "".join(each.arguments for each in own)) for head, own in calls]


def _join_arrays(parts: Iterable[Mapping[Name, np.ndarray]]) -> dict[Name, np.ndarray]:
    """Each name's arrays, joined on axis 0."""
    pieces: dict[Name, list[np.ndarray]] = {}
    for part in parts:
        for name, array in part.items():
            pieces.setdefault(name, []).append(array)
    # An empty piece may have any width and dtype.
    return {
        name: np.concatenate([each for each in listed if len(each)] or listed[:1]) for name, listed in pieces.items()
    }
