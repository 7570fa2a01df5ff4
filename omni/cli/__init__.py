"""The `omni` command."""

import sys
from collections.abc import Sequence

import typer

from omni.cli import bench, harvest, keygen, replay, run, serve, watch
from omni.errors import OmniError

app = typer.Typer(
    help="Serve a model and stream its hidden states.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # its tables cut long flags short
    pretty_exceptions_enable=False,
)
for command in (serve.serve, run.run, watch.watch, harvest.harvest, replay.replay, bench.bench, keygen.keygen):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="omni")
    except OmniError as error:
        sys.exit(f"omni: {error}")
