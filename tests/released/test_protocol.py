"""Sends the released client's recorded messages, and compares the answers with the released server's."""

from collections import defaultdict, deque

import numpy as np
import pytest
import zmq

from omni import Engine
from tests.released.conversations import CONVERSATIONS, read_body, read_events

# The wording of a refusal may improve, and these counts follow the server's own bookkeeping.
FREE_TO_DIFFER = {"message", "streamed_bytes", "buffered_bytes", "state_cache_bytes"}


def open_socket(context):
    socket = context.socket(zmq.DEALER)
    socket.linger, socket.rcvtimeo = 1000, 30_000
    return socket


def assert_alike(actual, recorded, where):
    """A map may have new names in it, and may leave out a field that is at its default."""
    if isinstance(recorded, np.ndarray):
        np.testing.assert_allclose(actual, recorded, atol=1e-6, err_msg=where, strict=True)
    elif isinstance(recorded, dict):
        assert [key for key in actual if key not in recorded and not isinstance(key, str)] == [], where
        for key, value in recorded.items():
            if key in FREE_TO_DIFFER:
                assert type(actual[key]) is type(value), f"{where}.{key}"
            elif key in actual or value not in ("", []):
                assert_alike(actual[key], value, f"{where}.{key}")
    elif isinstance(recorded, list):
        assert len(actual) == len(recorded), f"{where}: {actual}"
        for index, pair in enumerate(zip(actual, recorded, strict=True)):
            assert_alike(*pair, f"{where}[{index}]")
    else:
        assert actual == (pytest.approx(recorded) if isinstance(recorded, float) else recorded), where


def answers_in(frames):
    """Pairs of a request id and an answer: which chunks share a message is a matter of timing."""
    body = read_body(frames)
    answers = [] if body["type"] == "heartbeat" else body.get("chunks", [body])
    return [(answer.get("request_id"), answer) for answer in answers]


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_the_server_answers_the_released_client_alike(name):
    unread = defaultdict(deque)
    with Engine("fake", **CONVERSATIONS[name][1]) as engine, zmq.Context() as context:
        socket = open_socket(context)
        socket.connect(engine.address)
        try:
            for number, event in enumerate(read_events(name)):
                if event["sender"] == "client":
                    socket.send_multipart(event["frames"])
                    continue
                for request_id, recorded in answers_in(event["frames"]):
                    heartbeats = 0
                    while not unread[request_id]:
                        answers = answers_in(socket.recv_multipart())
                        heartbeats += not answers
                        assert heartbeats < 60, f"message {number} never came: {recorded}"
                        for key, answer in answers:
                            unread[key].append(answer)
                    assert_alike(unread[request_id].popleft(), recorded, f"message {number}")
                if event["lost"]:
                    socket.close()
                    socket = open_socket(context)
                    socket.connect(engine.address)
        finally:
            socket.close()
    assert not any(unread.values())
