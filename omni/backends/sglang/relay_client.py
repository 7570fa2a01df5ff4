"""The server's end of SGLang: the relay's process, and the sockets to it and from the plugin."""

import contextlib
import os
import shutil
import signal
import threading
from collections.abc import Callable
from queue import Empty, Queue

import msgspec
import zmq

from omni.backends.sglang.relay_messages import Command, Event, Launch, Limits, Refusal, StepRows, Updates
from omni.errors import LaunchError, ServerError
from omni.runtime.process import Child
from omni.transport import framing

# Beyond these the plugin waits, so rows can't pile up here.
_EVENTS_AHEAD = 16


class RelayClient:
    def __init__(self, launch: Launch, wake: Callable[[], None]) -> None:
        self._folder = launch.socket_folder
        self._events: Queue[StepRows | Updates] = Queue(_EVENTS_AHEAD)
        self._refusal: str | None = None
        self._closed = False
        self._context = zmq.Context()
        self._context.linger = 0
        self._commands = self._context.socket(zmq.PUSH)
        self._commands.sndhwm = 0  # admission bounds them, and the server's thread must not wait
        self._commands.connect(launch.commands_address)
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

    def send(self, command: Command) -> None:
        self._commands.send_multipart(framing.encode(command))

    def take(self, timeout: float = 0) -> list[StepRows | Updates]:
        """The events that have come. Raises a `ServerError` once SGLang is gone."""
        events = []
        with contextlib.suppress(Empty):
            events.append(self._events.get(timeout=timeout))
            events += [self._events.get_nowait() for _ in range(self._events.qsize())]
        if not events and not self._process.is_alive():
            raise ServerError(self._refusal or "one of SGLang's processes exited")
        return events

    def close(self) -> None:
        self._process.stop()
        # The relay ends its group itself, unless it was killed first.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._closed = True
        while not self._events.empty():
            self._events.get_nowait()
        self._commands.close()
        self._context.term()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _receive(self, socket: zmq.Socket[bytes], wake: Callable[[], None]) -> None:
        with socket, contextlib.suppress(zmq.ContextTerminated):
            while not self._closed:
                event = framing.decode([frame.buffer for frame in socket.recv_multipart(copy=False)], Event)
                if isinstance(event, Refusal):
                    self._refusal = event.reason
                else:
                    self._events.put(event)
                    wake()
