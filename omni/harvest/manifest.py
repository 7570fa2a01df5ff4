"""A harvest's settings, and how far it has come."""

from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec.structs import asdict

from omni.errors import reraising
from omni.harvest.errors import HarvestError
from scheduling.capture import Layer

VERSION = 1
GRADIENTS_VERSION = 2  # only of a folder that has them: a release that reads version 1 would resume it without
MANIFEST = "manifest.json"
FAILURES = "failures.jsonl"


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """What the user chooses. Where one is None, the format and the model decide."""

    format: str = "omni"
    layers: list[Layer] | None = None
    positions: list[int] | str = "all"
    pool: str | None = None
    gradient_of: str | None = None
    dtype: str | None = None
    max_length: int | None = None
    max_tokens: int = 0
    temperature: float = 0.0
    seed: int = 0
    context_size: int | None = None
    media_options: dict[str, Any] = {}


class Recipe(Settings, frozen=True, kw_only=True):
    """Everything that shapes the output. A folder resumes only under the same recipe."""

    layers: list[Layer]
    dtype: str
    model: str
    revision: str | None
    model_dtype: str
    quantization: str | None = None
    int8_activations: bool = False
    weights_version: int = 0
    weights_id: str | None = None  # these two are None in a folder from before they were recorded
    config_id: str | None = None
    program_digest: str | None = None
    num_layers: int
    hidden_size: int  # the width of the first of `layers`
    num_rows: int
    input_digest: str


class Manifest(Recipe, frozen=True, kw_only=True):
    """Replacing this file commits a shard: whatever it doesn't count is written again on resuming."""

    version: int = VERSION
    complete: bool = False
    num_failed: int = 0
    failures_bytes: int = 0
    shard_ends: list[int] = []  # shard i has the rows from the end of shard i - 1 up to this one

    @classmethod
    def begun(cls, recipe: Recipe) -> Self:
        return cls(**asdict(recipe), version=VERSION if recipe.gradient_of is None else GRADIENTS_VERSION)

    @property
    def num_done(self) -> int:
        return self.shard_ends[-1] if self.shard_ends else 0


class RowFailure(msgspec.Struct, frozen=True):
    row: int
    reason: str


class _Versioned(msgspec.Struct):
    version: int


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    with reraising((OSError, msgspec.DecodeError), HarvestError, f"{folder} is not a folder that `omni harvest` wrote"):
        contents = path.read_bytes()
        if (version := msgspec.json.decode(contents, type=_Versioned).version) not in (VERSION, GRADIENTS_VERSION):
            known = f"versions {VERSION} and {GRADIENTS_VERSION}"
            raise HarvestError(f"{path} has format version {version}, and this omni-serve reads {known}")
        return msgspec.json.decode(contents, type=Manifest)


def read_failures(folder: Path, manifest: Manifest) -> dict[int, str]:
    if not manifest.num_failed:
        return {}
    committed = (folder / FAILURES).read_bytes()[: manifest.failures_bytes]
    return {each.row: each.reason for each in msgspec.json.Decoder(RowFailure).decode_lines(committed)}
