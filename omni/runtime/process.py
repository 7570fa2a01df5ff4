"""Child processes that say when they are ready, or why not, and never outlive their parent."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from omni.errors import LaunchError, reraising

_STOP_SECONDS = 5

# A child stops when its link closes, so a forked worker must not hold one open.
_links: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_links() -> None:
    for link in _links:
        link.close()


os.register_at_fork(after_in_child=_close_links)


class Child:
    """Runs `python -m module`, whose main calls `run_child`. It inherits `descriptors`, under the same numbers."""

    def __init__(self, module: str, settings: Any, descriptors: Iterable[int] = ()) -> None:
        with reraising(TypeError, LaunchError, "a setting is not plain data"):
            line = msgspec.json.encode(settings, enc_hook=os.fspath) + b"\n"
        self._module = module
        self._link, theirs = socket.socketpair()
        _links.add(self._link)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                pass_fds=[theirs.fileno(), *descriptors],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # Ctrl-C is the parent's to handle. In a new session, Linux would ignore `nice`.
            )
        # Not in the arguments, which every user of the machine can read.
        self._link.sendall(line)

    @property
    def pid(self) -> int:
        return self._process.pid

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def wait_ready(self) -> Any:
        """What the child passed to `ready`. If it can't start, stops it and raises its `LaunchError`."""
        try:
            line = b""
            with self._link.makefile("rb") as lines, contextlib.suppress(ConnectionResetError):  # it died early
                line = lines.readline()
            if not line:
                raise LaunchError(
                    f"{self._module} exited with status {self._process.wait()} while starting: its log says why"
                )
            report = msgspec.json.decode(line)
            if "error" in report:
                raise LaunchError(report["error"])
        except BaseException:
            self.stop()
            raise
        return report["ready"]

    def stop(self) -> None:
        self._link.close()
        try:
            self._process.wait(_STOP_SECONDS + 1)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def run_child(main: Callable[[Any, Callable[[Any], None]], None]) -> None:
    """Call `main(settings, ready)`. It gets a `KeyboardInterrupt` once the parent stops it or dies."""
    link = socket.socket(fileno=int(sys.argv[1]))
    link.set_inheritable(False)
    lines = link.makefile("rb")
    settings = msgspec.json.decode(lines.readline())

    def report(**fields: Any) -> None:
        with contextlib.suppress(OSError):  # the parent is gone, and `follow_parent` knows
            link.sendall(msgspec.json.encode(fields) + b"\n")

    def follow_parent() -> None:
        with contextlib.suppress(OSError):
            link.recv(1)
        os.kill(os.getpid(), signal.SIGINT)
        threading.Event().wait(_STOP_SECONDS)
        os._exit(1)

    logging.basicConfig(format="%(name)s: %(message)s")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=follow_parent, daemon=True).start()
        try:
            main(settings, lambda value: report(ready=value))
        except LaunchError as error:
            report(error=str(error))  # the parent may answer by stopping us before this returns
    except KeyboardInterrupt:
        pass
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
