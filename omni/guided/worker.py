"""The processes that compile grammars: a compile can't be interrupted, so only a process can be held to a deadline.

One parent imports xgrammar and forks the workers, so that replacing one costs no imports.
"""

import os
import resource
import signal
import socket
import tempfile
import threading
import traceback
from collections.abc import Callable
from itertools import count
from typing import Any, NoReturn

import msgspec
import psutil

from omni.guided.preamble import Preamble
from omni.options.guide import Guide
from omni.runtime.process import run_child
from omni.runtime.tuning import collect_garbage_rarely

_MAX_EXTRA_BYTES = 4 << 30


def main(settings: dict[str, Any], ready: Callable[[str], None]) -> None:
    # Slow, so not before `run_child` is following the server.
    with collect_garbage_rarely():
        from xgrammar import TokenizerInfo

        from omni.guided.compiler import Compiler

    compiler = Compiler(TokenizerInfo.deserialize_json(settings["tokens"]), settings["max_mask_s"])

    def answer(question: bytes) -> bytes:
        try:
            guide, preamble = msgspec.json.decode(question, type=tuple[Guide, Preamble | None])
            return msgspec.msgpack.encode(compiler.build(guide, preamble))
        except (ValueError, MemoryError) as error:
            return msgspec.msgpack.encode(str(error) or "compiling the guide ran out of memory: simplify it")

    lifeline, held_end = os.pipe()
    with tempfile.TemporaryDirectory(prefix="omni-guides-") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen()
        ready(listener.getsockname())
        for num_started in count():
            if num_started >= settings["num_workers"]:
                os.wait()  # each further one replaces a worker that died
            if os.fork() == 0:
                os.close(held_end)
                _work(listener, answer, lifeline, settings["deadline_s"])


def _work(listener: socket.socket, answer: Callable[[bytes], bytes], lifeline: int, deadline_s: float) -> NoReturn:
    def follow_parent() -> None:
        os.read(lifeline, 1)
        os._exit(0)

    try:
        threading.Thread(target=follow_parent, daemon=True).start()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which ends the process, whatever it is running
        limit = psutil.Process().memory_info().vms + _MAX_EXTRA_BYTES
        if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        while True:
            with listener.accept()[0] as connection, connection.makefile("rb") as reader:
                question = reader.read()
                signal.setitimer(signal.ITIMER_REAL, deadline_s)
                reply = answer(question)
                signal.setitimer(signal.ITIMER_REAL, 0)
                connection.sendall(reply)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)  # the clean-up further up the stack is the parent's


run_child(main)
os._exit(0)  # its server waits for it, and Python would take a second to unload torch
