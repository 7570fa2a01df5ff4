"""Turns the placeholders that a chat template writes into one token for each row of media."""

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
from cachetools import LRUCache, cached

from omni.config import MB, ServerConfig
from omni.errors import PromptTooLongError
from omni.media.parts import Kind, Media, read_media
from omni.media.processor import MediaProcessor, Prepared
from omni.media.prompter import Encoded
from omni.program.computation import InputRows
from scheduling.delivery.chunks import MediaPlace


class Item(NamedTuple):
    kind: Kind
    prepared: Prepared
    digest: bytes


class Expander:
    def __init__(self, processor: MediaProcessor, max_rows: int, config: ServerConfig) -> None:
        self.processor = processor
        self._max_rows = max_rows
        self._config = config
        cache: LRUCache[bytes, Prepared] = LRUCache(
            config.encoder_cache_mb * MB, lambda prepared: sum(piece.nbytes for piece in prepared.pieces)
        )
        # With the condition, requests that bring the same file at once wait for one of them to decode it.
        self._prepare = cached(cache, lambda digest, *_: digest, condition=threading.Condition())(self._prepare_anew)

    def expand(
        self,
        text: str,
        messages: object,
        options: Mapping[str, Any],
        cache_salt: str | None,
        encode: Callable[[str], list[int]],
    ) -> Encoded:
        """`text` is what the template made of `messages`."""
        self.processor.check_options(options)
        items = self._items(messages, options, cache_salt)
        return splice(text, items, self.processor, encode) if items else Encoded(encode(text))

    def _items(self, messages: object, options: Mapping[str, Any], cache_salt: str | None) -> list[Item]:
        items, num_rows = [], 0
        parts = read_media(messages, self._config)
        if len(sounds := [media.data for media in parts if media.kind == "audio"]) > 1:  # each alone is checked below
            from omni.media.audio import check_total_length  # FFmpeg would slow every server's start

            check_total_length(sounds, self._config)
        for media in parts:
            digest = sha256(msgspec.msgpack.encode((media.kind, options, cache_salt), order="sorted"))
            digest.update(media.data)
            items.append(Item(media.kind, self._prepare(digest.digest(), media, options), digest.digest()))
            num_rows += sum(len(piece.positions) for piece in items[-1].prepared.pieces)
            if num_rows > self._max_rows:  # before the rest is decoded
                raise PromptTooLongError(
                    f"the media takes at least {num_rows} tokens, but this model's maximum context length is "
                    f"{self._max_rows} tokens (--max-model-len): send less, or shrink it with media_options"
                )
        return items

    def _prepare_anew(self, _digest: bytes, media: Media, options: Mapping[str, Any]) -> Prepared:
        return self.processor.prepare(media, options, self._config)


def splice(text: str, items: Sequence[Item], processor: MediaProcessor, encode: Callable[[str], list[int]]) -> Encoded:
    placeholder = re.compile("|".join(re.escape(each.token) for each in processor.placeholders.values()))
    if len(found := placeholder.findall(text)) != len(items):
        raise ValueError(
            f"the prompt has {len(items)} media parts, but its text has {len(found)} placeholders: "
            f"{' and '.join(sorted(set(found))) or 'each'} stands for media, so leave it out of the text, "
            "and put media in a message whose role the chat template reads it in"
        )
    if len(items) > 1 and (kind := next((each.kind for each in items if each.kind in processor.lone_kinds), None)):
        raise ValueError(f"this model's {kind} must be a prompt's only media, and this prompt has {len(items)} parts")
    expanded, *rest = placeholder.split(text)
    for (_, prepared, _), following in zip(items, rest, strict=True):
        before, after = prepared.also_replaces
        expanded = expanded.removesuffix(before) + prepared.text + following.removeprefix(after)
    token_ids = encode(expanded)
    positions = np.flatnonzero(np.isin(token_ids, list(processor.token_ids))).tolist()
    if (count := sum(len(piece.positions) for item in items for piece in item.prepared.pieces)) != len(positions):
        raise ValueError(f"the media has {count} rows, but the text has {len(positions)} of the tokens that hold them")
    input_rows, media, start = [], [], 0
    for kind, prepared, digest in items:
        media.append(place := MediaPlace(kind, [], []))
        for index, piece in enumerate(prepared.pieces):
            own = positions[start : (start := start + len(piece.positions))]
            is_bidirectional = kind in processor.bidirectional_kinds
            input_rows.append(InputRows(own, digest + b"%d" % index, piece, _runs_of(own) if is_bidirectional else ()))
            place.positions += own
            place.grids += piece.grids
    return Encoded(token_ids, input_rows, media)


def _runs_of(positions: Sequence[int]) -> list[range]:
    edges = [0, *(np.flatnonzero(np.diff(positions) > 1) + 1), len(positions)]
    return [range(positions[start], positions[stop - 1] + 1) for start, stop in pairwise(edges)]
