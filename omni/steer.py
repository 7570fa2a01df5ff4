"""A change to a request's residual stream."""

from collections.abc import Sequence
from hashlib import blake2b

import msgspec
import numpy as np

from scheduling.capture import Layer, layer_index, select_positions

_MODES = ("add", "replace", "ablate")


class Steer(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Adds `scale * vector` to a layer, replaces the layer with it, or ablates the component along `vector`.

    `vector` is `[hidden]`, or one row for each listed position.
    """

    layer: Layer
    vector: np.ndarray
    scale: float = 1.0
    positions: Sequence[int] | str = "all"
    mode: str = "add"

    def __post_init__(self) -> None:
        self.vector = np.asarray(self.vector, dtype=np.float32)
        if isinstance(self.positions, range | np.ndarray):
            self.positions = np.asarray(self.positions).tolist()

    def resolve(
        self, num_layers: int, hidden_size: int, prompt_length: int, media_positions: Sequence[int]
    ) -> "ResolvedSteer":
        self._check(hidden_size)
        positions = select_positions(self.positions, prompt_length, media_positions)
        vectors = np.atleast_2d(self.vector)
        if self.vector.ndim == 2:
            listed = [int(each) + prompt_length if int(each) < 0 else int(each) for each in self.positions]
            if len(set(listed)) < len(listed):
                raise ValueError("steer lists a position twice, with a vector for each: list it once")
            vectors = vectors[np.argsort(listed)][len(listed) - len(positions) :]
        if self.mode == "ablate":
            vectors = vectors / np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
        layer = layer_index(self.layer, num_layers)
        return ResolvedSteer(layer, self.mode, positions, vectors.astype(np.float32), self.scale)

    def _check(self, hidden_size: int) -> None:
        if self.mode not in _MODES:
            raise ValueError(f"steer mode {self.mode!r} is unknown: use one of {_MODES}")
        shapes: list[tuple[int, ...]] = [(hidden_size,)]
        if not isinstance(self.positions, str):
            shapes.append((len(self.positions), hidden_size))
        if self.vector.shape not in shapes:
            allowed = " or ".join(str(list(shape)) for shape in shapes)
            raise ValueError(f"steer vector has shape {list(self.vector.shape)}: it must be {allowed}")
        if not np.abs(self.vector).max(initial=0).item() * abs(self.scale) < 1e38:
            raise ValueError("steer vector or scale holds NaN or infinity")
        if self.mode == "ablate" and not self.vector.any(axis=-1).all():
            raise ValueError("steer vector is zero, which is no direction to ablate")


class ResolvedSteer(msgspec.Struct, frozen=True):
    layer: int
    mode: str
    positions: Sequence[int]  # ascending
    vectors: np.ndarray  # one row for all positions, or one for each; at unit length for "ablate"
    scale: float

    def digest(self) -> bytes:
        settings = repr((self.layer, self.mode, self.positions, self.scale)).encode()
        return blake2b(settings + self.vectors.tobytes(), person=b"steer").digest()
