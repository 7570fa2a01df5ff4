"""Servers in this process share the processes that compile their guides, which take seconds to import xgrammar."""

from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

import msgspec

from omni.runtime.process import Child


class _Shared:
    """Outlives each server that stops it."""

    def __init__(self, child):
        self.is_alive, self.wait_ready = child.is_alive, cache(child.wait_ready)

    def stop(self):
        pass


@contextmanager
def shared_compilers():
    """There is one for each vocabulary and pair of deadlines. It keeps no guide, so no test sees another's."""
    children = {}

    def child_for(module, settings):
        key = msgspec.json.encode(settings)
        if key not in children or not children[key].is_alive():
            stack.callback((child := Child(module, settings)).stop)
            children[key] = _Shared(child)
        return children[key]

    with ExitStack() as stack, mock.patch("omni.guided.pool.Child", child_for):
        yield
