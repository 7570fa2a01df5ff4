"""Changes to a request's rows, at a layer or any other site."""

from collections.abc import Mapping, Sequence
from typing import Protocol, Self

import msgspec
import numpy as np

from omni.program.sites import has_heads
from scheduling.capture import Layer, as_floats, as_plain

MODES = ("add", "replace", "ablate")


class _Captured(Protocol):
    @property
    def positions(self) -> np.ndarray: ...

    @property
    def hidden(self) -> Mapping[Layer, np.ndarray]: ...

    @property
    def heads(self) -> Sequence[int] | None: ...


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
        """A steer that writes the states that `result` captured at `layer` into another run, at the same positions.

        Each captured head goes back to the same head. `heads` chooses some of them.
        """
        if layer not in result.hidden:
            raise ValueError(f"layer {layer!r} is not in this result, which has {list(result.hidden)}")
        rows, chosen = result.hidden[layer], None if heads is None else sorted(heads)
        if result.heads is not None and has_heads(layer):
            captured = list(result.heads)
            chosen = sorted(captured) if chosen is None else chosen
            if missing := [head for head in chosen if head not in captured]:
                raise ValueError(
                    f"head {missing[0]} is not in this result, which has the heads {captured}: capture it, or use a "
                    'Steer with mode="replace" to put one head in the place of another'
                )
            by_head = np.split(rows, len(captured), axis=1)
            rows = np.hstack([by_head[captured.index(head)] for head in chosen])
        return cls(layer, rows, positions=as_plain(result.positions), mode="replace", heads=chosen)
