"""A loaded sparse autoencoder, as constants and the operations that encode with them."""

import re
from typing import TYPE_CHECKING

import numpy as np

from omni.program.model_sites import ModelSites, Selection
from omni.program.operations import Add, Columns, Constant, KeepAbove, KeepLargest, MatMul
from omni.program.program import ProgramBuilder
from omni.program.sites import split_site
from scheduling.capture import Layer

if TYPE_CHECKING:
    from omni.loadables.features import Features

# SAELens names a site of a model from transformers by a module's path.
_MODULE_PATH = re.compile(r"(?:\w+\.)*(?:layers|h)\.([0-9]{1,9})(|\.mlp|\.self_attn|\.attn)")
_MODULE_KINDS = {"": "resid_post", ".mlp": "mlp_out", ".self_attn": "attn_out", ".attn": "attn_out"}


class Autoencoder:
    def __init__(self, features: "Features") -> None:
        self.width, self.num_features = features.encoder.shape
        self._site, self._head, self._top_k = features.site, features.head, features.top_k
        self._encoder = Constant.of(features.encoder)
        self._bias, self._threshold = (
            Constant.of(np.full(self.num_features, 0 if each is None else each, np.float32))
            for each in (features.bias, features.threshold)
        )
        self.decoder = None if features.decoder is None else Constant.of(features.decoder)
        self.constants = [each for each in (self._encoder, self._bias, self._threshold, self.decoder) if each]

    def encode(self, builder: ProgramBuilder, rows: int, ids: np.ndarray | None = None) -> int:
        """Add the operations that give all its features, or only these."""
        encoder, bias, threshold = (builder.add(each) for each in (self._encoder, self._bias, self._threshold))
        if ids is not None and self._top_k is None:  # then no other feature bears on these
            encoder, bias, threshold = (builder.add(Columns((each,), ids)) for each in (encoder, bias, threshold))
        before = builder.add(Add((builder.add(MatMul((rows, encoder))), bias)))
        features = builder.add(KeepAbove((before, threshold)))
        if self._top_k is None:
            return features
        features = builder.add(KeepLargest((features, before), self._top_k))
        return features if ids is None else builder.add(Columns((features,), ids))

    def check_site(self, model: ModelSites, name: str, selection: Selection) -> None:
        """It gives plausible features on any rows of its width, so nothing else would show the mistake."""
        if self._site is None:
            return
        way_out = "to use it there all the same, load Features.from_saelens(folder, site=...), or set its site to None"
        heads, used = None if self._head is None else [self._head], selection.site.label
        trained_on = f"the features {name!r} are for {self._site!r:.200}" + (f" with heads={heads}" if heads else "")
        try:
            own = model.select(used if self._site == used else _named_site(self._site), heads)
        except ValueError as error:
            raise ValueError(f"{trained_on}, and {error}. For {used!r}: {way_out}") from None
        if _tensor_at(model, own.site.label) != _tensor_at(model, used):
            raise ValueError(f"{trained_on}, which is {own.site.label!r} here, and not for {used!r}: {way_out}")
        if heads and own.columns != (selection.columns or list(range(selection.width))):
            raise ValueError(f"{trained_on}, and not for other heads: {way_out}")


def _named_site(name: Layer) -> Layer:
    found = _MODULE_PATH.fullmatch(str(name))
    return f"{_MODULE_KINDS[found[2]]}.{int(found[1])}" if found else name


def _tensor_at(model: ModelSites, name: Layer) -> Layer:
    """One name for all the sites that hold the same tensor in this model."""
    name = _named_site(name)
    kind, block = split_site(name) or ("", 0)
    if kind == "resid_post":
        return block + 1
    branch = f"{kind.removesuffix('_post')}.{block}"
    return branch if kind.endswith("_out_post") and branch not in model.altered else name
