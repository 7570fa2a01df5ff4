"""Runs a model's media encoder, once for each piece of content."""

import logging
from collections.abc import Mapping

from cachetools import LRUCache
from torch import Tensor

from omni.media.processor import Piece
from omni.models.interface import MediaEncoder

logger = logging.getLogger(__name__)


class EncoderCache:
    def __init__(self, encoder: MediaEncoder, limit_bytes: int) -> None:
        self._encoder = encoder
        self._cache: LRUCache[bytes, Tensor] = LRUCache(limit_bytes, lambda rows: rows.nbytes)

    def encode(self, pieces: Mapping[bytes, Piece]) -> dict[bytes, Tensor | str]:
        """For each digest, its rows or what went wrong. Those not cached are encoded as one batch."""
        found: dict[bytes, Tensor | str] = {digest: self._cache[digest] for digest in pieces if digest in self._cache}
        missing = {digest: piece for digest, piece in pieces.items() if digest not in found}
        if missing:
            found |= self._encode_anew(missing)
        return found

    def _encode_anew(self, pieces: Mapping[bytes, Piece]) -> dict[bytes, Tensor | str]:
        encoded = self._try(pieces)
        if isinstance(encoded, str):
            if len(pieces) == 1:
                return dict.fromkeys(pieces, encoded)
            # One at a time, to find whose fault it was, or because together they took too much memory.
            return {digest: self._encode_anew({digest: piece})[digest] for digest, piece in pieces.items()}
        self._cache.update({digest: rows for digest, rows in encoded.items() if rows.nbytes <= self._cache.maxsize})
        return {**encoded}

    def _try(self, pieces: Mapping[bytes, Piece]) -> dict[bytes, Tensor] | str:
        try:
            encoded = dict(zip(pieces, self._encoder.encode(list(pieces.values())), strict=True))
            for digest, rows in encoded.items():
                if rows.shape[1] != pieces[digest].num_rows:
                    raise ValueError(f"it gave {rows.shape[1]} rows for {pieces[digest].num_rows} positions")
            # Copied, since a view would keep its whole batch in memory.
            return {digest: rows.clone() for digest, rows in encoded.items()}
        except Exception as error:
            logger.exception("the media encoder failed")
            return f"the media encoder failed: {type(error).__name__}: {error}"
