"""Serves a tiny random-weight model of every type of some kind in transformers, and compares the two."""

import logging
import multiprocessing
import os
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import typer

from benchmarks.reporting import outcomes, quiet_transformers
from omni import LaunchError
from omni.program.sites import ENCODER, KINDS
from tests.encoder_decoder_types import ENCODER_DECODER_TYPES, save_tiny_encoder_decoder, try_encoder_decoder_in_server
from tests.encoder_types import ENCODER_TYPES, save_tiny_classifier, try_encoder_in_server
from tests.media_types import KINDS as MEDIA_KINDS
from tests.media_types import MEDIA_TYPES, save_tiny_media_type, try_media_in_server
from tests.model_types import MODEL_TYPES, VARIANTS, save_tiny_type, try_in_server
from tests.same_bits import ways_that_differ
from tests.servers import serve_in_thread

SERVED = "tuned", "batched", "plain"
SITE_KINDS = (*KINDS, "routed_experts", "attention", "hook_embed", "hook_q", "hook_k", "hook_pre", "gradients")
SITE_KINDS += tuple(ENCODER + kind for kind in KINDS)


class Census(NamedTuple):
    types: list[str]
    build: Callable[[str, Path], object]
    try_in_server: Callable[[Path], Any]


CENSUSES = {
    "causal": Census([*MODEL_TYPES, *VARIANTS], save_tiny_type, try_in_server),
    "media": Census(MEDIA_TYPES, save_tiny_media_type, try_media_in_server),
    "encoder-decoders": Census(ENCODER_DECODER_TYPES, save_tiny_encoder_decoder, try_encoder_decoder_in_server),
    "encoders": Census(ENCODER_TYPES, save_tiny_classifier, try_encoder_in_server),
}


def try_type(root: Path, kind: str, compares_bits: bool, model_type: str) -> tuple[str, str]:
    """The outcome, and its cause. For a type that is served, the kinds of site that it offers, or of media."""
    quiet_transformers()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("omni.models").setLevel(logging.INFO)  # says why a type is not batched
    folder = root / kind / model_type.replace(":", "-")
    try:
        if not (folder / "tokenizer.json").exists():
            CENSUSES[kind].build(model_type, folder)
    except Exception as error:
        return "not built", repr(error)
    try:
        if compares_bits:
            return _same_bits(folder)
        trial = CENSUSES[kind].try_in_server(folder)
    except LaunchError as error:
        return "refused", str(error).partition("): ")[2]
    except Exception as error:
        return "WRONG" if isinstance(error, AssertionError) else "FAILED", repr(error)
    if kind == "media":
        outcome = "refused" if not trial.matched else "in part" if trial.refused else trial.implementation
        return outcome, " ".join([*trial.matched, *(f"(one {each})" for each in trial.lone), *trial.refused.values()])
    if kind != "encoders" and not (trial.preemptions and trial.cached_tokens):
        return "FAILED", f"too little was tried: {trial}"
    return trial.implementation, " ".join(each for each in SITE_KINDS if each in trial.site_kinds)


def _same_bits(folder: Path) -> tuple[str, str]:
    with serve_in_thread(model=str(folder), device="cpu") as client:
        implementation = client.info().implementation
    if implementation == "plain":
        return implementation, ""
    ways = ways_that_differ(folder)
    return "other bits" if ways else "the same bits", "; ".join(ways)


def main(
    types: Annotated[
        list[str] | None, typer.Argument(help="Types, or variants such as rwkv:8-blocks. Default: all.")
    ] = None,
    kind: Literal[tuple(CENSUSES)] = "causal",
    same_bits: Annotated[bool, typer.Option(help="Compare each with itself, run in other ways.")] = False,
    folder: Annotated[Path | None, typer.Option(help="Keeps the checkpoints for the next run.")] = None,
    workers: int = 2,
) -> None:
    types = types or CENSUSES[kind].types
    os.environ["OMP_NUM_THREADS"] = "1"
    found, offers = {}, Counter()
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(workers, context) as pool:
        results = pool.map(partial(try_type, folder or Path(scratch), kind, same_bits), types)
        for model_type, (outcome, cause) in zip(types, results, strict=True):
            print(f"{model_type}: {outcome} {' '.join(cause.split())[:400]}", flush=True)
            found[model_type] = outcome
            offers.update(cause.split() if outcome in SERVED and model_type not in VARIANTS else ())
    for heading, are_variants in ("types", False), ("variants", True):
        print(f"\n{outcomes(heading, (each for each in found.items() if (each[0] in VARIANTS) == are_variants))}")
    print(
        "Types that offer:", ", ".join(f"{each} {offers[each]}" for each in (*MEDIA_KINDS, *SITE_KINDS) if offers[each])
    )
    raise SystemExit(bool({"WRONG", "FAILED"} & {*found.values()}))
