"""The gateway's process, as its parent sees it. This module imports no web framework."""

import contextlib
import os
import signal
import socket
import time
from pathlib import Path

import msgspec

from omni.chat.call_formats import check_parser
from omni.config import ServerConfig, api_key_or_default
from omni.errors import LaunchError, ServerError, reraising
from omni.http.core.access import Access
from omni.runtime.process import Child
from omni.transport.info import Info
from omni.transport.security import is_loopback

BACKLOG = 2048
_LAST_BYTES_SECONDS = 2.0


class Gateway(contextlib.AbstractContextManager["Gateway"]):
    """Takes its port at once, and starts while the model loads. It answers once `connect` names the server."""

    def __init__(self, config: ServerConfig) -> None:
        api_key = api_key_or_default(config.api_key)
        if not (is_loopback(config.host) or api_key or config.insecure):
            raise LaunchError(
                f"--host {config.host} is open to the network: set $OMNI_API_KEY, or add --api-keys or --insecure"
            )
        # A wrong setting fails here, and not after the model has loaded.
        Access(config)
        if config.load_dir is not None and not (config.load_dir and Path(config.load_dir).expanduser().is_dir()):
            raise LaunchError(f"--load-dir {config.load_dir!r} is no folder: make it first")
        with reraising(ValueError, LaunchError):
            check_parser(config.tool_call_parser)
        self._draining = False
        port = _listen(config.host, config.port)
        host, number, *_ = port.getsockname()
        self.url = f"http://[{host}]:{number}" if ":" in host else f"http://{host}:{number}"
        self._handover, theirs = socket.socketpair()
        with port, theirs:
            sockets = {"port": port.fileno(), "handover": theirs.fileno()}
            settings = {"config": msgspec.structs.replace(config, api_key=api_key), **sockets}
            self._child = Child("omni.http", settings, sockets.values())

    def connect(self, address: str, info: Info) -> None:
        """Name the server, and wait until the process serves. With `info` given, the server need not answer yet."""
        with self._handover, contextlib.suppress(ConnectionError):  # the process died, as `wait_ready` will say
            self._handover.sendall(msgspec.json.encode((address, info)) + b"\n")
        self._child.wait_ready()

    def check(self) -> None:
        if not (self._draining or self._child.is_alive()):
            raise ServerError("the HTTP gateway's process died")

    def drain(self) -> None:
        """Close the port, and exit once the running replies are sent."""
        self._draining = True
        if self._child.is_alive():
            os.kill(self._child.pid, signal.SIGTERM)

    def wait_drained(self) -> None:
        """A reply's last chunk may still need the server, to spell its tokens."""
        deadline = time.monotonic() + _LAST_BYTES_SECONDS
        while self._child.is_alive() and time.monotonic() < deadline:
            time.sleep(0.01)

    def __exit__(self, *_: object) -> None:
        self._child.stop()
        self._handover.close()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), port), family=family, backlog=BACKLOG)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise LaunchError(
            f"can't serve HTTP on {host}:{port}: {reason}. Choose another with --host and --port"
        ) from None
