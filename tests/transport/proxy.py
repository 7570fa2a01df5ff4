"""A TCP proxy on loopback that breaks its connections."""

import contextlib
import select
import socket
import threading


class CuttingProxy:
    """Cuts each connection, in mid-message as likely as not, once the server has sent `cut_after()` bytes on it."""

    def __init__(self, target, cut_after=lambda: None):
        self.num_cuts = 0
        self.refusing = False
        self.swallowing = False  # what the client sends
        self._target = ("127.0.0.1", int(target.rpartition(":")[2]))
        self._cut_after = cut_after
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.refusing = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._pump, args=[self._listener.accept()[0]], daemon=True).start()

    def _pump(self, client):
        allowance = self._cut_after()
        with contextlib.suppress(OSError), client, socket.create_connection(self._target) as server:
            while not self.refusing:
                for source in select.select([client, server], [], [], 0.02)[0]:
                    data = source.recv(1 << 16)
                    if not data:
                        return
                    if source is server and allowance is not None:
                        if len(data) >= allowance:
                            self.num_cuts += 1
                            client.sendall(data[:allowance])
                            return
                        allowance -= len(data)
                    if source is server or not self.swallowing:
                        (client if source is server else server).sendall(data)
