"""Starts the product's child processes at once, by forking one that has already imported what they need.

They are still real processes, with their own descriptors, environment, signals and exit status.
"""

import atexit
import fcntl
import gc
import json
import os
import pkgutil
import runpy
import select
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from omni.runtime.process import Child, run_child

_MAX_DESCRIPTORS = 16


def _starting_by(popen):
    return mock.patch("omni.runtime.process.subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": popen}))


@contextmanager
def spawning():
    """For a test that looks at the tree of processes, or sets a variable that a library reads on import."""
    with _starting_by(subprocess.Popen):
        yield


def forking(preload, prepare=None):
    """Each `Child` is a fork of a process that imported `preload`. `prepare` is a function's name and its arguments,
    which the fork calls first."""
    return _starting_by(lambda command, **options: _Forked(_server(preload)[1], command, prepare=prepare, **options))


@cache
def _server(preload):
    """The child, which lives as long as this process, and its address."""
    with spawning():
        child = Child(__name__, preload)
    return child, child.wait_ready()


class _Forked:
    """What `Child` needs of a `subprocess.Popen`."""

    def __init__(self, address, command, pass_fds, env, prepare=None, **_options):
        descriptors = [1, 2, *pass_fds]
        order = {"argv": command[-2:], "descriptors": descriptors, "cwd": Path.cwd(), "env": env, "prepare": prepare}
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(address)
            socket.send_fds(link, [b" "], descriptors)
            link.sendall(json.dumps(order, default=str).encode() + b"\n")
            self._reports = link.makefile("rb", buffering=0)
        self.pid, self._status = int(self._reports.readline()), None

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self._status is None:
            (poller := select.poll()).register(self._reports, select.POLLIN)
            if not poller.poll(None if timeout is None else 1000 * timeout):
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            self._status = int(self._reports.readline())
        return self._status

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    max_children, block_on_close, request_queue_size = 1000, False, 64


class _Supervisor(socketserver.StreamRequestHandler):
    """Reports the new process's id and then its exit status, which only a parent can learn."""

    def handle(self):
        _, received, _, _ = socket.recv_fds(self.connection, 1, _MAX_DESCRIPTORS)
        order = json.loads(self.rfile.readline())
        if (pid := os.fork()) == 0:
            os.close(self.connection.detach())
            os._exit(_run(self.server, received, **order))
        for descriptor in received:
            os.close(descriptor)
        self.wfile.write(b"%d\n" % pid)
        _, status = os.waitpid(pid, 0)
        with suppress(BrokenPipeError):  # whoever started it has died too
            self.wfile.write(b"%d\n" % os.waitstatus_to_exitcode(status))


def _renumber(received, numbers):
    copies = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in received]
    for descriptor in received:
        os.close(descriptor)
    for copy, number in zip(copies, numbers, strict=True):
        os.dup2(copy, number)
        os.close(copy)


def _run(server, received, argv, descriptors, cwd, env, prepare):
    try:
        _renumber(received, descriptors)
        os.setpgid(0, 0)
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(env | server.own_variables)
        sys.argv, sys.path[:] = argv, env["PYTHONPATH"].split(os.pathsep)
        if prepare:
            pkgutil.resolve_name(prepare[0])(*prepare[1:])
        with _starting_by(partial(_Forked, server.server_address)):
            runpy.run_module(argv[0], run_name="__main__")
        return 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        atexit._run_exitfuncs()  # all of a normal exit but unloading torch, which takes a second
        sys.stdout.flush()


def _serve(preload, ready):
    inherited = set(os.environ.items())
    gc.disable()
    import_module(preload)
    gc.freeze()
    gc.enable()
    folder = tempfile.mkdtemp(prefix="omni-forks-")  # not a `TemporaryDirectory`, which each fork's exit would remove
    with _Server(f"{folder}/socket", _Supervisor) as server:
        server.own_variables = dict(os.environ.items() - inherited)
        try:
            ready(server.server_address)
            server.serve_forever()
        finally:
            shutil.rmtree(folder)


if __name__ == "__main__":
    run_child(_serve)
    os._exit(0)
