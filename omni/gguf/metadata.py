"""A GGUF file's keys, with a note of which have been read, so that none is passed over."""

import re
from collections.abc import Mapping
from typing import Any, Self

import gguf

_REQUIRED: Any = object()
# llama.cpp reads keys only under these names and the architecture's. The others are notes by a file's publisher.
_MEANINGFUL = ("tokenizer", "adapter", "prism", "xielu", "lilicorr")


class Metadata:
    """Every method raises a `ValueError`, as a clause about the file."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "", unread: set[str] | None = None) -> None:
        self._values = values
        self._prefix = prefix
        self._unread = set(values) if unread is None else unread

    @classmethod
    def of(cls, reader: gguf.GGUFReader) -> Self:
        return cls({key: field.contents() for key, field in reader.fields.items()})

    def within(self, name: str) -> "Metadata":
        return Metadata(self._values, f"{self._prefix}{name}.", self._unread)

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        self._unread.discard(self._prefix + key)
        if (value := self._values.get(self._prefix + key, default)) is _REQUIRED:
            raise ValueError(f"it lacks the key {self._prefix}{key}")
        return value

    def per_block(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        """For a key that holds either a value for each block, or one for them all."""
        value, depth = self.get(key, default), self.get("block_count")
        if isinstance(value, list) and len(value) != depth:
            raise ValueError(f"its {self._prefix}{key} has {len(value)} values for {depth} blocks")
        return value if isinstance(value, list) else [value] * depth

    def require(self, key: str, *allowed: Any) -> None:
        """For a key that is harmless if it is absent, or has one of these values."""
        if (value := self.get(key, allowed[0])) not in allowed:
            raise ValueError(f"its {self._prefix}{key} is {value!r:.80}, and only {allowed[0]!r} loads from GGUF")

    def pass_over(self, pattern: str) -> None:
        """For keys that are harmless whatever their values."""
        harmless = re.compile(f"{re.escape(self._prefix)}(?:{pattern})")
        self._unread -= {key for key in self._unread if harmless.fullmatch(key)}

    def check_all_read(self, architecture: str) -> None:
        if keys := sorted(key for key in self._unread if key.partition(".")[0] in (architecture, *_MEANINGFUL)):
            raise ValueError(
                f"it sets {', '.join(keys[:8])}, which isn't followed here: serve the checkpoint that it was made from"
            )
