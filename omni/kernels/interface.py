"""What a model needs from a device. Every tensor is packed: one row a position, sequences back to back."""

import sys
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
import torch
from torch import Tensor

BLOCK_SIZE = 16  # positions in one page of the KV cache
MAX_RANK = 512  # of an adapter

Linear = Callable[[Tensor], Tensor]


class SequenceSpan(NamedTuple):
    """One sequence of a batch, as the host knows it."""

    first_position: int
    num_rows: int
    offset: int
    recurrent_index: int = 0
    last_layer: int = sys.maxsize  # the deepest that its request needs
    prompt_length: int = 0
    second_text: int | None = None  # the position from which a pair's tokens are of the second type

    @property
    def rows(self) -> slice:
        return slice(self.offset, self.offset + self.num_rows)

    @property
    def end_position(self) -> int:
        return self.first_position + self.num_rows


@dataclass(frozen=True, slots=True)
class PagedBatch:
    """Where each row sits in its sequence and in the KV cache. Tensors are contiguous int32, on the device.

    A padding row is a one-row sequence at position 0 whose slot and table name a block that no request owns.
    """

    positions: Tensor  # [rows]
    slots: Tensor  # [rows]: block id * BLOCK_SIZE + offset, where the row's key and value are written
    query_starts: Tensor  # [sequences + 1]: sequence i owns rows query_starts[i] to query_starts[i + 1]
    context_lens: Tensor  # [sequences]: cached positions, this step's included
    block_tables: Tensor  # [sequences, any width]; entries past a context are stale
    max_query_len: int  # known on the host, so that choosing a kernel never waits for the device
    token_ids: Tensor | None = None  # [rows]
    spans: Sequence[SequenceSpan] = ()  # for a model that runs Python in every step. A recorded one has none
    recurrent_indices: Tensor | None = None  # int64 [rows]: in a recorded step, each row's recurrent state

    @classmethod
    def of(cls, spans: Sequence[SequenceSpan], tables: Tensor, token_ids: Tensor | None = None) -> Self:
        """Not for a step, since it waits for the device. `tables` has each span's blocks, and is there."""
        ints = partial(torch.tensor, dtype=torch.int32, device=tables.device)
        positions = ints([position for span in spans for position in range(span.first_position, span.end_position)])
        owners = ints([index for index, span in enumerate(spans) for _ in range(span.num_rows)])
        slots = tables[owners, positions // BLOCK_SIZE].int() * BLOCK_SIZE + positions % BLOCK_SIZE
        starts, ends = ints([0, *(span.rows.stop for span in spans)]), ints([span.end_position for span in spans])
        return cls(positions, slots, starts, ends, tables.int(), max(span.num_rows for span in spans), token_ids, spans)

    @classmethod
    def uncached(cls, spans: Sequence[SequenceSpan], token_ids: Tensor) -> Self:
        """For a run that uses no pages."""
        num_blocks = -(-max(span.end_position for span in spans) // BLOCK_SIZE)
        return cls.of(spans, token_ids.new_zeros(len(spans), num_blocks), token_ids)

    def padded(self, table_width: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """On a CPU: its positions, slots, starts and tables, with empty sequences up to one for each row."""
        num_rows, (count, width) = len(self.positions), self.block_tables.shape
        starts, tables = np.full(num_rows + 1, num_rows, np.int32), np.zeros((num_rows, table_width), np.int32)
        starts[: count + 1] = self.query_starts.numpy()
        tables[:count, :width] = self.block_tables.numpy()[:, :table_width]
        return self.positions, self.slots, torch.from_numpy(starts), torch.from_numpy(tables)


class Addend(NamedTuple):
    """What some rows add to a product, before any activation. No row is in two addends."""

    rows: Tensor  # int64
    values: Tensor  # [rows, the outputs of all the product's weights]


class Routing(NamedTuple):
    """A copy of each row for each of its experts, with those of one expert together."""

    rows: Tensor
    starts: Tensor  # int32 [experts + 1]: where each one's rows begin
    places: Tensor  # int64 [the batch's rows, experts of each]: where each copy lies


class LowRank(Protocol):
    """What an adapter adds to a product."""

    def __call__(self, rows: Tensor, own: Tensor) -> Addend:
        """From all the rows, and the indices of its own."""

    def dense(self) -> "DenseLowRank": ...


@dataclass(frozen=True)
class DenseLowRank:
    """An accelerator's `LowRank`, whose factors a graph can copy. Autograd goes through it on any device."""

    down: Tensor  # [ranks, inputs]
    up: Tensor  # [outputs, ranks]

    def __call__(self, rows: Tensor, own: Tensor) -> Addend:
        return Addend(own, rows.index_select(0, own) @ self.down.T @ self.up.T)

    def dense(self) -> Self:
        return self


class Product(Protocol):
    """Rows times some weights, as a device has prepared it. The weights' outputs lie side by side."""

    @property
    def nbytes(self) -> int: ...

    def __call__(self, rows: Tensor, addends: Sequence[Addend] = ()) -> Tensor: ...

    def grouped(self, rows: Tensor, starts: Tensor) -> Tensor:
        """If its only weight is a stack: rows `starts[i]` to `starts[i + 1]` times the ith matrix."""

    def unactivated(self, rows: Tensor) -> Tensor:
        """Every weight's outputs, even if it is gated."""

    def transposed(self, gradients: Tensor, starts: Tensor | None = None) -> Tensor:
        """The gradients of the rows, from those of `unactivated`'s result, or with `starts` of `grouped`'s."""

    def greedy(self, rows: Tensor) -> Tensor:
        """May be faster, and is sure only to give each row the same argmax."""

    def weight_rows(self, ids: Tensor) -> Tensor:
        """Rows of its only weight, as an embedding table would give them."""

    def weights(self) -> list[Tensor]:
        """The values that it was made from."""

    def exchange(self, other: Self) -> bool:
        """Trade weights with a product of the same shape. True if they moved, which leaves recordings stale."""


class KVCache(NamedTuple):
    """One layer's pages. The layout is private to the kernels that allocated them."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """One layer's causal attention."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # a row sees this many positions, itself included
    softcap: float | None = None
    sinks: Tensor | None = None  # on a CPU, `[heads]`: a logit that takes a share of the softmax, and has no value


@dataclass(frozen=True, slots=True)
class Rotary:
    """What happens to queries and keys before attention: an optional RMS norm a head, then half-split RoPE."""

    cos_sin: Tensor  # float32 [positions, head_dim]: the cosines, then the sines
    query_norm: Tensor | None = None  # [head_dim]
    key_norm: Tensor | None = None
    eps: float = 0.0


class Kernels(Protocol):
    """Results have `dtype` and are newly allocated. No call makes the host wait for an accelerator."""

    device: torch.device
    dtype: torch.dtype
    arithmetic: str  # what the weight products compute in: a dtype's name, which is "int8" if rows are rounded to that
    is_accelerator: bool  # whether the host must never wait for it, and recording a graph holds up every stream

    @property
    def kv_dtype(self) -> torch.dtype:
        """Of the pages."""

    def exactly(self) -> AbstractContextManager[object]:
        """Meanwhile no product rounds its rows below `dtype`, nor do new pages, so that checks can be strict."""

    def linear(self, weight: Tensor | Sequence[Tensor], bias: Tensor | None = None) -> Product:
        """Prepare `rows @ weight.T + bias`. A weight may have any float dtype, or be a `QuantizedWeight`."""

    def head(self, weight: Tensor) -> Product:
        """The same for an LM head, whose `greedy` may be worth some memory."""

    def gated_linear(self, gate: Tensor, up: Tensor) -> Product:
        """Prepare `silu(rows @ gate.T) * (rows @ up.T)`."""

    def low_rank(self, downs: Sequence[Tensor], ups: Sequence[Tensor]) -> LowRank:
        """Prepare `rows @ down.T @ up.T` for each of a product's weights, side by side. A rank may be 0."""

    def route(self, rows: Tensor, chosen: Tensor, num_experts: int) -> Routing:
        """`chosen` has each row's experts."""

    def mix(self, outputs: Tensor, routing: Routing, shares: Tensor) -> Tensor:
        """For each row of the batch, the sum of its experts' outputs, times their `shares`."""

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        """Add `update` to `residual` in place, and return the RMS norm of the sum."""

    def allocate_cache(self, num_blocks: int, spec: AttentionSpec) -> KVCache: ...

    def read_cache(self, cache: KVCache, slots: Tensor) -> KVCache:
        """Copies of the keys and values at these slots, each as `[num_kv_heads, slots, head_dim]`."""

    def attention(
        self, qkv: Tensor, cache: KVCache, batch: PagedBatch, spec: AttentionSpec, rotary: Rotary | None
    ) -> Tensor:
        """Write the rows' keys and values to the cache, then attend to it.

        `qkv` is contiguous `[rows, (num_heads + 2 * num_kv_heads) * head_dim]` and may be overwritten. The result is
        `[rows, num_heads * head_dim]`. Unwritten cache slots may hold anything, NaN included.
        """

    def mask_logits(self, logits: Tensor, bitmask: Tensor) -> None:
        """Set to minus infinity the logit of each token whose bit is clear, in xgrammar's layout."""


class HostKernels(Kernels, Protocol):
    """What only a CPU can do."""

    def exact_linear(self, weight: Tensor) -> Product:
        """As `linear`, in float32 whatever the model computes in, and in memory that is freed with it."""

    def lowered(self) -> AbstractContextManager[object]:
        """Meanwhile torch's operations give the bits that they give in a recording."""

    def record(
        self, prepare: Callable[[int], AbstractContextManager[object]], run: Callable[[], object], max_rows: int
    ) -> Callable[[int, Container[str]], None]:
        """Call `run`, a forward pass whose inputs come from `in_python`, inside `prepare` for a few numbers of rows.

        The result repeats it on any number of rows, and is told which labels are wanted. It runs no Python but
        callbacks, and the operations that have no kernel. Raises an `UnrecordableError` if that can't be done.
        """


@runtime_checkable
class AcceleratorKernels(Kernels, Protocol):
    """What an accelerator's graphs need, and what it reports of its self-check."""

    def record(self, run: Callable[[], object]) -> Callable[[], object]:
        """Call `run`, and return what repeats its work on the same memory without its Python: a CUDA graph."""

    def steer(self, rows: Tensor, weights: Tensor, indices: Tensor, vectors: Tensor, spared: Tensor) -> None:
        """In place, and once for each round, a row `h` becomes `keep * h + (add - ablate * h @ v) * v`.

        `weights` is float32 `[rounds, rows, 3]`, and `indices` is `[rounds, rows]`, into the float32 `vectors`. In
        the columns where the same row of `spared` is 1, `keep` is 1.
        """

    @property
    def in_use(self) -> Mapping[str, str]:
        """For each operation that has run: whose kernel it is, or "plain"."""

    @property
    def faults(self) -> Sequence[str]:
        """Each kernel that failed its check, and how."""
