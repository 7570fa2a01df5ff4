"""What the recorded client did, and how its frames are kept and read without the project's codec."""

import base64
import json
from pathlib import Path

import msgspec
import numpy as np
import pytest

from omni import Capture, PromptTooLongError, RequestError

DATA = Path(__file__).parent / "data"
BROKEN_STREAM = "broken"  # its second chunk is lost with the connection


def ordinary(client, settle):
    """`settle` lets the server go as far as it can."""
    options = {"max_tokens": 3, "logprobs": 2, "prompt_logprobs": 1, "metadata": {"user": "ada"}}
    list(client.stream("Hi!", request_id="rows", capture=Capture([2, "final"]), **options))
    narrow = Capture([1], "last_prompt", project=np.eye(32, 2, dtype=np.float32), dtype="float16")
    list(client.map(["one", [116, 119, 111]], max_tokens=2, capture=narrow))
    with client.watch(Capture([1], "last_prompt"), lossless=True, topic="news") as watch:
        client.generate("é", max_tokens=1, topic="news")
        watch.abort()
        list(watch)
    client.tokenize([{"role": "user", "content": "Hi"}])
    client.detokenize([72, 233])
    client.token_bytes([72, 233])
    with pytest.raises(RequestError):
        client.generate("Hi", capture=Capture([99]))
    with pytest.raises(PromptTooLongError):
        client.generate("Hi", max_tokens=1000)
    client.stats()


def interrupted(client, settle):
    """The window holds one row, so each chunk waits for an ack, and the abort and the break fall at fixed places."""
    with client.stream("a", request_id="aborted", max_tokens=20, capture=Capture([1])) as stream:
        next(stream)
        settle()
        stream.abort()
        settle()
        list(stream)
    list(client.stream("b", request_id=BROKEN_STREAM, max_tokens=3, capture=Capture([1])))
    client.stats()


# Each with the settings of its server.
CONVERSATIONS = {
    "ordinary": (ordinary, {"backend": "fake", "max_model_len": 64, "allow_watch": True}),
    "interrupted": (interrupted, {"backend": "fake", "max_model_len": 64, "stream_window_mb": 1e-6}),
}


def read_events(name):
    """Each is a message's `sender` and `frames`. One that is `lost` never arrived, and the connection then broke."""
    events = json.loads((DATA / f"{name}.frames.json").read_text())
    return [event | {"frames": list(map(base64.b64decode, event["frames"]))} for event in events]


def read_body(frames):
    """A message's map, with each array's values in place of its reference."""
    version, body = msgspec.msgpack.decode(frames[0])
    assert version == 1

    def resolved(value):
        match value:
            case ["float32" | "float16" as dtype, list(shape), int(offset)]:
                return np.frombuffer(b"".join(frames[1:]), dtype, int(np.prod(shape)), offset).reshape(shape)
            case dict():
                return {key: resolved(each) for key, each in value.items()}
            case list():
                return list(map(resolved, value))
        return value

    return resolved(body)
