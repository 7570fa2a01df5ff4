"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from omni.client.client import Client
from omni.client.engine import Engine, private_settings
from omni.config import DEFAULT_MODEL
from omni.pipeline import Pipeline
from omni.program.program import Program
from scheduling.capture import Capture, Layer

Layers = Annotated[
    str | None, typer.Option(help='Layers or sites to capture, such as "0,15,final,mlp_out.3", or "all".')
]
Positions = Annotated[
    str,
    typer.Option(help='all, prompt, generated, last_prompt, media, assistant, reasoning, answer, or a list: "0,-1".'),
]
GradientOf = Annotated[
    str | None, typer.Option(help="A site of width 1 that --program makes. Each state comes with its gradient.")
]
Connect = Annotated[list[str] | None, typer.Option(help="A running server's address. Repeat it for replicas.")]
Keys = Annotated[Path | None, typer.Option(help="Folder of CURVE keys for that server.")]
ApiKey = Annotated[str | None, typer.Option(help="That server's API key. Default: $OMNI_API_KEY.")]
Model = Annotated[str | None, typer.Option(help=f"Hub name or folder. Default: {DEFAULT_MODEL}.")]
MediaOption = Annotated[list[str] | None, typer.Option(help="KEY=VALUE of media_options, as split=false. Repeatable.")]
ProgramName = Annotated[
    str | None, typer.Option("--program", help="A file that Program.save wrote, or the name of a loaded program.")
]
ConfigFile = Annotated[Path | None, typer.Option(help="YAML file: a server or a pipeline.")]


def split_list(text: str) -> list[str]:
    return [word for word in map(str.strip, text.split(",")) if word]


def parse_layers(text: str) -> list[Layer]:
    return [int(word) if word.removeprefix("-").isdecimal() else word for word in split_list(text)]


def parse_positions(text: str) -> list[int] | str:
    listed = [each for each in parse_layers(text) if isinstance(each, int)]
    return listed if len(listed) == len(split_list(text)) else text


def parse_capture(layers: str | None, positions: str = "all", gradient_of: str | None = None) -> Capture | None:
    if layers is None:
        if positions != "all":
            raise typer.BadParameter("--positions needs --layers")
        if gradient_of is not None:
            raise typer.BadParameter("--gradient-of needs --layers")
        return None
    named = "all" if layers == "all" else parse_layers(layers)
    return Capture(named, parse_positions(positions), gradient_of=gradient_of)


def parse_media_options(pairs: list[str] | None) -> dict[str, Any]:
    """Each value is YAML, so numbers, booleans and maps are written as in a config file."""
    try:
        options = {key.strip(): yaml.safe_load(value) for key, value in (each.split("=", 1) for each in pairs or ())}
    except (ValueError, yaml.YAMLError):
        raise typer.BadParameter(f"--media-option takes KEY=VALUE, and got {pairs}") from None
    if len(options) < len(pairs or ()):
        raise typer.BadParameter(f"--media-option sets a key twice, in {pairs}: set it once")
    return options


def read_program(given: str | None) -> Program | str | None:
    is_file = given is not None and (given.endswith(".safetensors") or Path(given).expanduser().is_file())
    return Program.load(str(given)) if is_file else given


def open_client(
    connect: list[str] | None, keys: Path | None, api_key: str | None, model: str | None, config: Path | None
) -> Client:
    """A client of the servers named, or else of a private one."""
    if connect:
        if model is not None or config is not None:
            raise typer.BadParameter("--model and --config start a private server, so they don't go with --connect")
        return Client(connect, keys=keys, api_key=api_key)
    for flag, value in ("--keys", keys), ("--api-key", api_key):
        if value is not None:
            raise typer.BadParameter(f"{flag} needs --connect")
    settings = private_settings(config) if config else {}
    if model is not None:
        settings["model"] = model
    return Pipeline(config_file=config, **settings) if "stages" in settings else Engine(**settings)
