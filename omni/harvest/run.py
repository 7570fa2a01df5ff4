"""A harvest from start to end."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import asdict, replace

from omni.client.chunks import Chunk
from omni.client.client import Client
from omni.errors import reraising
from omni.harvest.collector import Collector
from omni.harvest.corpus import Corpus
from omni.harvest.errors import HarvestError
from omni.harvest.folder import open_folder
from omni.harvest.formats import format_named
from omni.harvest.formats.interface import Sample
from omni.harvest.manifest import Manifest, Recipe, RowFailure, Settings
from omni.program.device import DTYPES
from omni.program.program import Program
from omni.transport.info import Info
from scheduling.capture import Capture

DEFAULT_SHARD_BYTES = 64 << 20
_MAX_SHARD_ROWS = 512  # so that small rows are committed often too


class Observer:
    """Hears how a harvest goes. This one keeps it to itself."""

    def on_start(self, manifest: Manifest, remaining_bytes: int) -> None:
        pass

    def on_row(self, outcome: Sample | RowFailure) -> None:
        pass


def harvest(
    client: Client,
    corpus: Corpus,
    out: Path,
    settings: Settings,
    *,
    program: Program | str | None = None,
    shard_bytes: int = DEFAULT_SHARD_BYTES,
    observer: Observer | None = None,
) -> Manifest:
    """Write whatever `out` still lacks."""
    observer = observer or Observer()
    with reraising(ValueError, HarvestError):
        info = client.info().with_program(program)
    if info.encoder is not None:
        raise HarvestError(
            f"{info.model} is an encoder-decoder, and a harvest stores only one run of tokens for each row"
        )
    if isinstance(program, str) and not info.programs[program].applies_everywhere:
        raise HarvestError(f"--program: {program!r} has positions, which a harvest must read: give the program's file")
    recipe = replace(_recipe(settings, info, corpus), program_digest=info.digest_of(program))
    writer = format_named(recipe.format)(out, recipe, info)
    capture = writer.capture()
    trial = _try_request(client, capture, recipe, program)
    recipe = replace(recipe, weights_version=trial.weights_version, weights_id=trial.weights_id)
    if missing := [kind for kind in corpus.media if kind not in client.info().media]:
        raise HarvestError(f"--{missing[0]}-column: {recipe.model} reads no {missing[0]}")
    if recipe.media_options:
        client.tokenize([{"role": "user", "content": "?"}], media_options=recipe.media_options)  # refuses a bad one
    collector = Collector(client, recipe, capture, program)
    state_bytes = sum(map(writer.width_of, writer.stored_layers)) * np.dtype(DTYPES[recipe.dtype]).itemsize
    state_bytes *= 1 if recipe.gradient_of is None else 2
    with open_folder(out, recipe) as folder:
        if writer.keeps_columns:
            corpus.write_columns(out)
        start = folder.manifest.num_done
        num_states = (corpus.num_rows - start) * collector.mean_num_states(corpus.sample)
        observer.on_start(folder.manifest, round(num_states * state_bytes))
        for shard in _shards(collector.samples(corpus.rows(start)), shard_bytes, observer):
            writer.write(len(folder.manifest.shard_ends), shard)
            folder.commit(len(shard), [each for each in shard if isinstance(each, RowFailure)])
        if folder.manifest.num_done < corpus.num_rows:
            raise HarvestError(f"the input had {corpus.num_rows} rows, and was cut short during the harvest")
        if not folder.manifest.complete:
            writer.finish(len(folder.manifest.shard_ends))
            folder.mark_complete()
        return folder.manifest


def check_settings(settings: Settings) -> None:
    """What can be refused without a model."""
    format_named(settings.format).check(settings)
    if settings.temperature and not settings.max_tokens:
        raise HarvestError("--temperature applies to replies: give --max-tokens too")
    if settings.seed and not settings.temperature:
        raise HarvestError("--seed applies to sampling: give --temperature too")
    with reraising(ValueError, HarvestError):
        capture = Capture(0, settings.positions, pool=settings.pool, dtype=settings.dtype)
        capture.check()
        capture.check_order()


def _recipe(settings: Settings, info: Info, corpus: Corpus) -> Recipe:
    check_settings(settings)
    with reraising(ValueError, HarvestError):
        chosen = asdict(settings) | format_named(settings.format).defaults(settings, info)
        width = info.sites_of(Capture(chosen["layers"]))[0].width
    return Recipe(
        **chosen,
        model=info.model,
        revision=info.revision,
        config_id=info.config_id,
        model_dtype=info.dtype,
        quantization=info.quantization,
        int8_activations=info.arithmetic == "int8",
        num_layers=info.num_layers,
        hidden_size=width,
        num_rows=corpus.num_rows,
        input_digest=corpus.digest,
    )


def _try_request(client: Client, capture: Capture, recipe: Recipe, program: Program | str | None) -> Chunk:
    """Its chunk names the weights. Settings that the server refuses would fail every row, and spoil the folder."""
    if not isinstance(capture.positions, str):
        capture = replace(capture, positions=[0])  # a list such as [3, -1] ascends only in a longer prompt
    if isinstance(program, Program):
        program = replace(program, positions="all")  # this prompt may have none of its own
    options = {"max_tokens": recipe.max_tokens, "temperature": recipe.temperature}
    with client.stream([0], capture=capture, program=program, **options) as chunks:
        return next(chunks)


def _shards(
    outcomes: Iterable[Sample | RowFailure], shard_bytes: int, observer: Observer
) -> Iterator[list[Sample | RowFailure]]:
    """The cuts depend on the rows alone, so a resumed harvest has the same files as an undisturbed one."""
    shard: list[Sample | RowFailure] = []
    size = 0
    for outcome in outcomes:
        observer.on_row(outcome)
        shard.append(outcome)
        size += outcome.num_bytes if isinstance(outcome, Sample) else 0
        if size >= shard_bytes or len(shard) == _MAX_SHARD_ROWS:
            yield shard
            shard, size = [], 0
    if shard:
        yield shard
