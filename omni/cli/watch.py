"""`omni watch`."""

import contextlib
import json
from typing import Annotated

import msgspec
import numpy as np
import typer

from omni.cli import options
from omni.client.client import Client
from omni.config import DEFAULT_ADDRESS


def watch(
    layers: options.Layers = "final",
    positions: options.Positions = "all",
    program: options.ProgramName = None,
    topic: Annotated[str | None, typer.Option(help="Only requests with this topic.")] = None,
    lossless: Annotated[bool, typer.Option("--lossless/--lossy", help="Hold requests back, or miss rows.")] = False,
    count: Annotated[int | None, typer.Option(min=1, help="Stop after this many requests have ended.")] = None,
    connect: Annotated[str, typer.Option(help="The server's address.")] = DEFAULT_ADDRESS,
    keys: options.Keys = None,
    api_key: options.ApiKey = None,
) -> None:
    """Print a JSON line for each chunk of other clients' requests, with the norm of every row."""
    capture = options.parse_capture(layers, positions)
    num_ended = 0
    with contextlib.suppress(KeyboardInterrupt), Client(connect, keys=keys, api_key=api_key) as client:
        chunks = client.watch(capture, lossless=lossless, topic=topic, program=options.read_program(program))
        typer.echo(f"watching {client.info().model} at {connect}", err=True)
        for chunk in chunks:
            norms = {layer: np.linalg.norm(rows, axis=1).tolist() for layer, rows in chunk.hidden.items()}
            line = {
                "request_id": chunk.request_id,
                "text": chunk.text,
                "positions": chunk.positions.tolist(),
                "norms": {layer: [round(norm, 3) for norm in values] for layer, values in norms.items()},
                "dropped": chunk.dropped,
                "finish_reason": chunk.finish_reason,
            }
            others = {"reasoning": chunk.reasoning, "tool_calls": msgspec.to_builtins(chunk.tool_calls)}
            line |= {name: value for name, value in others.items() if value}
            typer.echo(json.dumps(line, ensure_ascii=False))
            num_ended += chunk.finish_reason is not None
            if num_ended == count:
                break
