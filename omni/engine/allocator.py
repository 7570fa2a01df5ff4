"""Keeps freed memory in the process."""

import ctypes
import platform

from omni.config import MB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Each step allocates and frees megabytes. glibc would hand them back, and take a page fault for every 4 KB."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * MB)
        mallopt(_M_TRIM_THRESHOLD, 128 * MB)
