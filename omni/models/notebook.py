"""What a launch worked out about a model, kept for the next launch of the same files, code and settings."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

import msgspec
from huggingface_hub import cached_assets_path

from omni.checkpoint import Checkpoint
from omni.gguf.names import parts_of
from omni.models.weights_id import config_id

Note = TypeVar("Note")


class Notebook:
    """Has a page for each model and settings. If it can't be read or written, the work is just done again."""

    def __init__(self, checkpoint: Checkpoint, settings: object, *, is_dummy: bool = False) -> None:
        files = [] if is_dummy else parts_of(checkpoint.gguf) if checkpoint.gguf else checkpoint.weight_files()
        self._name = _digest(checkpoint.folder.resolve(), settings, is_dummy)
        self._witness = _digest(_stamps(files), config_id(checkpoint), _code())

    def recall(self, kind: type[Note]) -> Note | None:
        with suppress(OSError, ValueError):
            witness, note = msgspec.json.decode(self._page().read_bytes(), type=tuple[str, msgspec.Raw])
            return msgspec.json.decode(note, type=kind) if witness == self._witness else None
        return None

    def keep(self, note: object) -> None:
        with suppress(OSError, ValueError):  # a page that is cut short doesn't decode
            self._page().write_bytes(msgspec.json.encode((self._witness, note)))

    def _page(self) -> Path:
        return cached_assets_path("omni-serve", "launches") / f"{self._name}.json"


def _digest(*values: object) -> str:
    return sha256(repr(values).encode()).hexdigest()[:32]


def _stamps(files: Iterable[Path]) -> list[tuple[int, ...]]:
    """No write leaves a file's time of change as it was."""
    return [(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(Path.stat, files)]


def _code() -> object:
    """Our own, and the version of each installed package."""
    own = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return _stamps(own), sorted({each.name for folder in sys.path for each in Path(folder).glob("*.dist-info")})
