"""`--load-dir`: the only folder whose files a client may have the server read."""

import asyncio
import os
import stat
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from omni.config import ServerConfig
from omni.errors import RequestError
from omni.http.core.errors import HttpError

Value = TypeVar("Value")

_READ_SUFFIXES = (".json", ".safetensors")


async def read_folder(config: ServerConfig, named: str, read: Callable[[Path], Awaitable[Value]]) -> Value:
    """`read` gets a stand-in, whose files are the ones that were checked, whatever is put in their place meanwhile."""
    return await asyncio.shield(_read_folder(config, named, read))  # its files must stay open while a thread reads


async def _read_folder(config: ServerConfig, named: str, read: Callable[[Path], Awaitable[Value]]) -> Value:
    if config.load_dir is None:
        raise HttpError(403, "no client may name a folder on this server: launch it with --allow-load and --load-dir")
    root = Path(config.load_dir).expanduser().resolve()
    with tempfile.TemporaryDirectory(prefix="omni-") as stand_in, ExitStack() as opened:
        try:
            folder = _inside(root, root / named, named)
            for name in os.listdir(_open(root, folder, opened)):
                if name.endswith(_READ_SUFFIXES):
                    file = _open(root, _inside(root, root / folder / name, f"{named}/{name}"), opened)
                    if stat.S_ISREG(os.fstat(file).st_mode):
                        Path(stand_in, name).symlink_to(f"/dev/fd/{file}")
        except OSError as error:
            status = 404 if isinstance(error, FileNotFoundError) else 400
            raise HttpError(status, f"can't read the folder {named!r:.300}: {error.strerror}") from None
        try:
            return await read(Path(stand_in))
        except (RequestError, ValueError) as error:
            reason = str(error).replace(stand_in, named)
            raise RequestError(reason, retryable=isinstance(error, RequestError) and error.retryable) from None


def _inside(root: Path, path: Path, named: str) -> Path:
    """From the root, with no link left in it. The refusal doesn't tell what exists outside."""
    try:
        return Path(os.path.realpath(path)).relative_to(root)
    except ValueError:
        raise HttpError(403, f"{named!r:.300} is no path inside --load-dir, or is a link that leaves it") from None


def _open(root: Path, path: Path, opened: ExitStack) -> int:
    """One part at a time, so that no link that appears after the check is followed."""
    descriptor = os.open(root, os.O_RDONLY)
    opened.callback(os.close, descriptor)
    for part in path.parts:
        child = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
        os.dup2(child, descriptor, inheritable=False)
        os.close(child)
    return descriptor
