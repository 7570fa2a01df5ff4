"""What the runner needs from a model."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import msgspec
import numpy as np
import torch
from torch import Tensor

from omni.kernels.differentiable import Context
from omni.kernels.interface import PagedBatch, SequenceSpan
from omni.kernels.upload import upload
from omni.media.processor import MediaProcessor, Piece
from omni.media.prompter import Prompter
from omni.models.live_weights import LiveWeights
from omni.models.pooling import Pooling
from omni.options.transcription import TranscriptionInfo
from omni.program.computation import CrossStates, InputRows
from omni.program.model_sites import PooledHead
from omni.program.sites import Reruns, SiteTable
from omni.program.source import EncoderInfo, Source

if TYPE_CHECKING:
    from omni.models.speech.speaker import Speaker


@dataclass(frozen=True, slots=True, kw_only=True)
class MediaBatch(PagedBatch):
    """A batch whose media needs more than input rows. A model gets one only if its own pieces or encoder ask."""

    coordinates: Tensor | None = None  # [axes, rows]: for multimodal RoPE, in place of `positions`
    # By site: rows of the batch, and what is added to them after that site is visited.
    additions: Mapping[str, Sequence[tuple[Tensor, Tensor]]] = field(default_factory=dict)
    bidirectional: Sequence[slice] = ()  # rows that see one another, each within one sequence
    cross: Mapping[int, InputRows] = field(default_factory=dict)  # by a span's offset: media that it attends to
    sources: Mapping[int, Source] = field(default_factory=dict)  # likewise, for each span of an encoder-decoder


def with_media(batch: PagedBatch, **media: Any) -> MediaBatch:
    return MediaBatch(**{each.name: getattr(batch, each.name) for each in fields(batch)} | media)


def coordinates_of(batch: PagedBatch) -> Tensor:
    """What RoPE follows: multimodal RoPE's coordinates, or else the positions."""
    return batch.coordinates if isinstance(batch, MediaBatch) and batch.coordinates is not None else batch.positions


def token_types_of(spans: Sequence[SequenceSpan], device: torch.device) -> Tensor | None:
    """For each row of these whole prompts: 1 in the second text of a pair. None if there is no pair."""
    if all(span.second_text is None for span in spans):
        return None
    types = [np.arange(span.num_rows) >= (span.second_text or span.num_rows) for span in spans]
    return upload(np.concatenate(types).astype(np.int64), device)


def encoder_positions(batch: PagedBatch, first_position: int) -> Tensor:
    """RoBERTa and its kin count from after the padding token's id, and give that token the id itself."""
    if not first_position:
        return batch.positions
    assert batch.token_ids is not None
    padding_id = first_position - 1
    counts = batch.token_ids != padding_id
    counted, starts = counts.cumsum(0), torch.arange(len(counts), device=counts.device) - batch.positions
    return (counted - (counted - counts.long())[starts]) * counts + padding_id


class Visitor(Protocol):
    """Sees every layer, and the other sites that it lists. It may raise `EarlyExit`."""

    @property
    def sites(self) -> Collection[str]: ...

    @property
    def edited(self) -> Collection[str]:
        """Where a visit may change the rows in place. The model must go on from the changed rows."""

    def visit(self, site: str, rows: Tensor, first_row: int = 0) -> Tensor:
        """`rows` are the batch's from `first_row` on, as `[rows, width]`. It keeps no view of them.

        It gives them back, or in a rerun the rows to go on from.
        """


class NoVisitor:
    sites = edited = ()

    def visit(self, site: str, rows: Tensor, first_row: int = 0) -> Tensor:
        return rows


def block_visitor(visitor: Visitor) -> Callable[[str, int, Tensor], Tensor]:
    """For a model's own code: takes the kind, the block and the rows of a site inside a block."""
    sites = visitor.sites

    def visit(kind: str, block: int, rows: Tensor) -> Tensor:
        return visitor.visit(site, rows) if (site := f"{kind}.{block}") in sites else rows

    return visit


