"""An encoder-decoder's two halves, as one sequence: its source's positions, and then the decoder's."""

from collections.abc import Iterable
from hashlib import blake2b

import msgspec
import numpy as np

from omni.program.sites import Site, is_encoders


class Source:
    """What the encoder reads. Its pages hold the keys and values that the decoder's cross-attention makes of it."""

    def __init__(self, inputs: np.ndarray, block_size: int, folds: int) -> None:
        """`inputs` are token ids, or a row of features for each position."""
        self.inputs, self.length = inputs, len(inputs)
        self.token_ids: list[int] = inputs.tolist() if inputs.ndim == 1 else []
        self.origin = folds * (self.length + -self.length % block_size)  # where the decoder's positions begin
        self.digest = blake2b(inputs.tobytes(), person=b"source").digest()


class EncoderInfo(msgspec.Struct, frozen=True):
    """What a server says of an encoder-decoder's first half."""

    num_layers: int
    decoder_prompt: list[int]  # of a request that gives none: the start token, and any that the model always has next
    block_size: int
    max_positions: int
    folds: int = 1  # how many positions of the KV cache each of a source's takes
    num_features: int = 0  # of each position, if it reads those in place of tokens

    def source(self, inputs: Iterable[int] | np.ndarray) -> Source:
        return Source(np.asarray(inputs, np.float32 if self.num_features else np.int64), self.block_size, self.folds)

    def blank_source(self, length: int) -> Source:
        return self.source(np.zeros((length, self.num_features) if self.num_features else length))


def check_one_half(sites: Iterable[Site]) -> None:
    halves = {is_encoders(site.name): site.label for site in sites}
    if len(halves) > 1:
        raise ValueError(
            f"{halves[True]!r} has the encoder's positions and {halves[False]!r} the decoder's, "
            "so they can't be used together: read or edit each half on its own"
        )
