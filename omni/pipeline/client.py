"""A client with a pipeline of its own."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from omni.client.engine import OwningClient, private_settings
from omni.config import HTTP_SETTINGS, PRIVATE, server_key
from omni.errors import LaunchError
from omni.pipeline.config import check_not_importing, type_name


class Pipeline(OwningClient):
    """A `Client` that starts a private pipeline, and stops it on closing.

    `stages` are a config's entries, whose `type` may be a class. It opens no port unless `zmq` names one.
    """

    def __init__(
        self,
        stages: Sequence[Mapping[str, Any]] | None,
        *,
        timeout: float = 30.0,
        config_file: str | os.PathLike[str] | None = None,
        **server_options: Any,
    ) -> None:
        if names := [name for name in HTTP_SETTINGS if server_options.get(name) not in (None, False)]:
            raise LaunchError(f"{names[0]} is a setting of HTTP, which a Pipeline doesn't serve: use `omni serve`")
        check_not_importing()
        if isinstance(stages, list | tuple):  # the server names whatever else is wrong with them
            stages = [_with_type_name(entry) for entry in stages]
        settings = {"zmq": PRIVATE, **server_options, "stages": stages}
        settings["api_key"] = server_key(settings)
        launch = {"settings": settings, "file": config_file}
        super().__init__("omni.pipeline", launch, timeout, settings.get("zmq_keys"), settings["api_key"])

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """Takes from the file what it serves, and not where. `options` win over the file."""
        settings = private_settings(Path(path))
        return cls(settings.pop("stages", None), config_file=path, **settings | options)


def _with_type_name(entry: Any) -> Any:
    return {**entry, "type": type_name(entry["type"])} if isinstance(entry, Mapping) and "type" in entry else entry
