"""`omni harvest`."""

import shutil
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from omni.cli import options
from omni.config import MB
from omni.errors import ServerError
from omni.harvest import run
from omni.harvest.corpus import Corpus
from omni.harvest.errors import HarvestError
from omni.harvest.formats import FORMATS, format_named
from omni.harvest.formats.interface import Sample
from omni.harvest.manifest import FAILURES, Manifest, RowFailure, Settings

SOME_ROWS_FAILED = 3  # as an exit status; 1 is a harvest that stopped, and 2 a wrong command line


def harvest(
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="Text, JSON, CSV, Parquet or a data set.")],
    out: Annotated[Path, typer.Option(help="The folder to write, or to resume.")],
    layers: options.Layers = None,
    program: options.ProgramName = None,
    gradient_of: options.GradientOf = None,
    column: Annotated[str | None, typer.Option(help="Where the text, token ids or chats are. Default: text.")] = None,
    image_column: Annotated[str | None, typer.Option(help="Where each row's images are: paths or bytes.")] = None,
    audio_column: Annotated[str | None, typer.Option(help="Where each row's sounds are.")] = None,
    media_option: options.MediaOption = None,
    keep: Annotated[str | None, typer.Option(help='Other columns to store, such as "id,label". Default: all.')] = None,
    format_name: Annotated[str, typer.Option("--format", metavar="|".join(FORMATS), help="Who will read it.")] = "omni",
    positions: options.Positions = "all",
    pool: Annotated[str | None, typer.Option(help="mean: one state for each row.")] = None,
    dtype: Annotated[str | None, typer.Option(help="float32, float16 or bfloat16. Default: the model's.")] = None,
    max_length: Annotated[int | None, typer.Option(min=1, help="Keep only a prompt's first tokens.")] = None,
    max_tokens: Annotated[
        int, typer.Option(min=0, help="Generate and harvest a reply, in place of a chat's last one.")
    ] = 0,
    temperature: Annotated[float, typer.Option(min=0, help="For the replies.")] = 0.0,
    seed: Annotated[int, typer.Option(min=0, help="Row i is sampled with this seed plus i.")] = 0,
    context_size: Annotated[int | None, typer.Option(min=1, help="Tokens in a row of saelens. Default: 128.")] = None,
    shard_mb: Annotated[float, typer.Option(min=0, help="Commit after this much.")] = run.DEFAULT_SHARD_BYTES / MB,
    model: options.Model = None,
    config: options.ConfigFile = None,
    connect: options.Connect = None,
    keys: options.Keys = None,
    api_key: options.ApiKey = None,
) -> None:
    """Write the hidden states of every row of a corpus. Run it again to resume."""
    settings = Settings(
        format=format_name,
        layers=options.parse_layers(layers or "") or None,
        positions=options.parse_positions(positions),
        pool=pool,
        gradient_of=gradient_of,
        dtype=dtype,
        max_length=max_length,
        max_tokens=max_tokens,
        temperature=temperature,
        seed=seed,
        context_size=context_size,
        media_options=options.parse_media_options(media_option),
    )
    run.check_settings(settings)
    given = options.read_program(program)
    if keep is not None and not format_named(format_name).keeps_columns:
        raise HarvestError(f"--keep doesn't apply to --format {format_name}")
    kept = None if keep is None else options.split_list(keep)
    media = {kind: name for kind, name in (("image", image_column), ("audio", audio_column)) if name is not None}
    corpus = Corpus(source, column, drop_last_reply=max_tokens > 0, keep=kept, media=media)
    with options.open_client(connect, keys, api_key, model, config) as client, closing(_Display(out)) as display:
        try:
            manifest = run.harvest(
                client, corpus, out, settings, program=given, shard_bytes=int(shard_mb * MB), observer=display
            )
        except ServerError as error:
            raise ServerError(f"{error}. Run the same command again to resume") from None
    typer.echo(f"{manifest.num_rows - manifest.num_failed} of {manifest.num_rows} rows are in {out}.")
    if display.num_empty_replies:
        advice = "A chat model needs `messages`, since plain text gets no chat template"
        typer.echo(f"{display.num_empty_replies} of this run's replies ended at their first token. {advice}.", err=True)
    if manifest.num_failed:
        typer.echo(f"{manifest.num_failed} failed: {out / FAILURES} has their numbers and reasons.", err=True)
        raise typer.Exit(SOME_ROWS_FAILED)


class _Display(run.Observer):
    """What the command shows as it goes."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self._num_bytes = self.num_empty_replies = 0
        # A reason may quote the input, which is not to be read as markup.
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("rows {task.description}"), TimeRemainingColumn()
        self._bar = Progress(*columns, console=self._console, refresh_per_second=2)
        self._task = self._bar.add_task("", start=False)

    def on_start(self, manifest: Manifest, remaining_bytes: int) -> None:
        say, free = self._console.print, shutil.disk_usage(self._out).free
        if manifest.num_done:
            say(f"Resuming: {manifest.num_done} of {manifest.num_rows} rows are done.")
        what = f"{manifest.num_rows - manifest.num_done} rows, layers {manifest.layers}, {manifest.dtype}"
        say(f"{what}: an estimated {decimal(remaining_bytes)}, with {decimal(free)} free.")
        if remaining_bytes > free:
            say("That won't fit. The harvest stops when the disk is full, and resumes once there is room.")
        if caution := format_named(manifest.format).caution(manifest):
            say(caution)
        self._bar.reset(self._task, total=manifest.num_rows, completed=manifest.num_done)
        self._bar.start()

    def on_row(self, outcome: Sample | RowFailure) -> None:
        if isinstance(outcome, RowFailure):
            self._console.print(f"row {outcome.row} failed: {outcome.reason}")
        else:
            self._num_bytes += outcome.num_bytes
            self.num_empty_replies += len(outcome.result.token_ids) == 1 and outcome.result.finish_reason == "stop"
        self._bar.update(self._task, advance=1, description=decimal(self._num_bytes))

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
