"""What SpecForge's offline EAGLE-3 training reads: a file of `torch.save` for each row."""

import io

import numpy as np

from omni.harvest.files import atomic_file
from omni.harvest.formats.interface import Format, Shard, eagle_layers, samples_of
from omni.harvest.manifest import Recipe
from scheduling.capture import FINAL, Layer

_ROWS_PER_FOLDER = 2000


class SpecForge(Format):
    @staticmethod
    def default_layers(num_layers: int) -> list[Layer]:
        return eagle_layers(num_layers)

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
