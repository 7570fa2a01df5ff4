"""The first rank's link to the server."""

import logging
import os
import threading
from collections.abc import Callable
from queue import Queue

import zmq

from omni.backends.sglang.relay_messages import Event
from omni.transport import framing

# If the server falls this far behind, the scheduler waits for it.
_STEPS_AHEAD = 4


class Sender:
    """Waits for the device on a thread of its own, so that the scheduler can launch the next step meanwhile."""

    def __init__(self, address: str) -> None:
        queue: Queue[Callable[[], Event]] = Queue(_STEPS_AHEAD)
        self._queue, self.send, self.flush = queue, queue.put, queue.join
        self._socket = zmq.Context().socket(zmq.PUSH)
        self._socket.sndhwm = _STEPS_AHEAD
        self._socket.connect(address)
        threading.Thread(target=self._run, name="omni-rows", daemon=True).start()

    def _run(self) -> None:
        try:
            while True:
                self._socket.send_multipart(framing.encode(self._queue.get()(), share=True), copy=False)
                self._queue.task_done()
        except Exception:
            logging.getLogger(__name__).exception("the rows can't be sent")
            os._exit(1)  # or clients would wait for them for ever
