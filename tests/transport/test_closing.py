import queue
import threading

import zmq

from omni.config import PRIVATE, ServerConfig
from omni.transport import framing
from omni.transport.listener import Listener
from omni.transport.messages import Hello


def test_a_server_stops_though_its_clients_hang_up_at_that_moment(monkeypatch):
    monkeypatch.setattr("omni.transport.listener._LINGER_MS", 10)  # which a close waits out if they meet
    with zmq.Context() as context:
        for _ in range(300):  # the two must meet within microseconds
            greeted = queue.SimpleQueue()
            listener = Listener(
                ServerConfig(zmq=PRIVATE), lambda session, _, greeted=greeted: greeted.put(session), print
            )
            clients = [context.socket(zmq.DEALER) for _ in range(16)]
            for index, client in enumerate(clients):
                client.connect(listener.local_address)
                client.send_multipart(framing.encode(Hello(bytes([index]) * 16)))
            for _ in clients:
                greeted.get(timeout=30)
            closing = threading.Thread(target=listener.close, daemon=True)
            closing.start()
            for client in clients:
                client.close(linger=0)
            closing.join(30)
            assert not closing.is_alive()
