"""The input as numbered prompts, with each row's images and sounds put into its chat."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec

from omni.client.media import map_parts
from omni.harvest.errors import HarvestError
from omni.harvest.kept import write_columns
from omni.harvest.manifest import RowFailure
from omni.harvest.tables import TOO_DEEP, Record, is_untyped, read_records
from omni.tokenizer.assistant_tokens import Chat

_SAMPLE_ROWS = 64
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_SHAREGPT_ROLES = _ROLES | {"human": "user", "gpt": "assistant"}


class Row(msgspec.Struct, frozen=True):
    number: int
    prompt: Any  # text, token ids or a chat
    loss_mask: list[bool] | None = None

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt[0], dict)


class Corpus:
    """Reads the input through once, so that a broken file is refused before any model is loaded."""

    def __init__(
        self,
        path: Path,
        column: str | None = None,
        *,
        drop_last_reply: bool = False,
        keep: Sequence[str] | None = None,
        media: Mapping[str, str] = {},
    ) -> None:
        """`drop_last_reply` is for a harvest that generates: a model has nothing to add to a chat that is answered.

        `keep` chooses among the other columns of numbers, text and booleans. `media` names the column of each kind.
        """
        self._path = path
        self._column = column
        self.media = media
        self._unseen = set(media.values()) - {column}
        self._drop_last_reply = drop_last_reply
        self.num_rows = 0
        self.sample: list[Row | RowFailure] = []  # drawn evenly from all rows
        self._other_columns: dict[str, None] = {}
        digest, chance = blake2b(digest_size=16), random.Random(0)
        for row, encoded in self._read():
            digest.update(encoded)
            self.num_rows += 1
            if len(self.sample) < _SAMPLE_ROWS:
                self.sample.append(row)
            elif (slot := chance.randrange(self.num_rows)) < _SAMPLE_ROWS:
                self.sample[slot] = row
        if not self.num_rows:
            raise HarvestError(f"the input {path} has no rows")
        if self._unseen:
            raise HarvestError(f"the input {path} has no column {min(self._unseen)!r}")
        self.digest = digest.hexdigest()
        self._kept = list(self._other_columns if keep is None else dict.fromkeys(keep))
        if unknown := [name for name in self._kept if name not in self._other_columns]:
            others = f"the input's other columns of numbers, text or booleans are {list(self._other_columns)}"
            raise HarvestError(f"--keep {unknown[0]}: {others}")

    def write_columns(self, folder: Path) -> None:
        records = itertools.islice(read_records(self._path, self._column), self.num_rows)
        cells = (record.plain_others for record in records)
        write_columns(folder, self._kept, cells, is_untyped=is_untyped(self._path))

    def rows(self, start: int = 0) -> Iterator[Row | RowFailure]:
        return (row for row, _ in itertools.islice(self._read(), start, self.num_rows))

    def _read(self) -> Iterator[tuple[Row | RowFailure, bytes]]:
        """Each row, and its part of the digest. That omits a failure's reason, whose line number blank lines shift."""
        for number, record in enumerate(read_records(self._path, self._column, list(self.media.values()))):
            self._other_columns |= dict.fromkeys(record.plain_others)
            self._unseen -= record.others.keys()
            try:
                row = self._with_media(number, record) if self.media else _row_from(number, record)
                if self._drop_last_reply and row.is_chat:
                    row = Row(number, _unanswered(row.prompt))
                yield row, msgspec.json.encode(row, order="sorted")
            except RecursionError:
                yield RowFailure(number, TOO_DEEP), b"null"
            except ValueError as error:  # half a surrogate pair is one: JSON can spell it, and it is no text
                yield RowFailure(number, str(error)), b"null"

    def _with_media(self, number: int, record: Record) -> Row:
        """Paths are relative to the input's folder. If the prompts' column is a media column, there is no text."""
        cells, folder = record.others | {self._column: record.value}, self._path.parent
        parts = [part for kind, name in self.media.items() for part in _media_parts(kind, cells.get(name), folder)]
        has_text = self._column not in self.media.values() and record.value not in (None, "", [])
        if record.fault or not parts:
            return _row_from(number, record if has_text else Record(fault=record.fault))
        return Row(number, _chat_with(_row_from(number, record).prompt if has_text else None, parts))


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


def _unanswered(chat: Chat) -> Chat:
    others = [index for index, message in enumerate(chat) if message.get("role") != "assistant"]
    if not others:
        raise ValueError("the chat has only the assistant's turns, so --max-tokens has nothing to reply to")
    return chat[: others[-1] + 1]


def _message_from(turn: dict[str, Any]) -> dict[str, Any]:
    # Arrow gives every message each key that any message has, and templates test for a key's presence.
    message = {key: value for key, value in turn.items() if value is not None}
    if "role" not in message and isinstance(speaker := message.get("from"), str):
        return {"role": _SHAREGPT_ROLES.get(speaker.strip().lower(), speaker), "content": message.get("value")}
    if isinstance(role := message.get("role"), str):  # or the turns of "Assistant" would be left out of the loss mask
        message["role"] = _ROLES.get(role.strip().lower(), role)
    return message


def _media_parts(kind: str, cell: Any, folder: Path) -> list[dict[str, Any]]:
    """A cell holds a path or a URL, a file's bytes, the two as `datasets` stores them, or a list of such."""
    if isinstance(cell, list):
        return [part for each in cell for part in _media_parts(kind, each, folder)]
    if isinstance(cell, Mapping):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, str) and cell.strip() and not cell.startswith(("data:", "http://", "https://")):
        try:
            cell = (folder / Path(cell.strip()).expanduser()).read_bytes()
        except OSError as error:
            raise ValueError(f"can't read the {kind} {error.filename}: {error.strerror}") from None
    if not isinstance(cell, str | bytes | None):
        raise ValueError(f"the {kind} is {cell!r:.60}: it must be a path, a URL or a file's bytes")
    return [{"type": kind, kind: cell}] if cell and cell.strip() else []


def _chat_with(prompt: Any, parts: list[dict[str, Any]]) -> Chat:
    """They fill a chat's empty parts, such as `{"type": "image"}`. Any others open the user's first turn."""
    if not isinstance(prompt, str | None) and not isinstance(prompt[0], dict):
        raise ValueError("the prompt is token ids, which can't be given media: use text or a chat")
    chat: Chat = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt or []}]
    left = list(parts)

    def filled(part: Any) -> Any:
        kind = part.get("type") if isinstance(part, dict) else None
        index = next((at for at, each in enumerate(left) if each["type"] == kind and not part.get(kind)), None)
        return part if index is None else left.pop(index)

    chat = map_parts(chat, filled)
    if left:
        first = next((each for each in chat if each.get("role") == "user"), None)
        if first is None:
            raise ValueError("the chat has no user's turn to put its media in")
        content = first.get("content") or []
        first["content"] = left + ([{"type": "text", "text": content}] if isinstance(content, str) else content)
    return chat
