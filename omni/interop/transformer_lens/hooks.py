"""Which of TransformerLens's hooks a server can fire, and the site that equals each."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from transformer_lens.hook_points import HookPoint
from transformer_lens.model_bridge.bridge_core import BridgeCore

from omni.program.sites import has_heads, own_name
from omni.transport.info import Info
from scheduling.capture import Layer

_PATTERN = "attn.hook_pattern"
_BLOCK_HOOKS = (  # in the order in which a block reaches them
    *("hook_in", "attn.hook_in", "attn.hook_q", "attn.hook_k", "attn.hook_v", "attn.hook_rot_q", "attn.hook_rot_k"),
    *(_PATTERN, "attn.hook_z", "attn.hook_out", "hook_attn_out", "hook_resid_mid"),
    *("mlp.hook_in", "mlp.hook_pre", "mlp.hook_post", "mlp.hook_out", "hook_mlp_out", "hook_out"),
)


class SiteHook(NamedTuple):
    """A hook that equals a site. Two may have one site, as a block's output and the next block's input do."""

    depth: int  # how many blocks must run to reach it
    site: Layer
    row_shape: tuple[int, ...]  # [width], or [heads, head_dim]


class PatternHook(NamedTuple):
    """A block's attention weights, which the client rebuilds."""

    depth: int
    block: int


class HookTable:
    """The hooks that both TransformerLens's adapter and the server's model have, by their canonical names."""

    def __init__(self, adapter: Any, info: Info) -> None:
        self._info = info
        self._components, self._num_heads = adapter.component_mapping, adapter.cfg.n_heads
        self._canonical = _canonical_names(self._components, info.num_layers)
        self._site_names: dict[str, Layer] = {}
        self.served: dict[str, SiteHook | PatternHook] = {}  # in the order in which the model reaches them
        for name, depth in _candidates(info.num_layers):
            # An alias yields to its target, whose own name says more exactly which tensor it is.
            if (canonical := self._canonical.get(name)) and (canonical == name or canonical not in self.served):
                with suppress(ValueError):
                    self.served[canonical] = self._hook(name, depth)
        self.unserved = frozenset(name for name, target in self._canonical.items() if target not in self.served)

    def find(self, name: str) -> str:
        """The canonical name of a served hook. Raises an error that names any other."""
        if name not in self._canonical:
            raise KeyError(f"this model has no hook {name!r:.200}: bridge.hook_dict lists those that it has")
        if name not in self.unserved:
            return self._canonical[name]
        reason = f"the server has no exact equal of the hook {name!r}"
        try:
            self._info.site(name)
        except ValueError as error:
            reason = f"the hook {name!r} is not served: {error}"
        raise NotImplementedError(f"{reason}. bridge.hook_dict lists those that are served")

    def rank(self, name: str) -> int:
        """A served hook's place in the forward pass."""
        return list(self.served).index(self.find(name))

    def _hook(self, name: str, depth: int) -> SiteHook | PatternHook:
        if name.endswith(_PATTERN):
            if depth - 1 not in self._info.attention:
                raise ValueError("its weights can't be rebuilt")
            return PatternHook(depth, depth - 1)
        own = self._components["pos_embed"].name if name == "pos_embed.hook_out" else own_name(name, self._info.aliases)
        site, num_heads = self._info.site(own), self._info.heads.get(str(own), self._num_heads)
        row_shape = (num_heads, site.width // num_heads) if has_heads(own) else (site.width,)
        return SiteHook(depth, self._site_names.setdefault(site.name, own), row_shape)


def _candidates(num_layers: int) -> Iterator[tuple[str, int]]:
    yield from (("hook_embed", 0), ("pos_embed.hook_out", 0))
    for block in range(num_layers):
        yield from ((f"blocks.{block}.{name}", block + 1) for name in _BLOCK_HOOKS)
    yield "unembed.hook_in", num_layers + 1


def _canonical_names(components: Mapping[str, Any], num_layers: int) -> dict[str, str]:
    """Every hook and alias that an adapter declares, with the hook that it stands for."""
    names: dict[str, str] = {}

    def add_aliases(prefix: str, aliases: Mapping[str, str | list[str]]) -> None:
        for alias, targets in aliases.items():
            choices = [prefix + target for target in ([targets] if isinstance(targets, str) else targets)]
            if target := next(filter(names.__contains__, choices), None):
                names[prefix + alias] = names[target]

    def add(prefix: str, component: Any) -> None:
        points = (prefix + name for name, child in component.named_children() if isinstance(child, HookPoint))
        names.update({point: point for point in points})
        for name, part in component.submodules.items():
            add(f"{prefix}{name}.", part)
        add_aliases(prefix, component.hook_aliases)

    for name, component in components.items():
        for prefix in [f"blocks.{block}." for block in range(num_layers)] if name == "blocks" else [f"{name}."]:
            add(prefix, component)
    add_aliases("", BridgeCore.hook_aliases)
    return names
