"""The tensors in all the parts of a model, with a note of which have been taken, so that none is passed over."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import gguf
import numpy as np

from omni.gguf.metadata import Metadata
from omni.gguf.tensors import BLOCK_TYPES, FLOAT_TYPES, Location, read_tensor


class Contents:
    """Every method raises a `ValueError`, as a clause about the file."""

    def __init__(self, parts: Sequence[Path]) -> None:
        self._parts = parts
        self._locations: dict[str, Location] = {}
        self.metadata, *_ = [self._add_part(part) for part in range(len(parts))]  # only the first has the model's keys
        self._untaken = set(self._locations)
        if (count := self.metadata.get("split.tensors.count", len(self))) != len(self):
            raise ValueError(f"its parts have {len(self)} tensors, and not {count}: fetch them all from one place")

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def __len__(self) -> int:
        return len(self._locations)

    def take(self, name: str) -> Location:
        if name not in self:
            raise ValueError(f"it lacks the tensor {name}")
        if (kind := self._locations[name].kind) not in BLOCK_TYPES and kind not in FLOAT_TYPES:
            raise ValueError(f"it stores {name} as {kind}, and the types that load are {', '.join(BLOCK_TYPES)}")
        self._untaken.discard(name)
        return self._locations[name]

    def values(self, name: str) -> np.ndarray:
        """Of a tensor that stands for a setting."""
        return read_tensor(self._parts, self.take(name)).double().numpy()

    def cut(self, name: str, heights: Mapping[str, int]) -> None:
        """Gives names of their own to the runs of a tensor's rows."""
        whole, start = self.take(name), 0
        if whole.shape[0] != sum(heights.values()):
            raise ValueError(f"its {name} has {whole.shape[0]} rows, and its settings imply {sum(heights.values())}")
        for piece, height in heights.items():
            self._locations[piece], start = whole.rows(start, start + height), start + height

    def pass_over(self, pattern: str) -> None:
        """For tensors that shape no state."""
        self._untaken -= {name for name in self._untaken if re.fullmatch(pattern, name)}

    def check_all_taken(self, architecture: str) -> None:
        if self._untaken:
            raise ValueError(f"it has the tensor {min(self._untaken)}, which a {architecture} with its settings lacks")

    def _add_part(self, part: int) -> Metadata:
        name, reader = self._parts[part].name, gguf.GGUFReader(self._parts[part])
        if reader.endianess != gguf.GGUFEndian.LITTLE:
            raise ValueError("it is big-endian: convert it with `gguf-convert-endian FILE little`")
        metadata = Metadata.of(reader)
        own, count = metadata.get("split.no", 0), metadata.get("split.count", 0) or 1  # 0 once parts are merged
        if (own, count) != (part, len(self._parts)):
            raise ValueError(
                f"{name} is part {own + 1} of {count}, so its name must end in -{own + 1:05}-of-{count:05}.gguf"
            )
        for tensor in reader.tensors:
            if tensor.name in self:
                raise ValueError(f"two of its parts have the tensor {tensor.name}: fetch them all from one place")
            shape, kind = tensor.shape.tolist()[::-1], tensor.tensor_type.name
            self._locations[tensor.name] = Location(part, int(tensor.data_offset), int(tensor.n_bytes), kind, shape)
        return metadata
