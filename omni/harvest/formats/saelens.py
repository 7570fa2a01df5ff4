"""What SAELens reads as cached activations: a saved data set whose rows all have `context_size` tokens."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from omni.harvest.errors import HarvestError, import_extra
from omni.harvest.files import save_tensors
from omni.harvest.formats import arrow
from omni.harvest.formats.interface import Format, Shard, samples_of
from omni.harvest.manifest import Settings
from omni.program.sites import hook_name
from omni.transport.info import Info
from scheduling.capture import FINAL

DEFAULT_CONTEXT_SIZE = 128


class SaeLens(Format):
    """Input rows are laid end to end and cut. What is left over from a shard waits in a file for the next."""

    options = ("context_size",)

    @classmethod
    def check(cls, settings: Settings) -> None:
        super().check(settings)
        import_extra("datasets", "--format saelens")
        if FINAL in (settings.layers or ()):
            raise HarvestError('--format saelens names layers as hooks on the residual stream, and "final" is not one')
        if settings.dtype == "bfloat16":
            raise HarvestError("--format saelens is Arrow, which has no bfloat16: use float32 or float16")

    @classmethod
    def defaults(cls, settings: Settings, info: Info) -> dict[str, Any]:
        own = {"dtype": settings.dtype or "float32", "context_size": settings.context_size or DEFAULT_CONTEXT_SIZE}
        return super().defaults(settings, info) | own

    def write(self, index: int, shard: Shard) -> None:
        recipe, samples = self.recipe, samples_of(shard)
        size = recipe.context_size or DEFAULT_CONTEXT_SIZE
        hooks = {hook_name(layer, recipe.num_layers): layer for layer in recipe.layers}
        left_over: dict[str, np.ndarray] = {
            hook: np.empty((0, self.width_of(layer)), recipe.dtype) for hook, layer in hooks.items()
        }
        left_over["token_ids"] = np.empty(0, np.int32)
        if index:
            left_over = safetensors.numpy.load_file(self._left_over_path(index - 1))
        parts = {hook: [each.result.hidden[layer] for each in samples] for hook, layer in hooks.items()}
        parts["token_ids"] = [np.array(each.token_ids, np.int32) for each in samples]
        columns = {name: np.concatenate([left_over[name], *arrays]) for name, arrays in parts.items()}
        cut = len(columns["token_ids"]) // size * size
        arrow.write_table(self.folder, index, _table({name: each[:cut] for name, each in columns.items()}, size))
        save_tensors(self._left_over_path(index), {name: each[cut:] for name, each in columns.items()})
        self._left_over_path(index - 2).unlink(missing_ok=True)  # the last is kept until this shard is committed

    def finish(self, num_shards: int) -> None:
        arrow.write_index(self.folder, num_shards, self.recipe)
        for index in (num_shards - 2, num_shards - 1):
            self._left_over_path(index).unlink(missing_ok=True)

    def _left_over_path(self, index: int) -> Path:
        return self.folder / f".left-over-{index}.safetensors"


def _table(columns: dict[str, np.ndarray], context_size: int) -> Any:
    import datasets
    import pyarrow

    def nest(values: Any, size: int) -> Any:
        return pyarrow.ListArray.from_arrays(np.arange(0, len(values) + 1, size, dtype=np.int32), values)

    features, arrays = {}, []
    for name, column in columns.items():
        values = pyarrow.array(column.ravel())
        if column.ndim == 1:
            features[name] = datasets.List(datasets.Value("int32"), length=context_size)
            arrays.append(pyarrow.FixedSizeListArray.from_arrays(values, context_size))
        else:
            features[name] = feature = datasets.Array2D((context_size, column.shape[1]), column.dtype.name)
            arrays.append(feature().wrap_array(nest(nest(values, column.shape[1]), context_size)))
    return pyarrow.Table.from_arrays(arrays, schema=datasets.Features(features).arrow_schema)
