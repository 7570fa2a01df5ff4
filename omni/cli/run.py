"""`omni run`."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import safetensors.numpy
import typer

from omni.cli import options
from omni.client.chunks import Chunk, Result, join_chunks
from omni.errors import OmniError
from omni.harvest.formats.interface import captured_tensors


def run(
    context: typer.Context,
    prompt: Annotated[str, typer.Argument(help="May be left out with --image, --audio or --video.")] = "",
    layers: options.Layers = None,
    positions: options.Positions = "all",
    program: options.ProgramName = None,
    gradient_of: options.GradientOf = None,
    chat: Annotated[bool, typer.Option(help="Send the prompt as a user's turn. Media imply it.")] = False,
    image: Annotated[list[str] | None, typer.Option(help="An image's path or URL. Repeatable.")] = None,
    audio: Annotated[list[str] | None, typer.Option(help="A recording's path or URL. Repeatable.")] = None,
    video: Annotated[list[str] | None, typer.Option(help="A video's path or URL. Repeatable.")] = None,
    media_option: options.MediaOption = None,
    max_tokens: Annotated[int, typer.Option(help="Most tokens in the reply. A speech model has no default.")] = 32,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes a sampled reply repeatable.")] = None,
    speaker: Annotated[str | None, typer.Option(help="The voice of a spoken reply.")] = None,
    ref_audio: Annotated[str | None, typer.Option(help="The path or URL of a recording of a voice to clone.")] = None,
    ref_text: Annotated[str | None, typer.Option(help="The words of that recording.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write the arrays here as safetensors; or speech, to X.wav.")] = None,
    model: options.Model = None,
    config: options.ConfigFile = None,
    connect: options.Connect = None,
    keys: options.Keys = None,
    api_key: options.ApiKey = None,
) -> None:
    """Run one request, and show its text and each array's shape."""
    capture, given_program = options.parse_capture(layers, positions, gradient_of), options.read_program(program)
    if out is not None and (out.is_dir() or not out.parent.is_dir()):
        raise typer.BadParameter(f"--out {out} must name a file in a folder that exists")
    sources, media_options = {"image": image, "audio": audio, "video": video}, options.parse_media_options(media_option)
    media = [{"type": kind, kind: each} for kind, given in sources.items() for each in given or ()]
    if not (prompt or media):
        raise typer.BadParameter("the prompt is empty: give one, or --image or --audio")
    content: Any = media + [{"type": "text", "text": prompt}] * bool(prompt) if media else prompt
    messages = [{"role": "user", "content": content}] if chat or media else prompt
    as_wav = out is not None and out.suffix.lower() == ".wav"
    chunks: list[Chunk] = []
    with options.open_client(connect, keys, api_key, model, config) as client:
        info = client.info()
        is_default = getattr(context.get_parameter_source("max_tokens"), "name", None) == "DEFAULT"
        default_tokens = None if info.speech or info.transcription else max_tokens if info.generates else 0
        for chunk in client.stream(
            messages,
            max_tokens=default_tokens if is_default else max_tokens,
            temperature=temperature,
            seed=seed,
            capture=capture,
            program=given_program,
            speaker=speaker,
            ref_audio=ref_audio,
            ref_text=ref_text,
            media_options=media_options or None,
            modalities=["text", "audio"] if as_wav and not info.speech else None,
        ):
            typer.secho(chunk.reasoning, nl=False, err=True, dim=True)
            typer.echo(chunk.text, nl=False)
            chunks.append(chunk)
    typer.echo()
    result = join_chunks(chunks)
    for place in result.media:
        typer.echo(f"{place.kind}: {len(place.positions)} positions from {place.positions[0]}, in grids {place.grids}")
    for layer, rows in result.hidden.items():
        typer.echo(f"layer {layer}: {rows.shape} {rows.dtype}")
    for layer, rows in result.gradients.items():
        typer.echo(f"gradient of layer {layer}: {rows.shape} {rows.dtype}")
    for name, array in result.data.items():
        typer.echo(f"{name}: {array.shape} {array.dtype}")
    if out is not None:
        try:
            out.write_bytes(_wav(result) if as_wav else _safetensors(result, info.model))
        except OSError as error:
            raise OmniError(f"can't write {out}: {error.strerror}") from None


def _wav(result: Result) -> bytes:
    from omni.media.audio_streams import AudioEncoder

    return AudioEncoder("wav").push(result.data.get("audio"), result.sample_rate, last=True)


def _safetensors(result: Result, model_name: str) -> bytes:
    tensors = {
        **captured_tensors(result),
        **{f"data.{name}": array for name, array in result.data.items()},
        "positions": result.positions,
        "prompt_token_ids": np.array(result.prompt_token_ids, np.int64),
        "token_ids": np.array(result.token_ids, np.int64),
    }
    if result.encoder_token_ids:
        tensors["encoder_token_ids"] = np.array(result.encoder_token_ids, np.int64)
    return safetensors.numpy.save(tensors, {"format": "omni-run", "version": "1", "model": model_name})
