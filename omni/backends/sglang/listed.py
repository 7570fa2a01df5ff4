"""What --capture-layers means for one model."""

from collections.abc import Mapping, Sequence

from omni.program.sites import KINDS, Site, is_layer, layer_site, own_name, split_site
from scheduling.capture import Layer, layer_index

VERIFIED = "verified"  # every layer and site that passes the check


def listed_sites(names: Sequence[Layer], num_layers: int, widths: Mapping[str, int]) -> list[Site]:
    """In the order of `widths`, which has the sites that passed the start-up check."""
    listed = set()
    for name in names:
        meant = list(widths) if name == VERIFIED else meanings(name, num_layers)
        found = widths.keys() & meant
        if not found or (name not in KINDS and len(found) < len(meant)):
            missing = next((each for each in meant if each not in found), name)
            kinds = dict.fromkeys(parts[0] for parts in map(split_site, widths) if parts)
            raise ValueError(
                f"{missing if len(meant) > 1 and found else name!r} could not be verified in SGLang's model, so leave "
                f"it out, or use --backend native. These kinds were verified: {', '.join(kinds) or 'none'}"
            )
        listed |= found
    depths = {layer_site(layer): layer for layer in range(num_layers + 2)}
    return [
        Site(name, width, parts[1] + 1 if (parts := split_site(name)) else depths[name])
        for name, width in widths.items()
        if name in listed
    ]


def meanings(name: Layer, num_layers: int) -> list[str]:
    """The sites that it may stand for. A kind, such as "z", stands for that site in each block that has it."""
    if (name := own_name(name)) == VERIFIED:
        return []
    if name == "all":
        return [layer_site(layer) for layer in range(num_layers + 1)]
    if is_layer(name):
        return [layer_site(layer_index(name, num_layers))]
    if name in KINDS:
        return [site for block in range(num_layers) for site in meanings(f"{name}.{block}", num_layers)]
    if (parts := split_site(name)) is None:
        raise ValueError(
            f'{name!r:.200} is unknown: list numbers, "final", "all", sites such as z.3, or kinds such as z'
        )
    kind, block = parts
    if block >= num_layers:
        raise ValueError(f"there is no {name}: the model's blocks are 0 to {num_layers - 1}")
    return [layer_site(block + (kind == "resid_post")) if kind in ("resid_pre", "resid_post") else f"{kind}.{block}"]
