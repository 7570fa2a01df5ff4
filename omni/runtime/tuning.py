"""Process-wide settings that suit a step loop."""

import contextlib
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator

from omni.config import MB

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # more than a busy server's unacknowledged chunks hold

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None  # only its allocator is tuned


def limit_spinning() -> None:
    """Call before torch is imported. An OpenMP thread then spins across the gap between two kernels, but not for
    milliseconds on a core that the thread it waits for needs, as happens when another process is busy."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "5000")


def hide_torchvision() -> None:
    """For a process that reads no media. transformers would import it with any config, which takes a second."""
    if "transformers" not in sys.modules:  # or it has already seen that torchvision is there
        sys.modules.setdefault("torchvision", None)  # type: ignore[arg-type]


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


def keep_freed_memory() -> None:
    """Each step allocates and frees megabytes. glibc would hand them back, and take a page fault for every 4 KB."""
    if _GLIBC is not None:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 32 * MB)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 128 * MB)


def return_freed_memory() -> None:
    """For after a large job, such as one on another thread, whose freed memory no step could use."""
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)