class RecurrentStates(Protocol):
    """What a model keeps of each request beside pages. It holds one position only, so it is resumed from a copy."""

    bytes_per_request: int
    bytes_per_token: int

    def allocate(self, count: int) -> None:
        """Make this many states, in place of any earlier ones. Each must be copied to before it is used."""

    def copy(self, source: int | None, target: int) -> None:
        """None gives the state before the first position."""


class Decoder(Protocol):
    """A model over packed rows: causal, with a paged KV cache, unless its `Model` says otherwise."""

    num_layers: int
    hidden_size: int
    final_size: int  # of layer L + 1, which a few models narrow
    vocab_size: int
    max_positions: int  # the longest sequence that this implementation computes correctly
    kv_bytes_per_token: int
    sites: SiteTable
    graph_safe: bool  # whether `forward` can be recorded and replayed, as by a CUDA graph
    reruns: Reruns | None  # None if it has no gradients

    @property
    def recurrent(self) -> RecurrentStates | None: ...

    def allocate_cache(self, num_blocks: int) -> None:
        """Make the KV cache, in place of any earlier one."""

    def embed(self, token_ids: Tensor) -> Tensor:
        """The input rows for int32 token ids, in a new tensor that the caller may overwrite."""

    def expect(self, batch: PagedBatch) -> None:
        """Before a CPU replays `forward`, which calls this itself: note what its Python reads of the batch."""

    def forward(self, inputs: Tensor, batch: PagedBatch, visitor: Visitor) -> Tensor:
        """Visit layers 0 to L + 1 in order, and return the last. May overwrite `inputs`."""

    def rerun(self, inputs: Tensor, batch: PagedBatch, visitor: Visitor, first_layer: int, context: Context) -> Tensor:
        """As `forward`, but for autograd: with no cache, and from the rows that each visit gives.

        It skips the blocks before `first_layer`, so the visitor must supply that layer, unless it is 0.
        """

    def final_norm(self, rows: Tensor) -> Tensor:
        """What turns layer L into layer L + 1, applied to any rows, which it leaves as they are."""

    def logits(self, final: Tensor) -> Tensor:
        """Float32 `[rows, vocab_size]` for some of the rows that `forward` returned, or a pooled head's output."""

    def greedy_logits(self, final: Tensor) -> Tensor:
        """As `logits`, but sure only to give each row the same argmax."""


class EncodedPiece(NamedTuple):
    layers: np.ndarray  # float32 [layers, rows, hidden_size]: its input rows, then what to add at layers 1, 2, ...
    shifts: np.ndarray | None  # these two are as in `InputRows`
    cross: CrossStates | None = None

    def placed(self, rows: InputRows) -> InputRows:
        return msgspec.structs.replace(rows, content=self.layers, shifts=self.shifts, cross=self.cross)

    @property
    def nbytes(self) -> int:
        return self.layers.nbytes + (0 if self.cross is None else self.cross.states.nbytes)


class MediaEncoder(Protocol):
    def encode(self, piece: Piece, pause: Callable[[], None]) -> EncodedPiece:
        """It calls `pause` between the parts of a long job, and lets that raise."""


class Model(NamedTuple):
    decoder: Decoder
    weights: LiveWeights
    pooling: Pooling = Pooling()
    causal: bool = True  # if not, it reads whole prompts
    has_head: bool = True  # if not, it predicts nothing, and only a pooled head gives it logits
    pooled_head: PooledHead | None = None
    encoder: EncoderInfo | None = None  # if it has one, each request has a `Source`
    media_encoder: MediaEncoder | None = None
    processor: MediaProcessor | None = None
    prompter: Prompter | None = None
    speaker: "Speaker | None" = None
    transcription: TranscriptionInfo | None = None
    rope_axes: int = 0  # of multimodal RoPE's coordinates, if its media has any
    short_context: int | None = None  # under long RoPE, what a prompt no longer than this must stay within
    implementation: str = "tuned"
    passed_over: Sequence[str] = ()  # why it isn't on a faster one
    parity_error: float | None = None  # the largest in the start-up check, as a share of a row's norm
    refusals: Mapping[str, str] = {}  # options that it would get wrong, and why
