"""The layouts that a harvest can be written in."""

from omni.harvest.errors import HarvestError
from omni.harvest.formats.eagle import SpecForge, Speculators
from omni.harvest.formats.interface import Format
from omni.harvest.formats.saelens import SaeLens
from omni.harvest.formats.shards import Shards

FORMATS: dict[str, type[Format]] = {
    "omni": Shards,
    "speculators": Speculators,
    "specforge": SpecForge,
    "saelens": SaeLens,
}


def format_named(name: str) -> type[Format]:
    if name not in FORMATS:
        raise HarvestError(f"format {name!r} is unknown: use one of {', '.join(FORMATS)}")
    return FORMATS[name]
