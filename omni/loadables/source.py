"""What the readers of autoencoders share: where their files come from, and what they give back."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np

from omni.errors import reraising


class Source(Protocol):
    """One folder, on disk or on the hub."""

    @property
    def location(self) -> str:
        """Its whole path, with forward slashes. Some formats name their site only here."""

    def find(self, name: str) -> Path | None:
        """A file by its path from this folder, fetched if need be. None if there is no such file."""

    def which_of(self, names: Collection[str]) -> list[str]:
        """Those of the files that it has. A source that must download them stops at the first."""

    def listing(self) -> list[str]:
        """The names of its files and folders, for an error's message."""


class Folder:
    def __init__(self, path: Path) -> None:
        # Links aren't followed, since the hub's cache links each file to a blob that has no telling name.
        self._path = Path(os.path.abspath(path))  # noqa: PTH100
        self.location = self._path.as_posix()

    def find(self, name: str) -> Path | None:
        path = Path(os.path.normpath(self._path / name))
        return path if path.is_file() else None

    def which_of(self, names: Collection[str]) -> list[str]:
        return [name for name in names if self.find(name)]

    def listing(self) -> list[str]:
        return sorted(path.name for path in self._path.iterdir())


class Reading(NamedTuple):
    arguments: dict[str, Any]  # of a `Features`
    is_transcoder: bool  # which the files may show without naming its `output_site`


def read_json(source: Source, name: str) -> dict[str, Any] | None:
    if (path := source.find(name)) is None:
        return None
    with reraising(ValueError, ValueError, f"{name} isn't a JSON object"):
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any])


def check_keys(config: Mapping[str, Any], known: Collection[str]) -> None:
    if unknown := [key for key in config if key not in known]:
        raise ValueError(f"its config sets {', '.join(unknown)}, which isn't followed here")


def check_tensors(weights: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """The weights must be exactly these. Folding would broadcast some wrong shapes, so they are checked first."""
    if unknown := sorted(weights.keys() - shapes.keys()):
        raise ValueError(f"it has the tensor {', '.join(unknown)}, beside the expected {', '.join(shapes)}")
    for name, shape in shapes.items():
        if name not in weights:
            raise ValueError(f"its weights have no {name!r}")
        if weights[name].shape != shape:
            raise ValueError(f"{name} has shape {list(weights[name].shape)}, and must have {list(shape)}")


def matrix_shape(weights: Mapping[str, np.ndarray], name: str) -> tuple[int, int]:
    if name not in weights:
        raise ValueError(f"its weights have no {name!r}")
    if weights[name].ndim != 2:
        raise ValueError(f"{name} has shape {list(weights[name].shape)}, and must be a matrix")
    return weights[name].shape
