"""Writes the tables of options.md from the code's own help: `python -m docs.tables`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import get_args, get_type_hints

import typer

from benchmarks.reporting import Table, write_into
from omni.cli import app
from omni.transport.messages import Options

PAGE = Path(__file__).with_name("options.md")


def _sentences(text: str, default: object) -> str:
    shown = "" if not default or isinstance(default, tuple) else f" Default: {default}."
    return re.sub(r"--[\w-]+|\$\w+|\*", r"`\g<0>`", text + shown)


def tables() -> Iterator[Table]:
    hints, defaults = get_type_hints(Options, include_extras=True), Options()
    rows = [[f"`{name}`", _sentences(get_args(hint)[-1], getattr(defaults, name))] for name, hint in hints.items()]
    yield Table("options", ["option", "meaning"], rows)
    commands = typer.main.get_command(app).commands
    for name in "serve", "harvest":
        flags = [each for each in commands[name].params if each.opts[0].startswith("--")]
        yield Table(
            name, ["flag", "meaning"], [[f"`{each.opts[0]}`", _sentences(each.help, each.default)] for each in flags]
        )


if __name__ == "__main__":
    write_into([PAGE], tables())
