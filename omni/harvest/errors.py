"""What stops a harvest, as against failing one row."""

import importlib
from types import ModuleType

from omni.errors import OmniError, needs_extra


class HarvestError(OmniError):
    """The input, the folder or the settings are unusable."""


def import_extra(name: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise HarvestError(f"{needs_extra(purpose, 'harvest')} ({error})") from None
