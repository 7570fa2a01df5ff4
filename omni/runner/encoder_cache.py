"""Runs a model's media encoder on intake's threads, so that no step waits for it, and once for each piece."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError

import torch
from cachetools import LRUCache, cached

from omni.errors import ServerError
from omni.media.processor import Piece
from omni.models.interface import EncodedPiece, MediaEncoder
from omni.program.computation import InputRows
from omni.runtime.tuning import return_freed_memory

logger = logging.getLogger(__name__)


class EncoderCache:
    def __init__(self, encoder: MediaEncoder, limit_bytes: int, device: torch.device) -> None:
        self._encoder = encoder
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # or steps would queue behind it
        self._turn = threading.Lock()
        cache: LRUCache[bytes, EncodedPiece] = LRUCache(limit_bytes, lambda encoded: encoded.nbytes)
        # With the condition, requests that bring the same piece at once wait for one of them to encode it.
        self._find = cached(cache, lambda digest, *_: digest, condition=threading.Condition())(self._encode_anew)

    def encode(self, input_rows: Sequence[InputRows], is_wanted: Callable[[], bool]) -> Sequence[InputRows]:
        """From any thread: the same, with each piece of media turned into rows, unless no one wants them any more."""
        encoded = list(input_rows)
        with contextlib.suppress(CancelledError):
            for index, each in enumerate(input_rows):
                if isinstance(each.content, Piece):
                    encoded[index] = self._find(each.digest, each.content, is_wanted).placed(each)
        return encoded

    def _encode_anew(self, _digest: bytes, piece: Piece, is_wanted: Callable[[], bool]) -> EncodedPiece:
        def pause() -> None:
            """Between tiles, another request gets its turn, and one that was aborted stops."""
            self._turn.release()
            return_freed_memory()
            time.sleep(0.001)
            self._turn.acquire()
            if not is_wanted():
                raise CancelledError

        try:
            with (
                self._turn,
                torch.inference_mode(),
                torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext(),
            ):
                pause()
                return self._encoder.encode(piece, pause)
        except CancelledError:
            raise
        except Exception as error:
            logger.exception("the media encoder failed")
            raise ServerError(f"the media encoder failed: {type(error).__name__}: {error}") from None
