"""Sites and their names: ours, and TransformerLens's for the same tensors."""

import math
import re
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from omni.program.attention import AttentionLayout
from scheduling.capture import FINAL, Layer, layer_index
from scheduling.plan import Plane

# What follows `blocks.K.` in TransformerLens. The first for each site is the one that published autoencoders use.
_HOOKS = {
    "hook_resid_pre": "resid_pre",
    "hook_in": "resid_pre",
    "hook_resid_mid": "resid_mid",
    "hook_resid_post": "resid_post",
    "hook_out": "resid_post",
    "attn.hook_in": "attn_in",
    "attn.hook_rot_q": "q",
    "attn.hook_rot_k": "k",
    "attn.hook_v": "value",
    "attn.hook_z": "z",
    "attn.hook_out": "attn_out",
    "hook_attn_out": "attn_out_post",
    "mlp.hook_in": "mlp_in",
    "mlp.hook_post": "mlp_act",
    "mlp.hook_out": "mlp_out",
    "hook_mlp_out": "mlp_out_post",
}
_NEAREST = {  # for a hook with no exact equal in a model, what comes closest
    "hook_embed": "layer 0, which follows any scale, norm or position embedding",
    "attn.hook_q": "q.K, which follows any norm, scale and RoPE",
    "attn.hook_k": "k.K, which follows any norm and RoPE",
    "mlp.hook_pre": "the path of the MLP's gate or first projection, with --implementation batched or plain",
    "attn.hook_pattern": "client.attention",
    "attn.hook_attn_scores": "client.attention",
    "hook_attn_in": "resid_pre.K before the norm, or attn_in.K after it",
    "hook_mlp_in": "resid_mid.K before the norm, or mlp_in.K after it",
    "ln1.hook_normalized": "attn_in.K, which has the norm's weight applied",
    "ln2.hook_normalized": "mlp_in.K, which has the norm's weight applied",
}
KINDS = (  # in the order in which a block reaches them
    *("resid_pre", "attn_in", "q", "k", "value", "z", "attn_out", "attn_out_post", "resid_mid", "cross_attn_out"),
    *("mlp_in", "router_logits", "mlp_act", "mlp_out", "mlp_out_post", "resid_post"),
)
ENCODER = "encoder."  # begins the names of an encoder-decoder's first half
LOGITS = "logits"
ROUTED_EXPERTS = "routed_experts"
ALIGNMENT = "alignment"  # the weights that some heads of cross-attention give each position of the source
NO_EXPERT = -1  # at that site, in a block that has none
HEADED_KINDS = ("q", "k", "value", "z")
_HEADED_HOOKS = ("attn.hook_q", "attn.hook_k", *(hook for hook, kind in _HOOKS.items() if kind in HEADED_KINDS))
_SITE = re.compile(rf"({'|'.join(KINDS)})\.([0-9]{{1,9}})")
_HOOK = re.compile(r"blocks\.([0-9]{1,9})\.((?:\w+\.)?hook_\w+)")
_NEW_NAME = re.compile(r"[\w-]+(\.[0-9]+)*")  # unlike a module's path, it has no word after a dot
_STEERED = " before programs"


