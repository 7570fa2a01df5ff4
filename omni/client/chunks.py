"""What a client hands to its caller."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from omni.transport.framing import DTYPES
from omni.transport.messages import WireChunk
from scheduling.batch import Logprobs
from scheduling.capture import Capture, Layer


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
    dropped: int = 0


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
        hidden=_by_layer(wire.hidden, capture),
        logprobs=list(wire.logprobs),
        prompt_logprobs=list(wire.prompt_logprobs),
        finish_reason=wire.finish_reason,
        prompt_token_ids=wire.prompt_token_ids,
        metadata=wire.metadata,
        dropped=wire.dropped,
    )


def result_from(wires: Sequence[WireChunk], capture: Capture | None) -> Result:
    rows = [wire.hidden for wire in wires if wire.hidden is not None]
    return Result(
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
    )


def _by_layer(rows: np.ndarray | None, capture: Capture | None) -> dict[Layer, np.ndarray]:
    if rows is None or capture is None:
        return {}
    rows = rows.astype(DTYPES[capture.dtype or "float32"], copy=False)
    return dict(zip(capture.layer_names(len(rows) - 1), rows, strict=True))
