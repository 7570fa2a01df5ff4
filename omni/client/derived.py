"""What a client works out from ordinary requests: embeddings, attention weights, and where a text lies."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from omni.client.chunks import Result, check_not_filtered
from omni.errors import RequestError, UnavailableError
from omni.program.sites import ENCODER, is_encoders
from omni.transport.info import Info
from scheduling.capture import Capture, Layer, as_plain


def embedding_options(info: Info, layer: Layer) -> dict[str, Any]:
    """An embedding is a capture, pooled as the model's files declare. An encoder-decoder's is its encoder's."""
    if info.encoder is not None and not is_encoders(layer):
        layer = f"{ENCODER}{layer}"
    captures = {
        "mean": Capture([layer], "prompt", pool="mean"),
        "first": Capture([layer], [0]),
        "last": Capture([layer], "last_prompt"),
    }
    return {"max_tokens": 0, "capture": captures[info.pooling]}


def embeddings_from(info: Info, results: Sequence[Result]) -> np.ndarray:
    check_not_filtered(results)
    if len({result.weights_id for result in results}) > 1:
        raise UnavailableError(
            "these prompts ran on different weights or adapters, as after an update: embed them again"
        )
    rows = np.array([row for result in results for row in result.hidden.values()], np.float32)
    rows = rows.reshape(len(results), -1 if results else info.hidden_size)
    return unit_length(rows) if info.normalizes else rows


def unit_length(rows: np.ndarray) -> np.ndarray:
    lengths: np.ndarray = np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.float32(1e-12))
    return rows / lengths


class AttentionQuery:
    """Attention weights are a capture of queries and keys, which the client multiplies out."""

    def __init__(self, info: Info, blocks: Sequence[int] | int) -> None:
        blocks = as_plain(blocks)
        self._info = info
        self._blocks = list(blocks) if isinstance(blocks, list | tuple) else [blocks]
        for block in self._blocks:
            if block not in info.attention:
                known = f"only of the blocks {list(info.attention)}" if info.attention else "of no block"
                raise RequestError(
                    f"block {block!r} gives no attention weights: they are rebuilt from the sites q and k, "
                    f"which {info.model} on --backend {info.backend} offers for that {known}"
                )

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if given.get("capture") is not None:
            raise RequestError("attention makes its own capture: leave capture out")
        sites = dict.fromkeys(name for block in self._blocks for name in self._sites(block))
        return {"max_tokens": 0, **given, "capture": Capture(list(sites), include_last=True)}

    def weights(self, result: Result) -> dict[int, np.ndarray]:
        check_not_filtered([result])
        weights = {}
        for block in self._blocks:
            queries, keys = self._sites(block)
            layout, num_heads = self._info.attention[block], self._info.heads[queries]
            weights[block] = layout.weights(result.hidden[queries], result.hidden[keys], num_heads)
        return weights

    def _sites(self, block: int) -> tuple[str, str]:
        return f"q.{block}", self._info.attention[block].keys


def positions_of(text: str, prompt: Any, tokens: Sequence[bytes]) -> list[int]:
    """The caller's own words come first: a template's system prompt or a special token may hold the text too."""
    wanted, whole = text.encode(), b"".join(tokens)
    passage = next((each.strip().encode() for each in _passages(prompt) if text in each), b"")
    num_leading_spaces = len(wanted) - len(wanted.lstrip())
    start = whole.find(wanted, max(0, whole.find(passage) - num_leading_spaces))
    if not wanted or start < 0:
        raise RequestError(f"the text {text!r:.100} is not in the prompt, as the model's tokens spell it")
    spans = enumerate(zip(tokens, accumulate(map(len, tokens)), strict=True))
    return [position for position, (token, end) in spans if end > start and end - len(token) < start + len(wanted)]


def _passages(prompt: Any) -> Iterator[str]:
    contents = [prompt] if isinstance(prompt, str) else [m.get("content") for m in prompt if isinstance(m, Mapping)]
    for content in contents:
        if isinstance(content, str):
            yield content
        elif isinstance(content, list):
            yield from (part["text"] for part in content if part.get("type") == "text")
