"""The `omni` command."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from omni import __version__
from omni.cli import bench, check, harvest, keygen, replay, run, serve, watch
from omni.errors import OmniError

app = typer.Typer(
    help="Serve a model and stream its hidden states.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    rich_markup_mode=None,  # its tables cut long flags short
    pretty_exceptions_enable=False,
)
for command in (
    serve.serve,
    run.run,
    check.check,
    watch.watch,
    harvest.harvest,
    replay.replay,
    bench.bench,
    keygen.keygen,
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"omni {__version__}")
        raise typer.Exit


_Version = Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")]


@app.callback()
def _options(version: _Version = False) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="omni")
    except OmniError as error:
        sys.exit(f"omni: {error}")
