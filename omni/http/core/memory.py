"""What a reply costs the gateway in memory: its held chunks, its least size, and its choices that run at once."""

import asyncio
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from omni.client.base import Prompt
from omni.client.chunks import Chunk, Result, join_chunks
from omni.config import MB
from omni.errors import RequestError, reraising
from omni.http.core.pacing import pause
from omni.transport.info import Info
from scheduling.capture import Capture, select_positions

_LOGPROB_BYTES = 96  # an int, a float and their slot in a dict
_RUN_CHUNKS = 8
_SMALL_BYTES = 1 << 15
_SMALL_TOKENS = 512
_EARLY_ENDS = ("stop", "stop_token_ids", "guide")
_MOST_LISTED = 2**15
_ROOM_BYTES = 48 * MB
_BYTES_PER_TOKEN = 4
_OBJECT_GROWTH = 12  # from the bytes of a token or a number to a Python object
_BLOB_GROWTH = 2


def num_bytes(chunk: Chunk) -> int:
    """The memory that its arrays and log-probabilities take."""
    num_logprobs = sum(map(len, filter(None, (*chunk.logprobs, *chunk.prompt_logprobs))))
    arrays = *chunk.hidden.values(), *chunk.gradients.values(), *chunk.data.values()
    return _LOGPROB_BYTES * num_logprobs + sum(array.nbytes for array in arrays)


class HeldChunks:
    """A chunk takes a kilobyte even if it adds one letter to the reply, so runs of small ones are joined."""

    def __init__(self) -> None:
        self.parts: list[Chunk] = []
        self._run = 0  # how many of the last parts are small

    def append(self, chunk: Chunk) -> None:
        self.parts.append(chunk)
        self._run = self._run + 1 if len(chunk.token_ids) < _SMALL_TOKENS and num_bytes(chunk) < _SMALL_BYTES else 0
        if self._run == _RUN_CHUNKS:
            run = join_chunks(self.parts[-_RUN_CHUNKS:])
            del self.parts[-_RUN_CHUNKS:]
            self._run = 0
            self.append(run)


async def joined(parts: list[Chunk]) -> Result:
    """Empties `parts`, so that no state is held twice for long."""
    await pause()
    # numpy copies without the GIL.
    result = await asyncio.to_thread(join_chunks, parts) if sum(map(num_bytes, parts)) > MB else join_chunks(parts)
    parts.clear()
    return result


def least_bytes(info: Info, options: Mapping[str, Any], num_prompt_tokens: int) -> int:
    """The least that `num_bytes` will count for one choice, so that a reply too large is refused before it runs."""
    num_generated = max(0, min(options.get("max_tokens", 0), info.max_model_len - num_prompt_tokens))
    if not options.get("ignore_eos") or any(map(options.get, _EARLY_ENDS)):
        num_generated = min(num_generated, 1)
    total = 0
    for name, count in ("prompt_logprobs", num_prompt_tokens - 1), ("logprobs", num_generated):
        if (top_count := options.get(name)) is not None:
            if name == "logprobs" and options.get("logprobs_mode", info.logprobs_mode) == "processed":
                top_count = 1  # it lists only the tokens that can be sampled
            width = max(1, top_count, len(set(options.get("logprob_token_ids", ()))))
            total += count * min(width, info.vocab_size) * _LOGPROB_BYTES
    capture: Capture | None = options.get("capture")
    if capture is not None and capture.part is None:
        end_position = num_prompt_tokens + max(0, num_generated - 1)
        # A list may be far longer than the context, and other streams wait while it is sorted.
        positions = capture.positions if isinstance(capture.positions, str) else capture.positions[:_MOST_LISTED]
        num_rows = bisect_left(select_positions(positions, num_prompt_tokens, (), ()), end_position)
        total += (min(num_rows, 1) if capture.pool else num_rows) * _row_bytes(info, capture)
    return total


def _row_bytes(info: Info, capture: Capture) -> int:
    width = sum(capture.width(site.width) for site in info.sites_of(capture))
    num_values = width if capture.gradient_of is None else 2 * width
    return num_values * (4 if capture.dtype in (None, "float32") else 2)


async def num_at_once(prompts: Sequence[Prompt], options: Mapping[str, Any], max_model_len: int) -> int:
    """As many choices as fit in a fixed room, beside a room that grows with what the caller sent.

    Each running choice is a copy of its request, here and in the server.
    """
    prompts_cost = 0
    for prompt in prompts:
        size, _ = _encoded_size(prompt)
        text_size = min(size, _BYTES_PER_TOKEN * max_model_len)  # the rest is media, or is cut or refused
        prompts_cost += _BLOB_GROWTH * size + _OBJECT_GROWTH * text_size
        await pause()
    fields_size, arrays_size = _encoded_size(options)
    choice_cost = _OBJECT_GROWTH * fields_size + _BLOB_GROWTH * arrays_size + prompts_cost // len(prompts)
    return 1 + (_ROOM_BYTES + prompts_cost // 2) // choice_cost


def _encoded_size(value: Any) -> tuple[int, int]:
    """The bytes of its plain fields, and of its arrays."""
    arrays: list[np.ndarray] = []
    with reraising((OverflowError, RecursionError), RequestError, "the request can't be sent"):
        size = len(msgspec.msgpack.encode(value, enc_hook=arrays.append))
    return size, sum(array.nbytes for array in arrays)
