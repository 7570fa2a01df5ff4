"""A log with a JSON object on each line, which several processes may append to."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from omni.errors import LaunchError


class JsonLines:
    """The file is opened for each write, so it can be rotated."""

    def __init__(self, path: str, setting: str) -> None:
        self._path = Path(path).expanduser().absolute()
        try:
            self._path.open("ab").close()
        except OSError as error:
            raise LaunchError(f"can't write to the {setting} {path}: {error.strerror}") from None

    def append(self, line: bytes) -> None:
        """All of it or none. After half a line that a crash left, it begins a new one."""
        with self._path.open("ab", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe or a terminal
            data, num_written = b"\n" * _ends_inside_line(self._path, size) + line + b"\n", 0
            try:
                while num_written < len(data):
                    num_written += file.write(data[num_written:])
            except OSError:
                with suppress(OSError):
                    file.truncate(size)
                raise


def _ends_inside_line(path: Path, size: int) -> bool:
    if size:
        with suppress(OSError), path.open("rb") as file:  # the server may have leave only to write
            return os.pread(file.fileno(), 1, size - 1) not in (b"\n", b"")
    return False
