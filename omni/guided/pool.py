"""Compiles guides away from the step loop: each once, a few at a time, and none past its deadline."""

import socket
import threading
import time
from concurrent.futures import CancelledError, Future
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from cachetools import LRUCache

from omni.config import MB, ServerConfig
from omni.errors import RequestError, ServerError, reraising
from omni.guided.preamble import Preamble
from omni.options.guide import Guide
from omni.runtime.fair_pool import FairPool
from omni.runtime.process import Child
from omni.transport.caller import ANYONE, Caller

if TYPE_CHECKING:
    from omni.guided.constraint import Compiled, Vocabulary

NUM_WORKERS = 4
MAX_QUEUED = 128  # different guides of one key that wait for a worker
CACHE_BYTES = 256 * MB


class _Job(NamedTuple):
    cache_scope: str  # or a quick answer would show that another key had sent the same guide
    text: bytes


class GrammarPool:
    """Safe in any thread. It starts nothing, and imports no xgrammar, until the first guide comes."""

    def __init__(self, config: ServerConfig, tokenizer: Any, vocab_size: int) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._threads = FairPool(NUM_WORKERS, "omni-guides")  # each waits on one worker process

        self._cache_lock = threading.Lock()
        self._finished: LRUCache[_Job, tuple[Future[Compiled], int]] = LRUCache(CACHE_BYTES, getsizeof=itemgetter(1))
        self._unfinished: dict[_Job, Future[Compiled]] = {}
        self._queued: dict[_Job, list[Future[Any]]] = {}  # those not yet begun, and the requests that wait for each

        self._start_lock = threading.Lock()
        self._vocabulary: Vocabulary | None = None
        self._workers: Child | None = None
        self._address = ""
        self._closed = False

    def compile(
        self, guide: Guide, preamble: Preamble | None, request: Future[Any], caller: Caller = ANYONE
    ) -> "Future[Compiled]":
        """`guide` is checked. A guide that can't be enforced ends in a `RequestError`.

        It is skipped if every `request` for it is cancelled before its turn.
        """
        job = _Job(caller.cache_scope, msgspec.json.encode((guide, preamble)))
        with self._cache_lock:
            if job in self._finished:
                return self._finished[job][0]
            if job in self._queued:
                self._queued[job].append(request)
            if job in self._unfinished:
                return self._unfinished[job]
            if sum(each.cache_scope == job.cache_scope for each in self._queued) >= MAX_QUEUED:
                raise RequestError(f"{MAX_QUEUED} guides are waiting to be compiled: try again", retryable=True)
            self._queued[job] = [request]
            self._unfinished[job] = future = self._threads.submit(
                partial(self._compile, job, guide, preamble), caller.tenant
            )
        future.add_done_callback(partial(self._account, job))
        return future

    def close(self) -> None:
        self._closed = True
        self._threads.close()
        if self._workers is not None:
            self._workers.stop()

    def _account(self, job: _Job, future: "Future[Compiled]") -> None:
        with self._cache_lock:
            if self._unfinished.get(job) is not future:  # it was skipped
                return
            del self._unfinished[job]
            if future.cancelled() or future.exception():
                return
            if (size := len(job.text) + future.result().num_bytes) <= CACHE_BYTES:
                self._finished[job] = future, size

    def _compile(self, job: _Job, guide: Guide, preamble: Preamble | None) -> "Compiled":
        with self._cache_lock:
            if all(request.cancelled() for request in self._queued.pop(job)):
                del self._unfinished[job]  # now, so that no later request joins it
                raise CancelledError

        from omni.guided.compiler import Built
        from omni.guided.constraint import Compiled

        vocabulary, address = self._start()
        started = time.monotonic()
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as reader:
            connection.connect(address)
            connection.sendall(job.text)
            connection.shutdown(socket.SHUT_WR)
            reply = reader.read()
        if not reply:
            deadline = self._config.guide_compile_s
            if time.monotonic() - started >= deadline:
                raise RequestError(f"the guide took over {deadline:g} s to compile (--guide-compile-s): simplify it")
            raise RequestError("compiling the guide crashed its worker: it may be too large, or nest too deeply")
        built = msgspec.msgpack.decode(reply, type=Built | str)
        if isinstance(built, str):
            raise RequestError(built)
        return Compiled(vocabulary, guide, preamble, built, self._config.guide_mask_s)

    def _start(self) -> "tuple[Vocabulary, str]":
        from omni.guided.constraint import Vocabulary

        with self._start_lock:
            if self._closed:
                raise ServerError("the server is shutting down")
            if self._vocabulary is None:
                with reraising(ValueError, RequestError, "this model can't be guided"):
                    self._vocabulary = Vocabulary(self._tokenizer.auto, self._vocab_size, self._tokenizer.eos_token_ids)
            if self._workers is None or not self._workers.is_alive():
                settings = {
                    "num_workers": NUM_WORKERS,
                    "deadline_s": self._config.guide_compile_s,
                    "max_mask_s": self._config.guide_mask_s,
                    "tokens": self._vocabulary.tokens.serialize_json(),
                }
                self._workers = Child("omni.guided.worker", settings)
                self._address = self._workers.wait_ready()
            return self._vocabulary, self._address
