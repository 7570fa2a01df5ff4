"""The sites that one model has, and how users' names for them are looked up."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Self

import msgspec

from omni.program.attention import AttentionLayout
from omni.program.sites import (
    LOGITS,
    ROUTED_EXPERTS,
    Reruns,
    Site,
    is_encoders,
    is_layer,
    layer_site,
    own_name,
    split_site,
)
from omni.program.source import EncoderInfo
from scheduling.capture import FINAL, Capture, Layer, layer_index

Activation = Literal["softmax", "sigmoid", "none"]


class Selection(NamedTuple):
    site: Site
    columns: list[int] | None = None  # of some heads, if it is not the whole site

    @property
    def width(self) -> int:
        return self.site.width if self.columns is None else len(self.columns)


class PooledHead(msgspec.Struct, frozen=True):
    """A classifier's head, or an embedding model's Dense modules. It gives the site "logits", in an LM head's place."""

    width: int
    reads_mean: bool  # of the prompt's rows. So pooling comes before it, and not after
    labels: list[str] = []  # of a classifier
    activation: Activation = "none"  # that turns a classifier's logits into scores
    pad_token_id: int | None = None  # a decoder is judged at its last token that isn't this one


class ModelSites(msgspec.Struct, frozen=True, kw_only=True):
    """The part of a server's `Info` that programs are compiled against."""

    backend: str
    implementation: str | None = None  # on the native backend: "tuned", "batched" or "plain"
    dtype: str
    num_layers: int
    hidden_size: int
    final_size: int | None = None  # the width of "final", if it is not `hidden_size`
    vocab_size: int
    layers: list[int] | None = None  # on SGLang, the only ones that requests may use. The last may be "final"
    sites: dict[str, int] = {}  # each one's width, in the order in which the model reaches them
    heads: dict[str, int] = {}  # how many, for each site that has them
    attention: dict[int, AttentionLayout] = {}  # of each block whose weights can be rebuilt from its sites
    aliases: dict[str, Layer] = {}  # other names that only some models have, such as some of TransformerLens's hooks
    altered: list[str] = []  # the sites attn_out and mlp_out that a norm or a scale changes before they are added
    reruns: Reruns | None = None  # None if it offers no gradients
    encoder: EncoderInfo | None = None  # of an encoder-decoder. The fields above then describe its decoder
    pooled_head: PooledHead | None = None

    @property
    def num_logits(self) -> int:
        return self.vocab_size if self.pooled_head is None else self.pooled_head.width

    def site(self, name: Layer) -> Site:
        """Raises a `ValueError` that says why the model has no such site."""
        name = own_name(name, self.aliases)
        if is_layer(name):
            layer = layer_index(name, self.num_layers)
            if self.layers is not None and layer not in self.layers:
                raise ValueError(self._why_not_listed(f"layer {self._label(layer)}"))
            return Site(layer_site(layer), (name == FINAL and self.final_size) or self.hidden_size, layer)
        if name == LOGITS:
            return Site(LOGITS, self.num_logits, self.num_layers + 1)
        if (name := str(name)) not in self.sites:
            raise ValueError(self._why_no_site(name))
        kind, block = split_site(name) or (None, self.num_layers)  # a module's path may lie anywhere
        if kind in ("resid_pre", "resid_post"):
            return self.site(block + (kind == "resid_post"))
        return Site(name, self.sites[name], block + 1)

    def reaches_in_order(self, first: Site, second: Site) -> bool:
        """Whether the model has computed the first site by the time that it comes to the second."""
        names = [*self.sites, FINAL, LOGITS]

        def rank(label: Layer) -> int:
            if isinstance(label, int):
                ends = {self.num_layers: f"resid_post.{label - 1}", self.num_layers + 1: FINAL}
                label = ends.get(label, f"resid_pre.{label}")
            return names.index(label) if label in names else -1  # a model may change the stream between blocks

        return rank(first.label) <= rank(second.label)

    def with_sites(self, widths: Mapping[str, int]) -> Self:
        """As a capture sees the model beside a program that has these new sites."""
        return msgspec.structs.replace(self, sites=self.sites | dict(widths)) if widths else self

    def select(self, name: Layer, heads: Sequence[int] | None = None) -> Selection:
        site = self.site(name)
        if heads is None:
            return Selection(site)
        name = own_name(name, self.aliases)
        if (count := self.heads.get(str(name))) is None:
            raise ValueError(f"heads applies to the sites q, k, value and z, and {name!r} has none")
        if not 0 < len(heads) == len(set(heads)) or not all(0 <= head < count for head in heads):
            raise ValueError(f"heads is {list(heads[:16])}: {name!r} has heads 0 to {count - 1}, each to be named once")
        size = site.width // count
        return Selection(site, [head * size + column for head in heads for column in range(size)])

    def sites_of(self, capture: Capture) -> list[Selection]:
        """What a capture reads, once it is checked against the model."""
        capture.check()
        names = [own_name(name, self.aliases) for name in capture.layer_names(self.num_layers)]
        if len(names) > (limit := 2 * (self.num_layers + 2) + len(self.sites)):
            raise ValueError(f"capture lists {len(names)} layers and sites, and for this model the limit is {limit}")
        headed = {name for name in names if name in self.heads} or names
        selections = [self.select(name, capture.heads if name in headed else None) for name in names]
        for site, _ in selections if capture.lens is not None else ():
            if site.layer is None and (site.width != self.hidden_size or site.name in self.heads):
                raise ValueError(f"lens reads the stream and what is added to it, and {site.name!r} is neither")
        if ROUTED_EXPERTS in names and (capture.dtype not in (None, "float32") or capture.lens is not None):
            raise ValueError(f"{ROUTED_EXPERTS!r} holds ids, so it doesn't go with dtype or lens")
        if ROUTED_EXPERTS in names and capture.gradient_of is not None:
            raise ValueError(f"{ROUTED_EXPERTS!r} holds ids, which have no gradient: capture router_logits instead")
        widths = sorted({selection.width for selection in selections})
        if len(widths) > 1 and (capture.project is not None or capture.features is not None):
            raise ValueError(f"project and features read one width, and these sites have the widths {widths}")
        capture.check(widths[0])
        return selections

    def _label(self, layer: int) -> str:
        return '"final"' if layer > self.num_layers else str(layer)

    def _why_not_listed(self, subject: str) -> str:
        inner = (name for name in self.sites if not name.startswith(("resid_pre", "resid_post")))
        listed = ", ".join([*map(self._label, self.layers or ()), *inner]) or "none"
        return (
            f"{subject} is not captured: on the SGLang backend layers and sites are chosen at launch, and this server "
            f"has {listed:.300}; add it to --capture-layers"
        )

    def _why_no_site(self, name: str) -> str:
        start = f"this model has no site {name!r:.200}"
        if name == ROUTED_EXPERTS:
            needs = "a mixture of experts whose routing can be verified, with at most 256 in a GPU's bfloat16"
            return f"{start}: it needs --backend native, and {needs}"
        if is_encoders(name):
            if self.encoder is None:
                return f"{start}: it is not an encoder-decoder"
            layers = f'"encoder.0" to "encoder.{self.encoder.num_layers}" and "encoder.final"'
            return f"{start}: its encoder has the layers {layers}, and the sites in info().sites"
        if parts := split_site(name):
            if parts[1] >= self.num_layers:
                return f"{start}: its blocks are 0 to {self.num_layers - 1}"
            if self.layers is not None:
                return self._why_not_listed(f"the site {name!r}")
            if self.backend == "native":
                kinds = [own[0] for own in map(split_site, self.sites) if own and own[1] == parts[1]]
                return f"{start}: the ones that were found and verified in that block are {', '.join(kinds)}"
        if self.backend != "native" and "." in name:
            return f"the site {name!r:.200} is not supported on --backend {self.backend}: use --backend native"
        close = difflib.get_close_matches(name[:200], self.sites, n=1, cutoff=0.8)
        if self.implementation == "tuned" and not close and "." in name:
            return f'{start}: "tuned" fuses its modules, so to read one by its path use --implementation batched'
        layers = f'this model has layers 0 to {self.num_layers}, "final", and the sites in info().sites or a program'
        return f"{start}: did you mean {close[0]!r}?" if close else f"the layer {name!r:.200} is unknown: {layers}"
