"""`omni run`."""

from pathlib import Path
from typing import Annotated

import numpy as np
import safetensors.numpy
import typer

from omni.cli import options
from omni.client.chunks import Chunk
from omni.errors import OmniError


def run(
    prompt: str,
    layers: options.Layers = None,
    positions: options.Positions = "all",
    chat: Annotated[bool, typer.Option(help="Send the prompt as a user's turn.")] = False,
    max_tokens: int = 32,
    temperature: float = 0.0,
    seed: int | None = None,
    out: Annotated[Path | None, typer.Option(help="Write the tokens and states here, as safetensors.")] = None,
    model: options.Model = None,
    config: options.ConfigFile = None,
    connect: options.Connect = None,
    keys: options.Keys = None,
) -> None:
    """Run one request, and show its text and each layer's shape."""
    capture = options.parse_capture(layers, positions)
    if out is not None and (out.is_dir() or not out.parent.is_dir()):
        raise typer.BadParameter(f"--out {out} must name a file in a folder that exists")
    messages = [{"role": "user", "content": prompt}] if chat else prompt
    chunks: list[Chunk] = []
    with options.open_client(connect, keys, model, config) as client:
        for chunk in client.stream(
            messages, max_tokens=max_tokens, temperature=temperature, seed=seed, capture=capture
        ):
            typer.echo(chunk.text, nl=False)
            chunks.append(chunk)
        model_name = client.info().model
    typer.echo()
    hidden = {layer: np.concatenate([chunk.hidden[layer] for chunk in chunks]) for layer in chunks[0].hidden}
    for layer, rows in hidden.items():
        typer.echo(f"layer {layer}: {rows.shape} {rows.dtype}")
    if out is not None:
        tensors = {f"hidden.{layer}": rows for layer, rows in hidden.items()} | {
            "positions": np.concatenate([chunk.positions for chunk in chunks]),
            "prompt_token_ids": np.array(chunks[0].prompt_token_ids, np.int64),
            "token_ids": np.array([token_id for chunk in chunks for token_id in chunk.token_ids], np.int64),
        }
        metadata = {"format": "omni-run", "version": "1", "model": model_name}
        try:
            out.write_bytes(safetensors.numpy.save(tensors, metadata))
        except OSError as error:
            raise OmniError(f"can't write {out}: {error.strerror}") from None
