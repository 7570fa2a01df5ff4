"""The `omni` format, and its reader: safetensors shards, in which each tensor is its rows' values end to end."""

import operator
import os
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsIndex, overload

import numpy as np
from numpy.typing import DTypeLike
from safetensors import SafetensorError, safe_open

from omni.client.chunks import Result
from omni.errors import RequestError, reraising
from omni.harvest.errors import HarvestError
from omni.harvest.files import save_tensors
from omni.harvest.formats.interface import Format, Sample, Shard, captured_tensors
from omni.harvest.kept import read_columns
from omni.harvest.manifest import Recipe, read_failures, read_manifest
from omni.program.device import DTYPES
from scheduling.capture import Capture, Layer


class Shards(Format):
    options = ("positions", "pool", "gradient_of")
    keeps_columns = True

    @staticmethod
    def caution(recipe: Recipe) -> str | None:
        if recipe.gradient_of is None or recipe.dtype != "float16":
            return None
        return "float16 rounds small gradients to 0. --dtype bfloat16 keeps them, in the same room."

    @property
    def stored_layers(self) -> list[Layer]:
        return list(dict.fromkeys(self.recipe.layers))

    def capture(self) -> Capture:
        recipe = self.recipe
        return Capture(
            self.stored_layers, recipe.positions, pool=recipe.pool, dtype=recipe.dtype, gradient_of=recipe.gradient_of
        )

    def write(self, index: int, shard: Shard) -> None:
        dtype = DTYPES[self.recipe.dtype]
        no_states = {layer: np.empty((0, self.width_of(layer)), dtype) for layer in self.stored_layers}
        no_gradients = {} if self.recipe.gradient_of is None else no_states
        blank = Sample(0, Result(hidden=no_states, gradients=no_gradients), np.empty(0, bool))
        rows = [_fields(each if isinstance(each, Sample) else blank) for each in shard]
        tensors = {}
        for name in rows[0]:
            if name == "reasoning" and not any(len(row[name]) for row in rows):
                continue
            tensors[name] = np.concatenate([row[name] for row in rows])
            tensors[f"{name}.offsets"] = np.cumsum([0, *(len(row[name]) for row in rows)])
        save_tensors(_shard_path(self.folder, index), tensors)


def _shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:05d}.safetensors"


def _read_row(path: Path, index: int, recipe: Recipe) -> Result:
    stored_as = DTYPES[recipe.dtype]  # first: safetensors asks numpy for "bfloat16", which it knows only after this
    with safe_open(path, framework="numpy") as shard:

        def field(name: str, if_empty: DTypeLike = np.int64) -> np.ndarray:
            start, end = shard.get_tensor(f"{name}.offsets")[index : index + 2].tolist()
            tensor = shard.get_slice(name)
            return tensor[start:end] if start < end else np.empty((0, *tensor.get_shape()[1:]), if_empty)

        def by_layer(kind: str) -> dict[Layer, np.ndarray]:
            stored = {layer: field(f"{kind}.{layer}", stored_as) for layer in recipe.layers}
            return {layer: rows.astype(np.float32, copy=False) for layer, rows in stored.items()}

        return Result(
            prompt_token_ids=field("prompt_token_ids").tolist(),
            token_ids=field("token_ids").tolist(),
            text=bytes(field("text")).decode(),
            reasoning=bytes(field("reasoning")).decode() if "reasoning" in shard.keys() else "",  # noqa: SIM118
            finish_reason=bytes(field("finish_reason")).decode(),
            positions=field("positions"),
            hidden=by_layer("hidden"),
            gradients={} if recipe.gradient_of is None else by_layer("gradients"),
            data={"loss_mask": field("loss_mask")},
            metadata={},
        )


def _fields(sample: Sample) -> dict[str, np.ndarray]:
    result = sample.result
    return captured_tensors(result) | {
        "positions": result.positions,
        "prompt_token_ids": np.array(result.prompt_token_ids or (), np.int64),
        "token_ids": np.array(result.token_ids, np.int64),
        "loss_mask": sample.loss_mask,
        "text": np.frombuffer(result.text.encode(), np.uint8),
        "reasoning": np.frombuffer(result.reasoning.encode(), np.uint8),
        "finish_reason": np.frombuffer((result.finish_reason or "").encode(), np.uint8),
    }


class States(Sequence[Result]):
    """Item i is input row `rows[i]`, read from disk when asked for. It holds no open file, so workers may share it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.manifest = read_manifest(folder)
        if self.manifest.format != "omni":
            raise HarvestError(f"{folder} is in the format {self.manifest.format}: load_states reads only omni")
        self.rows: Sequence[int] = range(self.manifest.num_rows)

    @cached_property
    def failures(self) -> dict[int, str]:
        """The reason for each input row that failed."""
        return read_failures(self._folder, self.manifest)

    @cached_property
    def columns(self) -> dict[str, list[Any]]:
        """Each of the input's other columns, with a value for each item. An empty cell is None."""
        return {name: [cells[row] for row in self.rows] for name, cells in read_columns(self._folder).items()}

    def skip_failed(self) -> "States":
        """A view without the rows that failed."""
        view = States(self._folder)
        view.manifest, view.rows = self.manifest, [row for row in self.rows if row not in self.failures]
        return view

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: SupportsIndex) -> Result: ...

    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...

    def __getitem__(self, index: SupportsIndex | slice) -> Result | list[Result]:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"row {index} is out of range: the harvest has {len(self)} rows")
        row, manifest = self.rows[operator.index(index)], self.manifest
        if row >= manifest.num_done:
            raise HarvestError(f"row {row} isn't harvested yet, only {manifest.num_done} are: run `omni harvest` again")
        if row in self.failures:
            raise RequestError(f"row {row} failed: {self.failures[row]}")
        shard = bisect_right(manifest.shard_ends, row)
        path = _shard_path(self._folder, shard)
        first_row = manifest.shard_ends[shard - 1] if shard else 0
        with reraising((OSError, SafetensorError), HarvestError, f"can't read row {row} from {path}"):
            return _read_row(path, row - first_row, manifest)


def load_states(folder: str | os.PathLike[str]) -> States:
    """What `omni harvest` wrote there, as a lazy sequence of `Result`. An item raises if its row failed."""
    return States(Path(folder))
