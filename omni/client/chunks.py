"""What a client hands to its caller."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from omni.transport.framing import DTYPES
from omni.transport.messages import MediaGrid, Prompt, WireChunk
from scheduling.batch import Logprobs
from scheduling.capture import Capture, Layer

Name = TypeVar("Name")


@dataclass(kw_only=True, slots=True, eq=False)
class Chunk:
    """What a request gained in one step."""

    request_id: str = ""
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    reasoning: str = ""
    positions: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    hidden: dict[Layer, np.ndarray] = field(default_factory=dict)
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs | None] = field(default_factory=list)
    finish_reason: str | None = None
    prompt_token_ids: list[int] | None = None
    metadata: dict[str, str] | None = None
    media_grids: list[MediaGrid] = field(default_factory=list)  # with `prompt_token_ids`
    dropped: int = 0
    # From pipelines.
    data: dict[str, np.ndarray] = field(default_factory=dict)
    stage: str | None = None
    sample_rate: int | None = None  # of `data["audio"]`
    prompt: Prompt | None = None  # for a later `Generate` to run

    def with_data(self, **arrays: ArrayLike) -> Self:
        """A copy that carries these arrays too."""
        return replace(self, data=self.data | {name: np.asarray(array) for name, array in arrays.items()})


class Result(Chunk):
    """All of a request's chunks, joined."""

    __slots__ = ()


def chunk_from(wire: WireChunk, capture: Capture | None) -> Chunk:
    return Chunk(
        request_id=wire.watched_id or wire.request_id,
        token_ids=list(wire.token_ids),
        text=wire.text,
        reasoning=wire.reasoning,
        positions=np.array(wire.positions, np.int64),
        hidden=wire.named_hidden or _by_layer(wire.hidden, capture),
        logprobs=list(wire.logprobs),
        prompt_logprobs=list(wire.prompt_logprobs),
        finish_reason=wire.finish_reason,
        prompt_token_ids=wire.prompt_token_ids,
        metadata=wire.metadata,
        media_grids=wire.media_grids or [],
        dropped=wire.dropped,
        data=wire.data or {},
        stage=wire.stage,
        sample_rate=wire.sample_rate,
        prompt=wire.prompt,
    )


def wire_from(chunk: Chunk) -> WireChunk:
    """A stage's chunk, for its stream to name and number."""
    return WireChunk(
        chunk.request_id,
        0,
        chunk.token_ids,
        chunk.text,
        np.asarray(chunk.positions).tolist(),
        logprobs=chunk.logprobs,
        prompt_logprobs=chunk.prompt_logprobs,
        finish_reason=chunk.finish_reason,
        prompt_token_ids=chunk.prompt_token_ids,
        metadata=chunk.metadata,
        media_grids=chunk.media_grids or None,
        reasoning=chunk.reasoning,
        named_hidden={layer: np.asarray(rows) for layer, rows in chunk.hidden.items()} or None,
        data={name: np.atleast_1d(array) for name, array in chunk.data.items()} or None,
        stage=chunk.stage,
        sample_rate=chunk.sample_rate,
        prompt=chunk.prompt,
    )


def result_from(wires: Sequence[WireChunk], capture: Capture | None) -> Result:
    rows = [wire.hidden for wire in wires if wire.hidden is not None]
    result = Result(
        request_id=wires[0].request_id,
        token_ids=[token_id for wire in wires for token_id in wire.token_ids],
        text="".join(wire.text for wire in wires),
        reasoning="".join(wire.reasoning for wire in wires),
        positions=np.array([position for wire in wires for position in wire.positions], np.int64),
        hidden=_by_layer(np.concatenate(rows, axis=1) if rows else None, capture),
        logprobs=[entry for wire in wires for entry in wire.logprobs],
        prompt_logprobs=[entry for wire in wires for entry in wire.prompt_logprobs],
        finish_reason=wires[-1].finish_reason,
        prompt_token_ids=wires[0].prompt_token_ids or [],
        metadata=wires[0].metadata or {},
        media_grids=wires[0].media_grids or [],
    )
    for wire in (staged := [wire for wire in wires if wire.stage is not None or wire.named_hidden]):
        result.stage = wire.stage
        result.sample_rate = result.sample_rate or wire.sample_rate
        result.media_grids = result.media_grids or wire.media_grids or []
        result.prompt = result.prompt or wire.prompt
        result.prompt_token_ids = result.prompt_token_ids or wire.prompt_token_ids or []
    if staged:
        result.hidden = _join_arrays(wire.named_hidden or {} for wire in staged)
        result.data = _join_arrays(wire.data or {} for wire in staged)
    return result


def join_chunks(chunks: Iterable[Chunk]) -> Result:
    """One or more chunks of a request, as `generate` would have joined them."""
    return result_from([wire_from(chunk) for chunk in chunks], None)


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


def _by_layer(rows: np.ndarray | None, capture: Capture | None) -> dict[Layer, np.ndarray]:
    if rows is None or capture is None:
        return {}
    rows = rows.astype(DTYPES[capture.dtype or "float32"], copy=False)
    return {name: rows[index] for index, name in enumerate(capture.layer_names(len(rows) - 1))}
