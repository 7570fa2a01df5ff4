"""A sparse autoencoder, as the arrays that a server needs."""

import os
from pathlib import Path
from typing import Self

import msgspec
import numpy as np

from omni.loadables.saelens import read_saelens
from scheduling.capture import Layer, as_floats, as_plain

_ARRAYS = ("encoder", "bias", "threshold", "decoder", "decoder_bias")


class Features(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A sparse autoencoder, to give to `Client.load`.

    With `a = rows @ encoder + bias`, a feature is `a` where that exceeds `threshold` and is among the `top_k` largest.
    Elsewhere it is 0. `encoder` is `[width, n]`, `decoder` is `[n, width]`, and `threshold` is a number or `[n]`. A
    `Clamp` needs the decoder. With a `site`, a request that uses it anywhere else is refused, and `head` narrows that
    to one attention head.
    """

    encoder: np.ndarray
    bias: np.ndarray | None = None
    threshold: np.ndarray | None = None
    top_k: int | None = None
    decoder: np.ndarray | None = None
    decoder_bias: np.ndarray | None = None
    site: Layer | None = None
    head: int | None = None

    def __post_init__(self) -> None:
        self.top_k, self.site, self.head = map(as_plain, (self.top_k, self.site, self.head))
        for name in _ARRAYS:
            if (values := getattr(self, name)) is not None:
                setattr(self, name, as_floats(values))

    @classmethod
    def from_saelens(cls, folder: str | os.PathLike[str], site: Layer | None = None) -> Self:
        """Read an autoencoder from a folder that SAELens saved. Raises `ValueError` if it can't be served.

        The autoencoder's input scaling and bias are folded into its weights. Its site is the one that its config names,
        unless `site` gives another.
        """
        arguments = read_saelens(Path(folder).expanduser())
        features = cls(**arguments if site is None else arguments | {"site": site, "head": None})
        features.check()
        return features

    def check(self) -> None:
        if self.encoder.ndim != 2 or not self.encoder.size:
            raise ValueError(f"encoder has shape {list(self.encoder.shape)}: it must be [width, features]")
        width, count = self.encoder.shape
        shapes = (width, count), (count,), (count,), (count, width), (width,)
        for name, shape in zip(_ARRAYS, shapes, strict=True):
            if (array := getattr(self, name)) is None:
                continue
            if array.shape != shape and (array.ndim or name != "threshold"):
                raise ValueError(f"{name} has shape {list(array.shape)}: beside this encoder it is {list(shape)}")
            if not np.isfinite(array).all():
                raise ValueError(f"{name} holds NaN or infinity")
        if self.top_k is not None and not 1 <= self.top_k <= count:
            raise ValueError(f"top_k is {self.top_k}: it must be from 1 to the {count} features")
