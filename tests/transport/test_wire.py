"""Speaks the protocol from docs/protocol.md alone, with none of the client's code."""

import random
import secrets
import threading

import msgspec
import numpy as np
import pytest
import zmq

from omni import Client, ServerError
from tests.servers import ANY_PORT, wait_until, wait_until_idle
from tests.transport.results import ALL, assert_same


class RawClient:
    def __init__(self, address):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.linger, self.socket.rcvtimeo = 0, 20_000
        self.socket.connect(address)
        self.session = secrets.token_bytes(16)

    def send(self, kind, version=1, **fields):
        self.socket.send(msgspec.msgpack.encode([version, {"type": kind, **fields}]))

    def receive(self, *kinds):
        while True:
            header, *data = self.socket.recv_multipart()
            version, body = msgspec.msgpack.decode(header)
            assert version == 1
            if body["type"] in kinds:
                return body | {"data": b"".join(data)}

    def hello(self, **fields):
        self.send("hello", session=self.session, **fields)
        return self.receive("welcome")


@pytest.fixture
def raw(server):
    client = RawClient(server.address)
    yield client
    client.send("goodbye")
    client.socket.close(linger=1000)
    wait_until_idle(server)


def test_a_client_written_from_the_docs_streams_rows_and_submitting_twice_is_harmless(server, raw):
    assert raw.hello()["info"]["hidden_size"] == 32
    for _ in range(2):
        raw.send("submit", request_id="r", prompt="hi", options={"max_tokens": 50, "capture": {"layers": [3, 1]}})
    rows, text, count, finished = [], "", 0, False
    while not finished:
        message = raw.receive("chunks")
        for chunk in message["chunks"]:
            assert (chunk["request_id"], chunk["seq"]) == ("r", count)
            dtype, shape, offset = chunk["hidden"]
            rows.append(np.frombuffer(message["data"], dtype, np.prod(shape), offset).reshape(shape))
            text, count, finished = text + chunk["text"], count + 1, "finish_reason" in chunk
        raw.send("ack", consumed={"r": count})
    expected = server.generate("hi", max_tokens=50, capture=ALL)
    assert text == expected.text
    assert np.array_equal(np.concatenate(rows, axis=1), [expected.hidden[3], expected.hidden[1]])


def test_no_client_can_abort_acknowledge_or_resume_anothers_request(server, raw):
    expected = server.generate("mine", max_tokens=200, capture=ALL)
    stream = server.stream("mine", max_tokens=200, capture=ALL, request_id="mine")
    wait_until(lambda: server.stats().parked == 1)
    before = server.stats()
    assert raw.hello(received={"mine": 0})["streams"] == []
    raw.send("ack", consumed={"mine": 999})
    raw.send("abort", request_id="mine")
    raw.send("getstats", request_id="stats")
    stats = raw.receive("reply", "chunks")["value"]
    assert (stats["parked"], stats["buffered_bytes"]) == (1, before.buffered_bytes)
    assert_same(stream, expected)


def test_a_client_of_another_version_is_told_so(raw):
    raw.send("hello", version=2, session=raw.session)
    assert "version 2 is not spoken here: this end speaks version 1" in raw.receive("failure")["message"]


def test_a_server_of_another_version_is_named():
    with zmq.Context.instance().socket(zmq.ROUTER) as newer:
        newer.bind(ANY_PORT)
        answer = msgspec.msgpack.encode([2, {"type": "failure"}])
        thread = threading.Thread(target=lambda: newer.send_multipart([newer.recv_multipart()[0], answer]))
        address = newer.last_endpoint.decode()
        thread.start()
        with pytest.raises(ServerError, match="speaks protocol version 2, and this client speaks 1"):
            Client(address)
        thread.join()


ODD_VALUES = [
    *(None, True, -1, 0, 2**63, 2**64 - 1, -(2**63), 1.5, float("nan"), float("inf"), "", "x" * 300, b"\xff", [], {}),
    *([[]], [None], [-1], [2**63], {"a": {}}, {5: 1e30}, ["float32", [32, 1], 0], ["float32", [2**40, 2**40], 0]),
    *(["float32", [-1], 0], ["object", [1], 0], ["float32", [32], -4], ["float32", "ab", 0], ["bool", [32, 2], 0]),
]
VALID = [
    {
        "type": "submit",
        "prompt": [1, 2, 3],
        "options": {
            **{"max_tokens": 2, "temperature": 1, "top_k": 5, "seed": 1, "logit_bias": {40: 1}, "stop": ["x"]},
            **{"logprobs": 1, "truncate_prompt_tokens": 2, "metadata": {}, "prompt_embeds": None, "steer": None},
            "capture": {"layers": [1], "positions": [0], "project": ["float32", [32, 2], 0], "lens": None},
        },
    },
    {"type": "submit", "prompt": [{"role": "user", "content": "hi"}], "options": {"max_tokens": 1}},
    {"type": "watch", "capture": {"layers": "all", "pool": "mean"}, "lossless": False, "topic": "none"},
    {"type": "ack", "consumed": {"1": 1}},
    {"type": "abort"},
    {"type": "detokenize", "token_ids": [1]},
    {"type": "tokenize", "prompt": "hi"},
]


def mistyped(rng, value):
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        copy = value.copy()
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy[key] = mistyped(rng, value[key])
        return copy
    return rng.choice(ODD_VALUES)


@pytest.mark.parametrize("seed", range(3))
def test_truncated_mistyped_and_oversized_frames_are_answered_or_dropped(server, raw, seed):
    rng = random.Random(seed)
    expected = server.generate("bystander", max_tokens=200, capture=ALL)
    bystander = server.stream("bystander", max_tokens=200, capture=ALL)
    raw.hello()
    for index in range(1500):
        message = [1, rng.choice(VALID) | {"request_id": str(index)}]
        damage = rng.choice(["type", "type", "type", "cut", "byte", "frames", "nest"])
        frames = [msgspec.msgpack.encode(mistyped(rng, message) if damage == "type" else message), bytes(256)]
        at = rng.randrange(len(frames[0]))
        if damage == "cut":
            frames = rng.choice([[frames[0][:at], frames[1]], [frames[0], frames[1][: at % 256]]])
        elif damage == "byte":
            frames[0] = frames[0][:at] + rng.randbytes(1) + frames[0][at + 1 :]
        elif damage == "frames":
            frames = rng.choices([*frames, b""], k=rng.randint(1, 4))
        elif damage == "nest":
            frames = [b"\x92\x01" + b"\x91" * rng.choice([10, 5000]) + b"\x00"]
        raw.socket.send_multipart(frames)
    raw.send("tokenize", request_id="last", prompt="a")
    while (answer := raw.receive("reply", "failure")).get("request_id") != "last":
        assert answer.get("kind") != "failed", answer  # an internal fault, where a refusal was due

    oversized = RawClient(server.address)
    with oversized.socket, oversized.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        oversized.socket.send(bytes(2**20 + rng.randrange(2000, 2**20)))
        assert monitor.poll(20_000)
        oversized.socket.disable_monitor()
    assert_same(bystander, expected)
