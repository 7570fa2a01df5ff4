"""`omni keygen`."""

from pathlib import Path
from typing import Annotated

import typer

from omni.errors import OmniError
from omni.transport.security import generate_keys


def keygen(folder: Annotated[Path, typer.Argument(help="Where to put the keys.")] = Path("keys")) -> None:
    """Make CURVE keys for a server and its clients."""
    try:
        generate_keys(folder)
    except OSError as error:
        raise OmniError(f"can't write keys to {folder}: {error.strerror}") from None
    typer.echo(f"Serve with --zmq-keys {folder}. Give each client server.key and client.key_secret, and no more.")
