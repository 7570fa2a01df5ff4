"""The server's end of SGLang: the relay's process, and the sockets to it and from the plugin."""

import contextlib
import os
import shutil
import signal
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from itertools import count
from queue import Empty, Queue, SimpleQueue

import msgspec
import zmq

from omni.backends.sglang.relay_messages import (
    Adapter,
    Command,
    Event,
    Hold,
    Launch,
    Limits,
    Matrix,
    Ready,
    Refusal,
    Release,
    Reply,
    StepRows,
    Updates,
    Weights,
)
from omni.errors import LaunchError, ServerError
from omni.runtime.process import Child
from omni.transport import framing

# Beyond these the plugin waits, so rows can't pile up here.
_EVENTS_AHEAD = 16
_POLL_SECONDS = 0.2


class Held:
    """The ranks keep something for as long as this lives."""

    def __init__(self, number: int, digest: bytes) -> None:
        self.number, self.digest = number, digest


class RelayClient:
    def __init__(self, launch: Launch, wake: Callable[[], None]) -> None:
        self._folder = launch.socket_folder
        self._events: Queue[StepRows | Updates] = Queue(_EVENTS_AHEAD)
        self._refusal: str | None = None
        self._closed = False
        self.ready: Ready | None = None
        self._numbers = count()
        self._replies: dict[int, Future[str | None]] = {}
        self._context = zmq.Context()
        self._context.linger = 0
        # Any thread may send, and so may a finalizer. Admission bounds the queue.
        self._commands: SimpleQueue[Command | None] = SimpleQueue()
        self.send = self._commands.put
        outgoing = self._context.socket(zmq.PUSH)
        outgoing.connect(launch.commands_address)
        threading.Thread(target=self._transmit, args=(outgoing,), name="omni-sglang-out", daemon=True).start()
        incoming = self._context.socket(zmq.PULL)
        incoming.rcvhwm = _EVENTS_AHEAD
        incoming.bind(launch.events_address)
        threading.Thread(target=self._receive, args=(incoming, wake), name="omni-sglang", daemon=True).start()
        self._process = Child("omni.backends.sglang.relay", launch)

    def wait_ready(self) -> Limits | None:
        """None on a node other than the first."""
        try:
            return msgspec.convert(self._process.wait_ready(), Limits | None)
        except LaunchError as error:
            raise LaunchError(self._refusal or str(error)) from None

    def submit(self, thing: Matrix | Adapter | Weights) -> tuple[int, Future[str | None]]:
        """Gives its number, and then why the ranks refused it, if they did."""
        reply = self._replies[number := next(self._numbers)] = Future[str | None]()
        self.send(Hold(number, thing))
        return number, reply

    def hold(self, thing: Matrix | Adapter, digest: bytes) -> Held:
        """Waits for the ranks. Raises a `ValueError` if they refuse it."""
        number, reply = self.submit(thing)
        weakref.finalize(held := Held(number, digest), self.send, Release(number))
        while not wait([reply], _POLL_SECONDS).done:
            self._check_alive()
        if (error := reply.result()) is not None:
            raise ValueError(error)
        return held

    def take(self, timeout: float = 0) -> list[StepRows | Updates]:
        """The events that have come. Raises a `ServerError` once SGLang is gone."""
        events = []
        with contextlib.suppress(Empty):
            events.append(self._events.get(timeout=timeout))
            events += [self._events.get_nowait() for _ in range(self._events.qsize())]
        if not events:
            self._check_alive()
        return events

    def close(self) -> None:
        self._process.stop()
        # The relay ends its group itself, unless it was killed first.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._closed = True
        while not self._events.empty():
            self._events.get_nowait()
        self.send(None)
        self._context.term()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _check_alive(self) -> None:
        if not self._process.is_alive():
            raise ServerError(self._refusal or "one of SGLang's processes exited")

    def _transmit(self, socket: zmq.Socket[bytes]) -> None:
        with socket, contextlib.suppress(zmq.ContextTerminated):
            while (command := self._commands.get()) is not None:
                socket.send_multipart(framing.encode(command))
                del command  # it may be a whole model's weights

    def _receive(self, socket: zmq.Socket[bytes], wake: Callable[[], None]) -> None:
        with socket, contextlib.suppress(zmq.ContextTerminated):
            while not self._closed:
                event = framing.decode([frame.buffer for frame in socket.recv_multipart(copy=False)], Event, share=True)
                if isinstance(event, Refusal):
                    self._refusal = event.reason
                elif isinstance(event, Ready):
                    self.ready = event
                elif isinstance(event, Reply):
                    self._replies.pop(event.number, Future()).set_result(event.error)
                else:
                    self._events.put(event)
                wake()
