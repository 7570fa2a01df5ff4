"""What the trainers of EAGLE-3 draft models read: speculators and SpecForge."""

import asyncio
import io
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from omni.client.chunks import Chunk
from omni.errors import LaunchError, ServerError
from omni.harvest.errors import HarvestError, import_extra
from omni.harvest.files import atomic_file, save_tensors
from omni.harvest.formats import arrow
from omni.harvest.formats.interface import Format, Sample, Shard, samples_of
from omni.harvest.manifest import Recipe, Settings
from omni.program.sites import hook_name
from omni.transport.info import Info
from scheduling.capture import FINAL, Capture, Layer

_DATA_FOLDER = "data"
_ROWS_PER_FOLDER = 2000


def eagle_layers(num_layers: int) -> list[Layer]:
    """The low, middle and high layer that an EAGLE-3 draft model reads."""
    return [2, num_layers // 2, num_layers - 3]


class Speculators(Format):
    """A file of states for each row, and a data set of tokens and loss masks."""

    @classmethod
    def check(cls, settings: Settings) -> None:
        super().check(settings)
        import_extra("pyarrow", "--format speculators")

    @classmethod
    def defaults(cls, settings: Settings, info: Info) -> dict[str, Any]:
        chosen = super().defaults(settings, info)
        if len({info.site(layer).width for layer in chosen["layers"]}) > 1:
            raise HarvestError("--format speculators stacks its layers, so they must have one width")
        return chosen

    @staticmethod
    def default_layers(num_layers: int) -> list[Layer]:
        return [*eagle_layers(num_layers), num_layers]

    @staticmethod
    def caution(recipe: Recipe) -> str | None:
        if hook_name(recipe.layers[-1], recipe.num_layers) == hook_name(-1, recipe.num_layers):
            return None
        return f"The trainer takes the last of --layers for the model's output, which is layer {recipe.num_layers}."

    def write(self, index: int, shard: Shard) -> None:
        import pyarrow

        for sample in samples_of(shard):
            tensors = _row_tensors(sample.token_ids, sample.result, self.recipe.layers)
            save_tensors(self.folder / f"hs_{sample.row}.safetensors", tensors)
        # The trainer pairs files with rows by number, so a failed row keeps its place, with no tokens.
        token_ids = [each.token_ids if isinstance(each, Sample) else [] for each in shard]
        masks = [each.loss_mask if isinstance(each, Sample) else np.empty(0, bool) for each in shard]
        columns = {
            "input_ids": pyarrow.array(token_ids, pyarrow.list_(pyarrow.int64())),
            "loss_mask": pyarrow.array(masks, pyarrow.list_(pyarrow.bool_())),
            "seq_len": pyarrow.array(map(len, token_ids), pyarrow.int64()),
        }
        arrow.write_table(self.folder / _DATA_FOLDER, index, pyarrow.table(columns))

    def finish(self, num_shards: int) -> None:
        arrow.write_index(self.folder / _DATA_FOLDER, num_shards, self.recipe, "torch")


def _row_tensors(token_ids: list[int], result: Chunk, layers: Sequence[Layer]) -> dict[str, np.ndarray]:
    stacked = np.stack([result.hidden[layer] for layer in layers], axis=1)
    return {"hidden_states": stacked, "token_ids": np.array(token_ids, np.int64)}


class StatesFolder:
    """The online mode of speculators: a file for each completion, which the trainer reads and deletes."""

    def __init__(self, folder: str, info: Info, layers: Sequence[Layer] = ()) -> None:
        if info.encoder is not None:
            raise LaunchError(f"--states-dir is for training EAGLE-3 drafts, and {info.model} is an encoder-decoder")
        self._folder = Path(folder).expanduser().absolute()  # the trainer has a working folder of its own
        self._layers = list(layers) or Speculators.default_layers(info.num_layers)
        self.capture = Capture(list(dict.fromkeys(self._layers)), "prompt", dtype=info.dtype)
        try:
            if len({site.width for site in info.sites_of(self.capture)}) > 1:
                raise ValueError("the trainer reads them stacked, so they must have one width")
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except ValueError as error:
            raise LaunchError(f"--states-layers: {error}") from None
        except OSError as error:
            raise LaunchError(f"can't write to --states-dir {folder}: {error.strerror}") from None

    async def save(self, result: Chunk) -> dict[str, str]:
        """Returns the response's `kv_transfer_params`, once the file is whole."""
        path = self._folder / f"{uuid.uuid4().hex}.safetensors"

        def write() -> None:
            save_tensors(path, _row_tensors(result.prompt_token_ids or [], result, self._layers), durable=False)

        try:
            await asyncio.to_thread(write)
        except OSError as error:
            raise ServerError(f"can't write to --states-dir: {error.strerror}") from None
        return {"hidden_states_path": str(path)}


class SpecForge(Format):
    """For its offline training: a file of `torch.save` for each row."""

    default_layers = staticmethod(eagle_layers)

    @staticmethod
    def caution(recipe: Recipe) -> str | None:
        return None if len(recipe.layers) == 3 else f"EAGLE-3 reads three layers, and these are {len(recipe.layers)}."

    @property
    def stored_layers(self) -> list[Layer]:
        return [*self.recipe.layers, FINAL]  # the trainer applies the LM head to it, with no norm

    def write(self, index: int, shard: Shard) -> None:
        import torch

        def batch_of_one(states: np.ndarray) -> torch.Tensor:
            # By way of bytes, since torch doesn't know numpy's bfloat16.
            return torch.tensor(states.view(np.uint8)).view(getattr(torch, self.recipe.dtype))[None]

        for sample in samples_of(shard):
            hidden = sample.result.hidden
            tensors = {
                "input_ids": torch.tensor(sample.token_ids),
                "loss_mask": torch.tensor(sample.loss_mask, dtype=torch.long),
                "aux_hidden_state": batch_of_one(np.hstack([hidden[layer] for layer in self.recipe.layers])),
                "hidden_state": batch_of_one(hidden[FINAL]),
            }
            contents = io.BytesIO()  # torch would report a full disk as a fault of its zip writer
            torch.save(tensors, contents)
            first = sample.row - sample.row % _ROWS_PER_FOLDER
            group = self.folder / f"rows_{first}-{first + _ROWS_PER_FOLDER}"
            group.mkdir(exist_ok=True)
            with atomic_file(group / f"data_{sample.row}.ckpt") as file:
                file.write(contents.getbuffer())
