"""Process-wide settings that suit a step loop."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator

_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def limit_spinning() -> None:
    """Call before torch is imported. An OpenMP thread then spins across the gap between two kernels, but not for
    milliseconds on a core that the thread it waits for needs, as happens when another process is busy."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "5000")


@contextlib.contextmanager
def collect_garbage_rarely() -> Iterator[None]:
    """A collection over the libraries' objects slows their import, and later pauses every stream. So enter this before
    importing them, and again before serving. Unacknowledged chunks hold no cycles."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()  # or libraries report leaks at exit


def hand_over_the_gil_quickly() -> None:
    """A step gives the GIL up at every kernel. By default, a busy intake thread would keep it for 5 ms each time."""
    sys.setswitchinterval(0.0002)
