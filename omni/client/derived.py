"""What a client works out from ordinary requests: embeddings, classes, attention weights, and where a text lies."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from omni.client.chunks import Result, check_not_filtered
from omni.errors import RequestError, UnavailableError
from omni.program.sites import ENCODER, LOGITS, is_encoders
from omni.transport.info import Info
from scheduling.capture import FINAL, Capture, Layer, as_plain


def embedding_layer(info: Info, layer: Layer) -> Layer:
    """An encoder-decoder's is its encoder's. Dense modules follow the final layer, and give the site "logits"."""
    if info.encoder is not None and not is_encoders(layer):
        return f"{ENCODER}{layer}"
    return LOGITS if layer == FINAL and info.pooled_head and not info.pooled_head.labels else layer


def embedding_options(info: Info, layer: Layer, given: Mapping[str, Any] = {}) -> dict[str, Any]:
    """An embedding is a capture, pooled as the model's files declare."""
    layers = [embedding_layer(info, layer)]
    captures = {
        "mean": Capture(layers, "prompt", pool="mean"),
        "first": Capture(layers, [0]),
        "last": Capture(layers, "last_prompt"),
    }
    if clashing := given.keys() & {"capture", "max_tokens"}:
        raise RequestError(f"{min(clashing)} doesn't apply to an embedding or a class: use generate, or leave it out")
    prompt_name = info.prompts.default_name if given.get("prompt_name") is None else given["prompt_name"]
    return {**given, "max_tokens": 0, "capture": captures[info.pooling], "prompt_name": prompt_name}


def classifying_options(info: Info, given: Mapping[str, Any] = {}) -> dict[str, Any]:
    if not (info.pooled_head and info.pooled_head.labels):
        raise RequestError(f"{info.model} has no head that classifies: serve a ...ForSequenceClassification model")
    return embedding_options(info, LOGITS, given)


def with_pairs(items: Iterable[Any]) -> Iterator[Any]:
    """Two texts together are a prompt and its `text_pair`."""
    for item in [items] if isinstance(items, str) else items:
        is_pair = isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(each, str) for each in item)
        yield {"prompt": item[0], "text_pair": item[1]} if is_pair else item


def embeddings_from(info: Info, results: Sequence[Result]) -> np.ndarray:
    has_dense = embedding_layer(info, FINAL) == LOGITS
    rows = _pooled_rows(results, -1 if results else info.num_logits if has_dense else info.hidden_size)
    return unit_length(rows) if info.normalizes else rows


def scores_from(info: Info, results: Sequence[Result], activation: bool) -> np.ndarray:
    logits = _pooled_rows(results, info.num_logits)
    match info.pooled_head.activation if activation and info.pooled_head else "none":
        case "softmax":
            return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        case "sigmoid":
            return np.exp(-np.logaddexp(0, -logits))
    return logits


def _pooled_rows(results: Sequence[Result], width: int) -> np.ndarray:
    check_not_filtered(results)
    if len({result.weights_id for result in results}) > 1:
        raise UnavailableError(
            "these prompts ran on different weights or adapters, as after an update: send them again"
        )
    rows = np.array([row for result in results for row in result.hidden.values()], np.float32)
    return rows.reshape(len(results), width)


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
