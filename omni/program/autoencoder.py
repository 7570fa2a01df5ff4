"""A loaded sparse autoencoder, as constants and the operations that encode with them."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from omni.program.model_sites import ModelSites, Selection
from omni.program.numpy_functions import run_or_trace
from omni.program.operations import ArgSort, Constant, KeepAt
from omni.program.sites import Site, split_site
from omni.program.traced import Traced
from scheduling.capture import Layer

if TYPE_CHECKING:
    from omni.loadables.features import Features

# SAELens names a site of a model from transformers by a module's path.
_MODULE_PATH = re.compile(r"(?:\w+\.)*(?:layers|h)\.([0-9]{1,9})(|\.mlp|\.self_attn|\.attn)")
_MODULE_KINDS = {"": "resid_post", ".mlp": "mlp_out", ".self_attn": "attn_out", ".attn": "attn_out"}
_MAX_SLICED = 32  # features of a clamp whose columns it copies. With more, it shares the whole matrices


def normalized(rows: Any, rms_eps: float | None) -> Any:
    return rows if rms_eps is None else rows / np.sqrt((rows**2).mean(-1, keepdims=True) + rms_eps)


def activations(before: Any, threshold: Any, top_k: int | None) -> Any:
    """The features, from what the encoder and its bias give."""
    features = np.where(before > threshold, before, 0)
    return features if top_k is None else run_or_trace(KeepAt, features, run_or_trace(ArgSort, before, count=top_k))


class Autoencoder:
    """Or a transcoder. Its arrays are hashed once, and requests share them."""

    def __init__(self, features: "Features") -> None:
        self.width, self.num_features = features.encoder.shape
        self._site, self._head, self._top_k = features.site, features.head, features.top_k
        self._rms_eps = features.rms_eps
        self.output_site = None if features.output_site is None else named_site(features.output_site)
        self._encoder = Constant((), features.encoder)
        self._bias, self._threshold = (
            Constant((), np.full(self.num_features, 0 if each is None else each, np.float32))
            for each in (features.bias, features.threshold)
        )
        self.decoder = None if features.decoder is None else Constant((), features.decoder)
        self.matrices = [each for each in (self._encoder, self.decoder) if each]
        for each in (*self.matrices, self._bias, self._threshold):
            each.digest()

    def encode(self, rows: Traced) -> Any:
        return activations(normalized(rows, self._rms_eps) @ self._encoder + self._bias, self._threshold, self._top_k)

    def shortfall(self, rows: Traced, wanted: Mapping[int, float]) -> Any:
        """What the decoder's output lacks for these features to have these values."""
        assert self.decoder is not None
        ids, values, is_few = list(wanted), list(wanted.values()), len(wanted) <= _MAX_SLICED
        if is_few and self._top_k is None:  # then no other feature bears on these
            before = normalized(rows, self._rms_eps) @ self._encoder.values[:, ids] + self._bias.values[ids]
            return (values - activations(before, self._threshold.values[ids], None)) @ self.decoder.values[ids]
        features = self.encode(rows)
        if is_few:
            return (values - features[:, ids]) @ self.decoder.values[ids]
        clamped = features.copy()
        clamped[:, ids] = values
        return (clamped - features) @ self.decoder

    def input_site(self, model: ModelSites, name: str, output: Site) -> Site:
        """The site that it reads for a clamp that moves the rows of `output`."""
        if self.output_site is None:
            self.check_site(model, name, Selection(output))
            return output
        if self._site is None or _tensor_at(model, model.site(self.output_site).label) != _tensor_at(
            model, output.label
        ):
            raise ValueError(
                f"{name!r} is a transcoder from {self._site!r:.200} to {self.output_site!r:.200}: a clamp's layer must "
                "be the second, and the first must be known"
            )
        return model.site(named_site(self._site))

    def check_site(self, model: ModelSites, name: str, selection: Selection) -> None:
        """It gives plausible features on any rows of its width, so nothing else would show the mistake."""
        if self._site is None:
            return
        way_out = "to use it there all the same, load it with site=..., or set its site to None"
        heads, used = None if self._head is None else [self._head], selection.site.label
        trained_on = f"the features {name!r} are for {self._site!r:.200}" + (f" with heads={heads}" if heads else "")
        try:
            own = model.select(used if self._site == used else named_site(self._site), heads)
        except ValueError as error:
            raise ValueError(f"{trained_on}, and {error}. For {used!r}: {way_out}") from None
        if _tensor_at(model, own.site.label) != _tensor_at(model, used):
            raise ValueError(f"{trained_on}, which is {own.site.label!r} here, and not for {used!r}: {way_out}")
        if heads and own.columns != (selection.columns or list(range(selection.width))):
            raise ValueError(f"{trained_on}, and not for other heads: {way_out}")


def named_site(name: Layer) -> Layer:
    found = _MODULE_PATH.fullmatch(str(name))
    return f"{_MODULE_KINDS[found[2]]}.{int(found[1])}" if found else name


def _tensor_at(model: ModelSites, name: Layer) -> Layer:
    """One name for all the sites that hold the same tensor in this model."""
    name = named_site(name)
    kind, block = split_site(name) or ("", 0)
    if kind == "resid_post":
        return block + 1
    branch = f"{kind.removesuffix('_post')}.{block}"
    return branch if kind.endswith("_out_post") and branch not in model.altered else name
