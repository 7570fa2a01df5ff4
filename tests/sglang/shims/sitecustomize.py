"""Lets torchvision import beside a CPU build of torch, by skipping its registration of operators that build lacks."""

import sys
from types import ModuleType

_SKIPPED = "torchvision._meta_registrations"
sys.modules[_SKIPPED] = ModuleType(_SKIPPED)
