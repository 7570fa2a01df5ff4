"""`omni check`."""

from typing import Annotated

import typer

from omni.config import ServerConfig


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
