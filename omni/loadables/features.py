"""A sparse autoencoder or a transcoder, as the arrays that a server needs."""

import os
from pathlib import Path
from typing import Self

import msgspec
import numpy as np

from omni.errors import reraising
from omni.loadables.pretrained import SAELENS_WEIGHTS, read_pretrained
from scheduling.capture import Layer, as_floats, as_plain

_ARRAYS = ("encoder", "bias", "threshold", "decoder", "decoder_bias", "skip")


class Features(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A sparse autoencoder or a transcoder, to give to `Client.load`.

    With `a = rows @ encoder + bias`, a feature is `a` where that exceeds `threshold` and is among the `top_k` largest.
    Elsewhere it is 0. `encoder` is `[width, n]`, and `threshold` is a number or `[n]`. With a `site`, a request that
    uses it anywhere else is refused, and `head` narrows that to one attention head.

    The output is `features @ decoder + decoder_bias + rows @ skip`, where `decoder` is `[n, output width]` and `skip`
    is `[width, output width]`. A `Clamp` needs the decoder. A transcoder's output stands for the rows at its
    `output_site`. An autoencoder has no `output_site`, and its output stands for the rows that it read.

    With `rms_eps`, each row is first divided by `sqrt(mean(row**2) + rms_eps)`, as by an RMS norm with no weight.
    """

    encoder: np.ndarray
    bias: np.ndarray | None = None
    threshold: np.ndarray | None = None
    top_k: int | None = None
    decoder: np.ndarray | None = None
    decoder_bias: np.ndarray | None = None
    site: Layer | None = None
    head: int | None = None
    output_site: Layer | None = None
    skip: np.ndarray | None = None
    rms_eps: float | None = None

    def __post_init__(self) -> None:
        self.top_k, self.site, self.head = map(as_plain, (self.top_k, self.site, self.head))
        self.output_site = as_plain(self.output_site)
        for name in _ARRAYS:
            if (values := getattr(self, name)) is not None:
                setattr(self, name, as_floats(values))

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | os.PathLike[str],
        subfolder: str | None = None,
        site: Layer | None = None,
        *,
        output_site: Layer | None = None,
    ) -> Self:
        """Read an autoencoder or a transcoder of SAELens, Gemma Scope or sparsify. Raises `ValueError` if it can't.

        `name_or_path` is a folder, a file, or a hub name such as `"owner/name"`, which may go on with a path inside the
        repository. `subfolder` is added to it. The format is told from the files, and any input scaling and bias are
        folded into the weights. The sites are those that the files name, unless `site` or `output_site` gives another.
        """
        where = os.fspath(name_or_path) + (f"/{subfolder}" if subfolder else "")
        with reraising(ValueError, ValueError, f"can't read the features in {where}"):
            arguments, is_transcoder = read_pretrained(name_or_path, subfolder)
            if site is not None:
                arguments |= {"site": site, "head": None}
            if output_site is not None:
                arguments["output_site"] = output_site
            features = cls(**arguments)
            if is_transcoder and features.output_site is None:  # it would pass for an autoencoder
                raise ValueError(
                    "it is a transcoder, and neither its config nor its path names the site that it writes: "
                    "give Features.from_pretrained an output_site"
                )
            features.check()
        return features

    @classmethod
    def from_saelens(cls, folder: str | os.PathLike[str], site: Layer | None = None) -> Self:
        """`from_pretrained`, for only a folder on disk that SAELens saved."""
        return cls.from_pretrained(Path(folder, SAELENS_WEIGHTS), site=site)

    def check(self) -> None:
        if self.encoder.ndim != 2 or not self.encoder.size:
            raise ValueError(f"encoder has shape {list(self.encoder.shape)}: it must be [width, features]")
        width, count = self.encoder.shape
        output_width = width
        if self.output_site is not None and self.decoder is not None and self.decoder.ndim == 2 and self.decoder.size:
            output_width = self.decoder.shape[1]
        shapes = (width, count), (count,), (count,), (count, output_width), (output_width,), (width, output_width)
        for name, shape in zip(_ARRAYS, shapes, strict=True):
            if (array := getattr(self, name)) is None:
                continue
            if array.shape != shape and (array.ndim or name != "threshold"):
                raise ValueError(f"{name} has shape {list(array.shape)}: beside this encoder it is {list(shape)}")
            if not np.isfinite(array).all():
                raise ValueError(f"{name} holds NaN or infinity")
        if self.rms_eps is not None and not 0 < self.rms_eps < 1:
            raise ValueError(f"rms_eps is {self.rms_eps}: it must be between 0 and 1")
        if self.skip is not None and self.decoder is None:
            raise ValueError("skip is added to the decoder's output, and there is no decoder")
        if self.top_k is not None and not 1 <= self.top_k <= count:
            raise ValueError(f"top_k is {self.top_k}: it must be from 1 to the {count} features")
