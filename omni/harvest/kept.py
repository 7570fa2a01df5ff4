"""The input's other columns, such as ids and labels, kept beside the states."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from omni.errors import reraising
from omni.harvest.errors import HarvestError
from omni.harvest.files import atomic_file

COLUMNS = "columns.jsonl"
VERSION = 1
_BOOLEANS = {"true": True, "false": False}


class _Header(msgspec.Struct):
    """The file's first line. Each later one lists a row's cells."""

    version: int
    names: list[str] = []
    is_untyped: bool = False  # as in a CSV, where a number is text until its whole column is seen


def write_columns(folder: Path, names: Sequence[str], rows: Iterable[Mapping[str, Any]], *, is_untyped: bool) -> None:
    if not names:
        (folder / COLUMNS).unlink(missing_ok=True)
        return
    with atomic_file(folder / COLUMNS) as file:
        file.write(msgspec.json.encode(_Header(VERSION, list(names), is_untyped)) + b"\n")
        for row in rows:
            file.write(msgspec.json.encode([row.get(name) for name in names]) + b"\n")


def read_columns(folder: Path) -> dict[str, list[Any]]:
    if not (path := folder / COLUMNS).exists():
        return {}
    with reraising((OSError, ValueError), HarvestError, f"can't read {path}"), path.open("rb") as file:
        header = msgspec.json.decode(file.readline(), type=_Header)
        if header.version != VERSION:
            raise HarvestError(f"{path} has format version {header.version}, and this omni-serve reads {VERSION}")
        columns = map(list, zip(*map(msgspec.json.decode, file), strict=True))
        return dict(zip(header.names, map(_typed, columns) if header.is_untyped else columns, strict=True))


def _typed(cells: list[str | None]) -> list[Any]:
    """Numbers or booleans, if every cell that isn't blank is one. "007" is no number, so such ids stay text."""
    words = [(cell or "").strip() for cell in cells]
    if not any(words):
        return cells
    with suppress(KeyError):
        return [_BOOLEANS[word.lower()] if word else None for word in words]
    with suppress(ValueError):
        return [msgspec.json.decode(word, type=int | float) if word else None for word in words]
    return cells
