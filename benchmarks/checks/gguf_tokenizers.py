"""Runs llama.cpp's own tokenizer tests on the tokenizers that are built from GGUF files."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import gguf
import typer

from benchmarks.peers.gguf_files import LLAMA_CPP
from omni.checkpoint import Checkpoint
from omni.gguf.metadata import Metadata
from omni.gguf.tokenizer import save_tokenizer
from omni.tokenizer.pretrained import PretrainedTokenizer

_SEPARATOR = "\n__ggml_vocab_test__\n"
_NOT_SERVED = {"bert-bge"}  # no architecture that loads from GGUF has a WordPiece tokenizer


def load_tokenizer(path: Path, folder: Path) -> PretrainedTokenizer:
    """As a server does. The file has no weights, so only its tokenizer's keys are read."""
    metadata = Metadata.of(gguf.GGUFReader(path))
    end_ids = save_tokenizer(metadata, folder)
    metadata.check_all_read("tokenizer")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return PretrainedTokenizer(Checkpoint(path.name, folder, {}, frozenset(end_ids), None, path))


def read_cases(path: Path) -> list[tuple[str, list[int]]]:
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(_SEPARATOR).split(_SEPARATOR)
    lines = Path(f"{path}.out").read_text().splitlines()
    return [(text, [int(each) for each in line.split()]) for text, line in zip(texts, lines, strict=True)]


def passes(name: str, path: Path) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        try:
            tokenizer = load_tokenizer(path, Path(folder))
        except ValueError as error:
            print(f"{name}: refused, as {error}")
            return name in _NOT_SERVED
    cases = read_cases(path)
    wrong_ids = [text for text, ids in cases if tokenizer.encode(text, add_special_tokens=False) != ids]
    wrong_texts = [text for text, ids in cases if tokenizer.decode(ids, skip_special_tokens=False) != text]
    print(f"{name}: of {len(cases)} texts, {len(wrong_ids)} have other ids, and {len(wrong_texts)} decode otherwise")
    for text in dict.fromkeys(wrong_ids + wrong_texts):
        print(f"    {text!r:.100}")
    return not (wrong_ids or wrong_texts)


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Such as llama-spm. Default: all that have texts.")] = None,
    source: Annotated[Path, typer.Option(help="llama.cpp's source, which `make test` fetches.")] = LLAMA_CPP / "source",
) -> None:
    listed = sorted(source.glob("models/ggml-vocab-*.gguf.inp"))
    paths = {each.name.removeprefix("ggml-vocab-").removesuffix(".gguf.inp"): each.with_suffix("") for each in listed}
    if not paths:
        raise typer.BadParameter(f"{source} has no models/ggml-vocab-*.gguf.inp")
    if unknown := set(names or ()) - paths.keys():
        raise typer.BadParameter(f"there is no vocabulary {', '.join(unknown)}: the names are {', '.join(paths)}")
    failed = [name for name in names or paths if not passes(name, paths[name])]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
