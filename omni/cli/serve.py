"""`omni serve`, whose flags are the fields of `ServerConfig`, and the commands that prepare for it."""

import contextlib
import inspect
import logging
import signal
from collections.abc import Callable
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec
import typer

from omni.cli.options import ConfigFile, parse_layers, split_list
from omni.config import LOADING_FLAGS, ServerConfig, read_config_file, server_key
from omni.errors import OmniError
from omni.http.gateway import Gateway
from omni.pipeline.config import pipeline_config
from omni.pipeline.serving.server import PipelineServer
from omni.server.model_server import ModelServer
from omni.transport.info import Info
from omni.transport.security import generate_keys

logger = logging.getLogger("omni")


def serve(config: Path | None = None, model_name: str | None = None, **flags: Any) -> None:
    """Serve a model. Flags win over the config file."""
    given = {name: value for name, value in flags.items() if value not in (None, [], ())}
    given |= {name: _split_at_commas(name, value) for name, value in given.items() if isinstance(value, list)}
    if model_name is not None and given.setdefault("model", model_name) != model_name:
        raise typer.BadParameter(f"the model is given twice, as {model_name!r} and with --model: give it once")
    options = (read_config_file(config) if config else {}) | given
    options["api_key"] = server_key(options)
    is_pipeline = "stages" in options
    settings = pipeline_config(options, config) if is_pipeline else ServerConfig.from_options(options)
    logging.basicConfig(format="%(name)s: %(message)s")
    logger.setLevel(logging.INFO)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell turns it off for its background jobs
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the server is up, there is nothing to drain
    # The gateway starts first and stops last: it loads beside the model, and tells its clients why a server ended.
    with (
        contextlib.suppress(KeyboardInterrupt),
        Gateway(settings) if settings.http else contextlib.nullcontext() as gateway,
        PipelineServer(settings, options["stages"]) if is_pipeline else ModelServer(settings) as server,
    ):
        if gateway is None:
            _log_ready(server.info, server.address)
            server.run()
        else:
            gateway.connect(server.local_address, server.info)
            _also_on_sigterm(gateway.drain)
            _log_ready(server.info, f"{server.address} and {gateway.url}")
            server.run(gateway.check)
            gateway.wait_drained()


def check(
    model: Annotated[str, typer.Argument(help="Hub name or folder.")],
    implementation: Annotated[str, typer.Option(help="auto, tuned, batched or plain.")] = "auto",
    load_format: Annotated[str, typer.Option(help="dummy: seeded random weights, from config.json alone.")] = "auto",
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[str, typer.Option(help="auto, float32, bfloat16 or float16.")] = "auto",
    quantize: Annotated[str | None, typer.Option(help="int8 or int4.")] = None,
    trust_remote_code: Annotated[bool, typer.Option(help="Run model code that comes with the checkpoint.")] = False,
) -> None:
    """Say how a model would be served, and how far it is from transformers, without serving it."""
    from omni.backends.report import report  # imports torch

    loading = {"implementation": implementation, "load_format": load_format, "trust_remote_code": trust_remote_code}
    settings = {"model": model, "device": device, "dtype": dtype, "quantize": quantize, **loading}
    for name, value in report(ServerConfig.from_options(settings)):
        typer.echo(f"{name}: {value}")


def keygen(folder: Annotated[Path, typer.Argument(help="Where to put the keys.")] = Path("keys")) -> None:
    """Make CURVE keys for a server and its clients."""
    try:
        generate_keys(folder)
    except OSError as error:
        raise OmniError(f"can't write keys to {folder}: {error.strerror}") from None
    typer.echo(f"Serve with --zmq-keys {folder}. Give each client server.key and client.key_secret, and no more.")


def _split_at_commas(name: str, values: list[str]) -> list[Any]:
    """A list's flag may be repeated, or hold several items."""
    if name in ("sglang_arg", *LOADING_FLAGS):  # their values may have commas of their own
        return values
    if name.endswith("_layers"):
        return parse_layers(",".join(values))
    return split_list(",".join(values))


def _also_on_sigterm(action: Callable[[], None]) -> None:
    servers_own: Any = signal.getsignal(signal.SIGTERM)

    def handle(*arguments: Any) -> None:
        action()
        servers_own(*arguments)

    signal.signal(signal.SIGTERM, handle)


def _log_ready(info: Info, addresses: str) -> None:
    how = f"{info.implementation}, " if info.implementation else ""
    logger.info("ready: %s, %s%s on %s, at %s", info.model, how, info.dtype, info.device, addresses)


def _flag(field: msgspec.structs.FieldInfo, hint: Any) -> inspect.Parameter:
    """Values stay text, and unset ones None: `ServerConfig` converts and checks them, as it does a file's."""
    kind, *_, description = get_args(hint)
    while get_origin(kind) in (Union, UnionType, Annotated) or type(None) in get_args(kind):
        kind = get_args(kind)[0]
    if field.default not in (None, False, msgspec.NODEFAULT):
        description += f" Default: {field.default}."
    metavar = "|".join(get_args(kind)) if get_origin(kind) is Literal else {int: "N", float: "X"}.get(kind, "TEXT")
    option = typer.Option(help=description, metavar=None if kind is bool else metavar, show_default=False)
    accepted: Any = bool if kind is bool else list[str] if get_origin(kind) is list else str
    annotation = Annotated[accepted | None, option]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_hints = get_type_hints(ServerConfig, include_extras=True)
_ModelName = Annotated[str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.")]
_parameters = [
    inspect.Parameter("model_name", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_ModelName),
    inspect.Parameter("config", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=ConfigFile),
    *(_flag(field, _hints[field.name]) for field in msgspec.structs.fields(ServerConfig) if field.name != "monitors"),
]
serve.__signature__ = inspect.Signature(_parameters)  # type: ignore[attr-defined]
serve.__annotations__ = {parameter.name: parameter.annotation for parameter in _parameters}
