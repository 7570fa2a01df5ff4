"""The `omni` command."""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from omni import __version__
from omni.cli import bench, harvest, replay, run, serve, watch
from omni.errors import OmniError


class _Command(TyperCommand):
    """Refuses a flag that is given twice and can't repeat. The parser would keep its last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for flag, count in Counter(given).items():
            if count > 1 and not flag.multiple:
                ctx.fail(f"{'/'.join(flag.opts + flag.secondary_opts)} is given {count} times: give it once")
        return super().parse_args(ctx, args)


app = typer.Typer(
    help="Serve a model and stream its hidden states.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    rich_markup_mode=None,  # its tables cut long flags short
    pretty_exceptions_enable=False,
)
_COMMANDS = serve.serve, run.run, serve.check, watch.watch, harvest.harvest, replay.replay, bench.bench, serve.keygen
for command in _COMMANDS:
    app.command(cls=_Command)(command)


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
