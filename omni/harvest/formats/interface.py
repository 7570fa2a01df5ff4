"""What a format is given, and what it decides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from omni.client.chunks import Result
from omni.harvest.errors import HarvestError
from omni.harvest.manifest import Recipe, RowFailure, Settings
from omni.transport.info import Info
from scheduling.capture import Capture, Layer

_OPTIONAL_SETTINGS = ("positions", "pool", "gradient_of", "context_size")


class Sample(NamedTuple):
    row: int
    result: Result
    loss_mask: np.ndarray  # one for each of `token_ids`

    @property
    def token_ids(self) -> list[int]:
        """The prompt, then the reply."""
        return [*(self.result.prompt_token_ids or ()), *self.result.token_ids]

    @property
    def num_bytes(self) -> int:
        return sum(rows.nbytes for rows in captured_tensors(self.result).values())


Shard = Sequence[Sample | RowFailure]


class Format(ABC):
    """After a kill, the last `write` or `finish` is made again, and must then leave the same files."""

    options: tuple[str, ...] = ()  # which of `_OPTIONAL_SETTINGS` it can honour
    keeps_columns = False

    def __init__(self, folder: Path, recipe: Recipe, info: Info) -> None:
        self.folder = folder
        self.recipe = recipe
        self._info = info

    def width_of(self, layer: Layer) -> int:
        return self._info.site(layer).width

    @classmethod
    def check(cls, settings: Settings) -> None:
        for name in _OPTIONAL_SETTINGS:
            if name not in cls.options and getattr(settings, name) != getattr(Settings(), name):
                raise HarvestError(f"--{name.replace('_', '-')} doesn't apply to --format {settings.format}")
        if not (settings.layers or cls.default_layers(0)):
            raise HarvestError(f"--format {settings.format} needs --layers, such as --layers 2,15,27")

    @classmethod
    def defaults(cls, settings: Settings, info: Info) -> dict[str, Any]:
        """The settings that may have been left open, filled in."""
        layers = settings.layers or cls.default_layers(info.num_layers)
        every_layer = list(range(info.num_layers + 1))
        return {"layers": every_layer if layers == ["all"] else layers, "dtype": settings.dtype or info.dtype}

    @staticmethod
    def default_layers(num_layers: int) -> list[Layer]:
        return []

    @staticmethod
    def caution(recipe: Recipe) -> str | None:
        """Something that is allowed, and likely a mistake."""
        return None

    @property
    def stored_layers(self) -> list[Layer]:
        return self.recipe.layers

    def capture(self) -> Capture:
        """Trainers want a state for every token, a reply's last one too."""
        layers = list(dict.fromkeys(self.stored_layers))
        return Capture(layers, include_last=self.recipe.max_tokens > 0, dtype=self.recipe.dtype)

    @abstractmethod
    def write(self, index: int, shard: Shard) -> None: ...

    def finish(self, num_shards: int) -> None:  # noqa: B027 (most formats have nothing to add)
        pass


def captured_tensors(result: Result) -> dict[str, np.ndarray]:
    """Its states and their gradients, by the names that they have in a file."""
    kinds = {"hidden": result.hidden, "gradients": result.gradients}
    return {f"{kind}.{layer}": rows for kind, arrays in kinds.items() for layer, rows in arrays.items()}


def samples_of(shard: Shard) -> list[Sample]:
    return [each for each in shard if isinstance(each, Sample)]
