"""Starts real SGLang in a second or two: its processes are forked from one that has already imported it."""

import multiprocessing
import os
import pkgutil
import runpy
import sys
from multiprocessing.reduction import DupFd
from types import SimpleNamespace

PRELOAD = "tests.sglang.preloaded"


class ForkedPopen:
    """Stands in for the `subprocess.Popen` of `python -m module link`, by which the server starts the relay."""

    def __init__(self, command, prepare=None, **_options):
        """`prepare` names a function for the new process to call first, and then has its arguments."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([PRELOAD])
        self._process = context.Process(target=_run, args=(command[-2], _Link(int(command[-1])), prepare))
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self._process.exitcode


class _Link:
    def __init__(self, descriptor):
        self._descriptor = descriptor

    def __reduce__(self):
        return SimpleNamespace, (), {"handle": DupFd(self._descriptor)}


def _run(module, link, prepare):
    if prepare:
        pkgutil.resolve_name(prepare[0])(*prepare[1:])
    os.setpgid(0, 0)
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_args, **_options: None  # SGLang would choose "spawn"
    sys.argv = [module, str(link.handle.detach())]
    runpy.run_module(module, run_name="__main__")
