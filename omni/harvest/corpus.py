"""The input as numbered prompts."""

import itertools
import random
from collections.abc import Iterator
from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec

from omni.harvest.errors import HarvestError
from omni.harvest.manifest import RowFailure
from omni.harvest.tables import Record, read_records

Chat = list[dict[str, Any]]

_SAMPLE_ROWS = 64
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class Row(msgspec.Struct, frozen=True):
    number: int
    prompt: Any  # text, token ids or a chat
    loss_mask: list[bool] | None = None

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt[0], dict)


class Corpus:
    """Reads the input through once, so that a broken file is refused before any model is loaded."""

    def __init__(self, path: Path, column: str | None = None) -> None:
        self._path = path
        self._column = column
        self.num_rows = 0
        self.sample: list[Row | RowFailure] = []  # drawn evenly from all rows
        digest, chance = blake2b(digest_size=16), random.Random(0)
        for row in self._read():
            # A failure's reason may name a line, which blank lines shift.
            digest.update(msgspec.json.encode(row if isinstance(row, Row) else None, order="sorted"))
            self.num_rows += 1
            if len(self.sample) < _SAMPLE_ROWS:
                self.sample.append(row)
            elif (slot := chance.randrange(self.num_rows)) < _SAMPLE_ROWS:
                self.sample[slot] = row
        if not self.num_rows:
            raise HarvestError(f"the input {path} has no rows")
        self.digest = digest.hexdigest()

    def rows(self, start: int = 0) -> Iterator[Row | RowFailure]:
        return itertools.islice(self._read(), start, self.num_rows)

    def _read(self) -> Iterator[Row | RowFailure]:
        for number, record in enumerate(read_records(self._path, self._column)):
            try:
                yield _row_from(number, record)
            except ValueError as error:
                yield RowFailure(number, str(error))


def _row_from(number: int, record: Record) -> Row:
    value = record.value
    if record.fault:
        raise ValueError(record.fault)
    if value in (None, "", []):
        raise ValueError("the prompt is empty")
    kinds = set(map(type, value)) if isinstance(value, list) else None
    if isinstance(value, str):
        return Row(number, value)
    if kinds == {dict}:
        return Row(number, list(map(_message_from, value)))
    if kinds != {int}:
        raise ValueError(f"the prompt is {value!r:.60}: it must be text, a list of token ids or a list of messages")
    mask = record.loss_mask
    if mask is None:
        return Row(number, value)
    if not (isinstance(mask, list) and len(mask) == len(value) and all(each in (0, 1) for each in mask)):
        raise ValueError(f"loss_mask must have a 0 or a 1 for each of the row's {len(value)} tokens")
    return Row(number, value, list(map(bool, mask)))


def _message_from(turn: dict[str, Any]) -> dict[str, Any]:
    # Arrow gives every message each key that any message has, and templates test for a key's presence.
    message = {key: value for key, value in turn.items() if value is not None}
    if "role" not in message and isinstance(speaker := message.get("from"), str):
        return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message.get("value")}
    return message
