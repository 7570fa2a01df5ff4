"""`omni serve`. Its flags are the fields of `ServerConfig`."""

import contextlib
import inspect
import logging
import signal
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec
import typer

from omni.cli.options import ConfigFile, parse_layers
from omni.config import ServerConfig, read_config_file
from omni.engine.server import Server

logger = logging.getLogger("omni")


def serve(config: Path | None = None, **flags: Any) -> None:
    """Serve a model. Flags win over the config file."""
    given = {name: value for name, value in flags.items() if value not in (None, [], ())}
    for name in ("capture_layers", "allowed_media_hosts"):
        if name in given:
            given[name] = parse_layers(",".join(given[name]))
    settings = ServerConfig.from_options((read_config_file(config) if config else {}) | given)
    logging.basicConfig(format="%(name)s: %(message)s")
    logger.setLevel(logging.INFO)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell turns it off for its background jobs
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the server is up, there is nothing to drain
    with contextlib.suppress(KeyboardInterrupt), Server(settings) as server:
        info = server.info
        logger.info("ready: %s, %s on %s, at %s", info.model, info.dtype, info.device, server.address)
        server.run()


def _flag(field: msgspec.structs.FieldInfo, hint: Any) -> inspect.Parameter:
    """Values stay text, and unset ones None: `ServerConfig` converts and checks them, as it does a file's."""
    kind, *_, description = get_args(hint)
    while get_origin(kind) in (Union, Annotated) or type(None) in get_args(kind):
        kind = get_args(kind)[0]
    if field.default not in (None, False, msgspec.NODEFAULT):
        description += f" Default: {field.default}."
    metavar = "|".join(get_args(kind)) if get_origin(kind) is Literal else {int: "N", float: "X"}.get(kind, "TEXT")
    option = typer.Option(help=description, metavar=None if kind is bool else metavar, show_default=False)
    accepted: Any = bool if kind is bool else list[str] if get_origin(kind) is list else str
    annotation = Annotated[accepted | None, option]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_hints = get_type_hints(ServerConfig, include_extras=True)
_parameters = [
    inspect.Parameter("config", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=ConfigFile),
    *(_flag(field, _hints[field.name]) for field in msgspec.structs.fields(ServerConfig)),
]
serve.__signature__ = inspect.Signature(_parameters)  # type: ignore[attr-defined]
serve.__annotations__ = {parameter.name: parameter.annotation for parameter in _parameters}