class Site(msgspec.Struct, frozen=True):
    """A place in one model's forward pass."""

    name: str  # its only one there, such as "layer.3", "mlp_out.3" or a module's path
    width: int
    depth: int  # the last layer that must be computed to reach it

    @property
    def layer(self) -> int | None:
        return self.depth if self.name == layer_site(self.depth) else None

    @property
    def label(self) -> Layer:
        """As users write it."""
        return self.depth if self.visited_as == layer_site(self.depth) else self.visited_as

    @property
    def visited_as(self) -> str:
        return visited_as(self.name)

    def planes(self, plane_width: int) -> list[Plane]:
        return [(self.name, piece) for piece in range(-(-self.width // plane_width))]


def steered(site: Site) -> Site:
    """The first stage of a visit: the rows that steers have changed, and no program has yet."""
    return Site(site.name + _STEERED, site.width, site.depth)


def visited_as(stage: str) -> str:
    """The model's name for either stage of a site."""
    return stage.removesuffix(_STEERED)


def stages_of(site: str) -> tuple[str, str]:
    return site + _STEERED, site


def layer_site(layer: int) -> str:
    """With L blocks, layer k < L enters block k, layer L leaves the last block, and L + 1 follows the final norm."""
    return f"layer.{layer}"


class SiteTable(msgspec.Struct):
    """All that a model offers beside its layers."""

    widths: dict[str, int] = {}  # in the order in which the model reaches them
    heads: dict[str, int] = {}  # of the sites whose columns are heads
    attention: dict[int, AttentionLayout] = {}  # by block
    aliases: dict[str, Layer] = {}  # other names that only some models have, such as some of TransformerLens's hooks
    altered: list[str] = []  # the sites attn_out and mlp_out that a norm or a scale changes before they are added

    def add(self, name: str, width: int, num_heads: int | None = None) -> None:
        self.widths[name] = width
        if num_heads:
            self.heads[name] = num_heads

    def after(self, first: "SiteTable") -> "SiteTable":
        """Both tables, for a model that reaches all of the other's sites first."""
        widths, heads, aliases = first.widths | self.widths, first.heads | self.heads, first.aliases | self.aliases
        return SiteTable(widths, heads, self.attention, aliases, first.altered + self.altered)

    def sort(self, key: Callable[[str], Any]) -> None:
        self.widths = {name: self.widths[name] for name in sorted(self.widths, key=key)}

    def without(self, names: Container[str]) -> "SiteTable":
        widths, heads = (
            {name: n for name, n in each.items() if name not in names} for each in (self.widths, self.heads)
        )
        kept = {block: each for block, each in self.attention.items() if {f"q.{block}", each.keys} <= widths.keys()}
        aliases = {hook: site for hook, site in self.aliases.items() if is_layer(site) or site in widths}
        return SiteTable(widths, heads, kept, aliases, self.altered)


class Reruns(msgspec.Struct, frozen=True):
    """How a model runs again under autograd: in segments, each from one of the `cuts` to the next."""

    cuts: list[int]  # layers, from 0 to L + 1
    # What the largest segment takes of memory: for each row of a batch, and for each of a row's keys.
    row_bytes: int
    pair_bytes: int = 0
    num_attentions: int = 1  # the most attention calls of a segment
    is_packed: bool = True  # whether a batch may have several sequences, or a part of one
    max_rows: int = 0  # of such a batch, once the server has chosen its steps' size


def residual_sites(num_layers: int, width: int, layers: Container[int] | None = None) -> dict[str, int]:
    """The names that the layers have as sites of a block: all of them, or only these."""
    return {
        f"{kind}.{block}": width
        for block in range(num_layers)
        for kind, layer in (("resid_pre", block), ("resid_post", block + 1))
        if layers is None or layer in layers
    }


def is_layer(name: Layer) -> bool:
    return isinstance(name, int) or name in ("embed", FINAL)


def is_encoders(name: Layer) -> bool:
    return str(name).startswith(ENCODER)


def is_new_name(name: Layer) -> bool:
    """Whether a program that assigns to this name makes a site of its own, and doesn't edit the model."""
    is_models = is_layer(name) or name in (LOGITS, ROUTED_EXPERTS) or split_site(name)
    is_reserved = str(name).startswith(("hook_", "layer.", ENCODER))
    return not (is_models or is_reserved) and bool(_NEW_NAME.fullmatch(str(name)))


def usual_place(name: Layer) -> tuple[float, int] | None:
    """A site's block and its rank there, in any model. None if that depends on the model, as for a module's path."""
    with suppress(ValueError):
        name = own_name(name)
    if parts := split_site(name):
        return (parts[1] + 1, 0) if parts[0] == "resid_post" else (parts[1], KINDS.index(parts[0]))
    if isinstance(name, int):
        return (name, 0) if name >= 0 else None
    return {"embed": (0, 0), FINAL: (math.inf, 0), LOGITS: (math.inf, 1)}.get(name)


def is_later(name: Layer, than: Layer) -> bool:
    """As far as a client can tell from the names."""
    if isinstance(name, int) and isinstance(than, int) and max(name, than) < 0:
        return name > than
    place, other = usual_place(name), usual_place(than)
    if place is None or other is None:
        return name in (FINAL, LOGITS) and isinstance(than, int)
    return place > other


def own_name(name: Layer, aliases: Mapping[str, Layer] = {}) -> Layer:
    """Our name for one of TransformerLens's, or of this model's `aliases`. Any other is left as it is."""
    if name == "unembed.hook_in":
        return FINAL
    if isinstance(name, int) or "hook_" not in name:
        return aliases.get(str(name), name)
    if name in aliases:
        return aliases[name]
    found = _HOOK.fullmatch(name)
    if found and found[2] in _HOOKS:
        return f"{_HOOKS[found[2]]}.{int(found[1])}"
    hook = found[2] if found else name
    nearest = f": the nearest is {_NEAREST[hook]}" if hook in _NEAREST else ""
    raise ValueError(f"TransformerLens's hook {name!r:.200} has no exact equal here{nearest}")


def has_heads(name: Layer) -> bool:
    """Whether a site's columns are attention heads, by our name for it or by TransformerLens's."""
    if parts := split_site(str(name).removeprefix(ENCODER)):
        return parts[0] in HEADED_KINDS
    return str(name).endswith(_HEADED_HOOKS)


def split_site(name: Layer) -> tuple[str, int] | None:
    """The kind and the block of a name such as "z.3". None for a layer or a module's path."""
    found = _SITE.fullmatch(name) if isinstance(name, str) else None
    return (found[1], int(found[2])) if found else None


def hook_name(name: Layer, num_layers: int) -> str:
    """What SAELens calls a site. For one that TransformerLens lacks, such as a module's path, it is the name itself."""
    if is_layer(name):
        index = layer_index(name, num_layers)
        name = f"resid_post.{index - 1}" if index == num_layers else f"resid_pre.{index}"
    kind, block = split_site(name) or (None, 0)
    return next((f"blocks.{block}.{hook}" for hook, own in _HOOKS.items() if own == kind), str(name))
