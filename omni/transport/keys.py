"""A server's API keys, and the file of named ones, which is read again when it changes. No message quotes the file."""

import difflib
import io
import logging
import re
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
import yaml

from omni.config import DENIABLE, ServerConfig, StrictLoader, names_in
from omni.errors import LaunchError, reraising
from omni.transport.caller import ANYONE, Caller, Rights

logger = logging.getLogger(__name__)

REVOKED = "the API key was revoked, renamed, or taken off the admins"
_FIELDS = ("key", *Rights.__struct_fields__)
_SECRET = re.compile(r"[!-~]+")  # what a header can carry
_MAX_NAME_BYTES = 64


class Keyring:
    def __init__(self, config: ServerConfig, *, logs: bool = True) -> None:
        self.is_locked = bool(config.api_key or config.api_keys)
        self._path = None if config.api_keys is None else Path(config.api_keys).expanduser().absolute()
        self._own = {_digest(config.api_key.encode()): ANYONE} if config.api_key else {}
        self._logs = logs
        self._callers = self._own
        self._taken = self._last_read = self._read()
        if self._path is not None:
            with reraising(ValueError, LaunchError, f"--api-keys {config.api_keys}"):
                self._take(self._taken)

    def find(self, key: bytes) -> Caller | None:
        """By digest, so that the time it takes tells nothing of any key."""
        return self._callers.get(_digest(key)) if self.is_locked else ANYONE

    def refresh(self) -> bool:
        """Whether the keys have changed. A file counts once two calls find it the same, since it may be half saved."""
        before, self._last_read = self._last_read, self._read()
        if self._last_read != before or self._last_read == self._taken:
            return False
        self._taken = self._last_read
        try:
            self._take(self._taken)
        except ValueError as error:
            if self._logs:
                logger.warning("the keys stay as they were, because of a fault in %s: %s", self._path, error)
            return False
        if self._logs:
            logger.info("read %d keys from %s", len(self._callers) - len(self._own), self._path)
        return True

    def still_admits(self, key: bytes, caller: Caller) -> Caller | None:
        """What has become of a caller. None if its key is revoked, is another's now, or is no longer an admin's."""
        now = self.find(key)
        if now is None or now.name != caller.name or caller.admin > now.admin:
            return None
        return now if now.name else caller

    def _read(self) -> bytes | str:
        """The file, or why it can't be read."""
        try:
            return b"" if self._path is None else self._path.read_bytes()
        except OSError as error:
            return f"it can't be read: {error.strerror}"

    def _take(self, content: bytes | str) -> None:
        if isinstance(content, str):
            raise ValueError(content)
        callers, names = dict(self._own), set()
        for number, entry in enumerate(_entries_in(content), 1):
            with reraising(ValueError, ValueError, f"entry {number}"):
                key, caller = _read_entry(entry)
                if caller.name.casefold() in names:
                    raise ValueError("an earlier entry has its name: give each its own")
                if callers.setdefault(_digest(key), caller) is not caller:
                    raise ValueError("an earlier entry has its key, or --api-key does: give each its own")
            names.add(caller.name.casefold())
        self._callers = callers


def _digest(key: bytes) -> bytes:
    return sha256(key).digest()


def _entries_in(content: bytes) -> list[Any]:
    try:
        entries = yaml.load(io.BytesIO(content), StrictLoader)
    except Exception as error:  # a tag's constructor can raise anything, and quote its value
        mark = getattr(error, "problem_mark", None)
        place = "" if mark is None else f" at line {mark.line + 1}"
        raise ValueError(f"it is not valid YAML{place}: set each field once, and quote a key that has marks") from None
    if not isinstance(entries, list):
        raise ValueError("it must be a list of entries, each with a `name` and a `key`. For no keys at all, write []")
    return entries


def _read_entry(entry: Any) -> tuple[bytes, Caller]:
    if not isinstance(entry, Mapping):
        raise ValueError("it must have a `name` and a `key`")
    for field in entry.keys() - _FIELDS:
        close = difflib.get_close_matches(str(field), _FIELDS, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"the fields are {', '.join(_FIELDS)}"
        raise ValueError(f"it has an unknown field: {hint}")
    fields = {name: value for name, value in entry.items() if value is not None}
    if not (isinstance(key := fields.pop("key", None), str) and _SECRET.fullmatch(key)):
        raise ValueError("`key` must be a text of ASCII letters, digits and marks, with no space. Quote a number")
    name = fields.get("name")
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= _MAX_NAME_BYTES):
        raise ValueError(f"`name` must be a line of text of 1 to {_MAX_NAME_BYTES} bytes. Quote a number")
    if name == key:
        raise ValueError("its name is its key, and names appear in logs and metrics: choose another")
    lists = {each: sorted(names_in(fields[each])) for each in ("deny", "may_use") if isinstance(fields.get(each), str)}
    caller = msgspec.convert(fields | lists, Caller)
    if not set(caller.deny) <= set(DENIABLE):
        raise ValueError(f"`deny` has an unknown option: use {', '.join(DENIABLE)}")
    if caller.admin and caller.may_use is not None:
        raise ValueError("an admin may use all that is loaded: leave `may_use` out")
    return key.encode(), caller
