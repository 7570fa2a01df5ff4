"""Changes to a request's rows, at a layer or any other site."""

import math
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Protocol, Self

import msgspec
import numpy as np

from scheduling.capture import ENDLESS, Layer, as_floats, as_plain, layer_index, select_positions
from scheduling.row_format import FeatureEncoder, Site

_MODES = ("add", "replace", "ablate")
_LARGEST = 1e38
MAX_CLAMPED_FEATURES = 4096


class _Captured(Protocol):
    @property
    def positions(self) -> np.ndarray: ...

    @property
    def hidden(self) -> Mapping[Layer, np.ndarray]: ...


class Clamp(msgspec.Struct):
    """Sets features of a sparse autoencoder to fixed values while a request runs. Pass it in the option `steer`.

    `features` names a loaded autoencoder, and `values` maps each feature's id to its value. The state at `layer` is
    moved along each feature's decoder direction.
    """

    layer: Layer
    features: str
    values: dict[int, float]
    positions: Sequence[int] | str = "all"

    def __post_init__(self) -> None:
        self.layer, self.positions = as_plain(self.layer), as_plain(self.positions)
        self.values = {as_plain(feature): as_plain(value) for feature, value in self.values.items()}


class Steer(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """An edit of a request's states at one layer or site. Pass it in the option `steer`.

    The mode "add" adds `scale * vector` to each state, and "replace" puts that in its place. "ablate" subtracts `scale`
    times the state's component along `vector`. `vector` is `[width]`, or has one row for each listed position. With
    `heads`, only the columns of those attention heads change.
    """

    layer: Layer
    vector: np.ndarray | None = None
    scale: float = 1.0
    positions: Sequence[int] | str = "all"
    mode: str = "add"
    heads: Sequence[int] | None = None
    # A `Clamp` arrives as a steer with these two in place of a vector.
    features: str | None = None
    values: dict[int, float] | None = None

    def __post_init__(self) -> None:
        self.vector = None if self.vector is None else as_floats(self.vector)
        plain = map(as_plain, (self.layer, self.scale, self.positions, self.heads))
        self.layer, self.scale, self.positions, self.heads = plain

    @classmethod
    def patch(cls, result: _Captured, layer: Layer, heads: Sequence[int] | None = None) -> Self:
        """A steer that writes the states that `result` captured at `layer` into another run, at the same positions."""
        if layer not in result.hidden:
            raise ValueError(f"layer {layer!r} is not in this result, which has {list(result.hidden)}")
        return cls(layer, result.hidden[layer], positions=as_plain(result.positions), mode="replace", heads=heads)

    def resolve(
        self,
        num_layers: int,
        hidden_size: int,
        prompt_length: int,
        media_positions: Sequence[int],
        num_positions: int = ENDLESS,
        *,
        assistant_positions: Sequence[int] | None = None,
        site: Site | None = None,
        features: FeatureEncoder | None = None,
    ) -> "ResolvedSteer":
        """`num_positions` is the most that the request can compute. Without a `site`, it is at a whole layer."""
        site = site or Site(layer_index(self.layer, num_layers), hidden_size, range(hidden_size))
        positions = select_positions(self.positions, prompt_length, media_positions, assistant_positions)
        listed = [] if isinstance(self.positions, str) else list(self.positions)
        vectors = self._vectors(site) if features is None else self._clamped_values(site, features)
        unreached = [each for each in listed if not -prompt_length <= each < num_positions]
        if unreached or not positions or positions[0] >= num_positions:
            raise ValueError(
                f"steer's positions {unreached[:8] or self.positions!r} are never reached: this request computes "
                f"positions 0 to {num_positions - 1}, of which {prompt_length} are its prompt and "
                f"{len(media_positions)} are media. Name others, or raise max_tokens"
            )
        if features is not None:
            return ResolvedSteer(site.name, "clamp", positions, vectors, 1, list(self.values or ()), features)
        if self.vector is not None and self.vector.ndim == 2:
            if len(positions) < len(listed):
                raise ValueError("steer lists a position twice, with a vector for each: list it once")
            vectors = vectors[np.argsort([each + prompt_length if each < 0 else each for each in listed])]
        if self.mode == "ablate":
            vectors = vectors / np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
        columns = site.columns if len(site.columns) < site.width else None
        return ResolvedSteer(site.name, self.mode, positions, vectors.astype(np.float32), self.scale, columns)

    def _vectors(self, site: Site) -> np.ndarray:
        """Rows as wide as the site, and zero outside the chosen heads."""
        if self.vector is None or self.values is not None:
            raise ValueError("a steer needs a vector; or, to be a clamp, features and values")
        if self.mode not in _MODES:
            raise ValueError(f"steer mode {self.mode!r} is unknown: use one of {_MODES}")
        counts: list[tuple[int, ...]] = [()] if isinstance(self.positions, str) else [(), (len(self.positions),)]
        shapes = [(*count, width) for width in dict.fromkeys((len(site.columns), site.width)) for count in counts]
        if self.vector.shape not in shapes:
            allowed = " or ".join(str(list(shape)) for shape in shapes)
            raise ValueError(f"steer vector has shape {list(self.vector.shape)}: it must be {allowed}")
        if not np.abs(self.vector).max(initial=0).item() * abs(self.scale) < _LARGEST:
            raise ValueError("steer vector or scale holds NaN or infinity")
        vectors = np.atleast_2d(self.vector)
        if self.heads is not None:
            if len(site.columns) == site.width and list(self.heads) != sorted(self.heads):
                raise ValueError("heads lists every head out of order, so the vector's order is unclear: leave it out")
            given, vectors = vectors, np.zeros((len(vectors), site.width), np.float32)
            vectors[:, site.columns] = given if given.shape[1] == len(site.columns) else given[:, site.columns]
        if self.mode == "ablate" and not vectors.any(axis=1).all():
            raise ValueError("steer vector is zero, which is no direction to ablate")
        return vectors

    def _clamped_values(self, site: Site, features: FeatureEncoder) -> np.ndarray:
        if self.vector is not None or (self.scale, self.mode, self.heads) != (1, "add", None):
            raise ValueError("a clamp takes features and values, and no vector, scale, mode or heads")
        if not features.has_decoder:
            raise ValueError(f"a clamp moves along a decoder, and the features {self.features!r} were loaded with none")
        if features.width != site.width:
            raise ValueError(f"{self.features!r} reads {features.width} columns, and {self.layer!r} has {site.width}")
        if not self.values or len(self.values) > MAX_CLAMPED_FEATURES:
            raise ValueError(f"a clamp's values must name 1 to {MAX_CLAMPED_FEATURES} features")
        for feature, value in self.values.items():
            if not 0 <= feature < features.num_features:
                raise ValueError(f"there is no feature {feature}: {self.features!r} has {features.num_features}")
            if not math.fabs(value) < _LARGEST:
                raise ValueError(f"the value of feature {feature} is NaN or infinity")
        return np.array([list(self.values.values())], np.float32)


class ResolvedSteer(msgspec.Struct, frozen=True):
    layer: Layer
    mode: str
    positions: Sequence[int]  # ascending
    vectors: np.ndarray  # one row for all positions, or one for each; at unit length for "ablate"; a clamp's values
    scale: float
    columns: Sequence[int] | None = None  # the heads' that it changes, or the features that it clamps
    features: FeatureEncoder | None = None

    def digest(self) -> bytes:
        features = self.features and self.features.digest
        settings = repr((self.layer, self.mode, self.positions, self.scale, self.columns, features)).encode()
        return blake2b(settings + self.vectors.tobytes(), person=b"steer").digest()
