"""Serves a tiny random-weight model of every type of some kind in transformers, and compares the two."""

import argparse
import logging
import multiprocessing
import os
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import transformers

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
    about: str
    types: list[str]
    build: Callable[[str, Path], object]
    try_in_server: Callable[[Path], Any]


CENSUSES = {
    "causal": Census("write text", [*MODEL_TYPES, *VARIANTS], save_tiny_type, try_in_server),
    "media": Census("read images, video or audio", MEDIA_TYPES, save_tiny_media_type, try_media_in_server),
    "encoder-decoders": Census(
        "turn one text into another", ENCODER_DECODER_TYPES, save_tiny_encoder_decoder, try_encoder_decoder_in_server
    ),
    "encoders": Census("read a text whole, as classifiers", ENCODER_TYPES, save_tiny_classifier, try_encoder_in_server),
}


def try_type(root: Path, kind: str, compares_bits: bool, model_type: str) -> tuple[str, str]:
    """The outcome, and its cause. For a type that is served, the kinds of site that it offers, or of media."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="types, or variants such as rwkv:8-blocks. Default: all")
    parser.set_defaults(kind="causal")
    for kind, (about, *_) in CENSUSES.items():
        parser.add_argument(f"--{kind}", dest="kind", action="store_const", const=kind, help=f"the types that {about}")
    parser.add_argument("--same-bits", action="store_true", help="compare each with itself, run in other ways")
    parser.add_argument("--folder", type=Path, help="keeps the checkpoints for the next run")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    types = arguments.types or CENSUSES[arguments.kind].types
    os.environ["OMP_NUM_THREADS"] = "1"
    outcomes, offers = defaultdict(list), Counter()
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(arguments.workers, context) as pool:
        results = pool.map(
            partial(try_type, arguments.folder or Path(scratch), arguments.kind, arguments.same_bits), types
        )
        for model_type, (outcome, cause) in zip(types, results, strict=True):
            print(f"{model_type}: {outcome} {' '.join(cause.split())[:400]}", flush=True)
            outcomes[outcome].append(model_type)
            offers.update(cause.split() if outcome in SERVED and model_type not in VARIANTS else ())
    for heading, are_variants in ("types", False), ("variants", True):
        print(f"\n| outcome | count | {heading} |\n| --- | --- | --- |")
        for outcome in dict.fromkeys((*SERVED, *outcomes)):
            if names := [name for name in outcomes[outcome] if (name in VARIANTS) == are_variants]:
                print(f"| {outcome} | {len(names)} | {', '.join(names)} |")
    print(
        "\nTypes that offer: "
        + ", ".join(f"{kind} {offers[kind]}" for kind in (*MEDIA_KINDS, *SITE_KINDS) if offers[kind])
    )
    raise SystemExit(bool(outcomes["WRONG"] or outcomes["FAILED"]))


if __name__ == "__main__":
    main()
