"""Commands that run the parts that they are given by name, or else all."""

from collections.abc import Collection

import typer


def refuse_unknown(names: list[str] | None, known: Collection[str]) -> None:
    if unknown := set(names or ()).difference(known):
        raise typer.BadParameter(f"{min(unknown)!r} is unknown: choose from {', '.join(known)}")
