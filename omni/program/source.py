"""An encoder-decoder's two halves, as one sequence: its source's positions, and then the decoder's."""

from collections.abc import Iterable
from hashlib import blake2b
from typing import NamedTuple

import msgspec
import numpy as np

from omni.program.sites import Site, is_encoders


class Source(NamedTuple):
    """What the encoder reads. Its pages hold the keys and values that the decoder's cross-attention makes of it."""

    token_ids: list[int]
    origin: int  # where the decoder's positions begin: at the first page after the source's

    @classmethod
    def of(cls, token_ids: list[int], block_size: int) -> "Source":
        return cls(token_ids, len(token_ids) + -len(token_ids) % block_size)

    @property
    def digest(self) -> bytes:
        return blake2b(np.array(self.token_ids, np.int64).tobytes(), person=b"source").digest()


class EncoderInfo(msgspec.Struct, frozen=True):
    """What a server says of an encoder-decoder's first half."""

    num_layers: int
    decoder_prompt: list[int]  # of a request that gives none: the start token, and any that the model always has next
    block_size: int


def are_encoders(sites: Iterable[Site]) -> bool:
    """Whether these sites have the source's positions. Raises a `ValueError` if only some do."""
    halves = {is_encoders(site.name): site.label for site in sites}
    if len(halves) > 1:
        raise ValueError(
            f"{halves[True]!r} has the encoder's positions and {halves[False]!r} the decoder's, "
            "so they can't be used together: read or edit each half on its own"
        )
    return True in halves
