"""A client with a server of its own, so that offline use takes the same path as serving."""

import os
import weakref
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from omni.client.client import Client
from omni.config import DEFAULT_MODEL, HTTP_SETTINGS, PRIVATE, ServerConfig, read_config_file, server_key
from omni.errors import LaunchError
from omni.runtime.process import Child
from scheduling.capture import as_plain


class OwningClient(Client):
    """Starts a server in a child process, and stops it on closing. Other clients can reach it at `address`."""

    def __init__(self, module: str, settings: Any, timeout: float, keys: str | None, api_key: str | None) -> None:
        if find_spec(module) is None:
            raise LaunchError(
                "only the client is installed: connect a Client to a server, or install omni-serve itself"
            )
        self._server = Child(module, settings)
        self._stop_server = weakref.finalize(self, self._server.stop)
        try:
            self.address: str = self._server.wait_ready()
            super().__init__(self.address, timeout, keys, api_key=api_key)
        except BaseException:
            self._stop_server()
            raise

    @property
    def pid(self) -> int:
        return self._server.pid

    def close(self) -> None:
        super().close()
        self._stop_server()


class Engine(OwningClient):
    """A `Client` that starts a private server for `model`, and stops it on closing.

    It takes the settings of `omni serve`, except those of HTTP. It opens no port unless `zmq` names one. Other clients
    can reach the server at `address`.
    """

    def __init__(
        self, model: str | os.PathLike[str] = DEFAULT_MODEL, *, timeout: float = 30.0, **server_options: Any
    ) -> None:
        options = {"model": model, "zmq": PRIVATE, **server_options}
        options["api_key"] = server_key(options)
        if names := [name for name in HTTP_SETTINGS if options.get(name)]:
            raise LaunchError(f"{names[0]} is a setting of HTTP, which an Engine doesn't serve: use `omni serve`")
        config = ServerConfig.from_options(msgspec.to_builtins(options, enc_hook=_plain))
        super().__init__("omni.server", config, timeout, config.zmq_keys, config.api_key)


def private_settings(config_file: Path) -> dict[str, Any]:
    """A private server takes from a config file what it serves, and not where."""
    places = (*HTTP_SETTINGS, "zmq", "zmq_keys")
    return {str(key): value for key, value in read_config_file(config_file).items() if key not in places}


def _plain(value: Any) -> Any:
    """A path or one of numpy's numbers, at any depth of the settings."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if (plain := as_plain(value)) is value:
        raise LaunchError(f"bad setting: a {type(value).__name__} can't be one")
    return plain
