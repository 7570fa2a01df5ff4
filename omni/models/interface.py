"""What the runner needs from a model."""

from collections.abc import Container
from typing import Protocol

from torch import Tensor

from omni.kernels.interface import PagedBatch


class Visitor(Protocol):
    """Sees the residual stream between blocks."""

    @property
    def edited_layers(self) -> Container[int]:
        """The layers at which a call may change the rows in place. The model must go on from the changed rows."""

    def __call__(self, layer: int, rows: Tensor) -> None:
        """`rows` is `[rows, hidden_size]`, and valid only during the call."""


class Decoder(Protocol):
    """A causal model over packed rows and a paged KV cache.

    With L blocks, layer k < L enters block k, layer L leaves the last block, and layer L + 1 follows the final norm.
    """

    num_layers: int
    hidden_size: int
    vocab_size: int
    max_positions: int  # the longest sequence that this implementation computes correctly
    kv_bytes_per_token: int
    graph_safe: bool  # whether `forward` can be captured in a CUDA graph

    def allocate_cache(self, num_blocks: int) -> None:
        """Make the KV cache, in place of any earlier one."""

    def embed(self, token_ids: Tensor) -> Tensor:
        """The input rows for int32 token ids, in a new tensor that the caller may overwrite."""

    def forward(self, inputs: Tensor, batch: PagedBatch, visit: Visitor) -> Tensor:
        """Visit layers 0 to L + 1 in order, and return the last. May overwrite `inputs`."""

    def final_norm(self, rows: Tensor) -> Tensor:
        """What turns layer L into layer L + 1, applied to any rows, which it leaves as they are."""

    def logits(self, final: Tensor) -> Tensor:
        """Float32 `[rows, vocab_size]` for some of the rows that `forward` returned."""
