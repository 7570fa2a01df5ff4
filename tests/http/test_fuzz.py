"""No input gets a 5xx, or harms the next request."""

import copy
import json
import random

import pytest

from omni.http.core.guides import GuideFields
from omni.http.llama_cpp import LlamaRequest
from omni.http.openai.chat import ChatRequest
from omni.http.openai.completions import CompletionRequest
from omni.http.openai.embeddings import EmbeddingRequest
from tests.http.support import events_in, strict_json
from tests.servers import wait_until_idle

ARRAY = {"dtype": "float32", "shape": [1], "data": "AAAAAA=="}
VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 258, 2**31, 2**63, 2**64 - 1, -(2**63), 10**30, 0.5, -0.0, 1e-320, 1e308),
    *("", "a", "\0", "😀", "\ud800", "all", "final", "mean", "text", "bfloat16", "{{ 7 }}", "x" * 3000),
    *([], [[]], [0], [-1], [2**63], [""], ["a", "a"], [None], [[1], []], [[0.5] * 64], [{}], [[65, False]]),
    *({}, {"": None}, {"1": 1e308}, {"65": -1e308}, {"a": "b"}, {"messages": 1}, {"type": "text"}, ARRAY),
    ARRAY | {"shape": [0, 2**62], "data": ""},
]
SHARED = {
    "max_tokens": 2,
    "stop": ["zz"],
    "logit_bias": {"65": 1},
    "capture": {"layers": [1, "final"], "positions": [0, -1], "pool": None, "project": None, "dtype": None},
}
STEERED = {"steer": [{"layer": 1, "vector": [0.5] * 64, "scale": 1, "positions": "all", "mode": "add"}]}
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "a"}]}, {"role": "assistant", "content": "b"}]
CHATTING = ChatRequest.field_names()
ROUTES = [
    (
        "/v1/completions",
        SHARED | {"prompt": ["a", [98]], "echo": True, "logprobs": 1},
        CompletionRequest.__struct_fields__,
    ),
    (
        "/v1/completions",
        SHARED | STEERED | {"prompt_embeds": [[0.5] * 64], "stream": True},
        GuideFields.__struct_fields__,
    ),
    ("/v1/chat/completions", SHARED | {"messages": MESSAGES, "stream": True, "logprobs": True}, CHATTING),
    ("/v1/chat/completions", {"messages": MESSAGES, "max_tokens": 2}, CHATTING),
    ("/completion", SHARED | {"prompt": "a", "n_probs": 2}, LlamaRequest.__struct_fields__),
    ("/v1/embeddings", {"input": ["a", [98]]}, EmbeddingRequest.__struct_fields__),
    ("/tokenize", {"messages": MESSAGES}, ("chat_template_kwargs", "continue_final_message", "return_token_strs")),
    ("/tokenize", {"content": "a", "with_pieces": True}, ("prompt", "add_special")),
    ("/detokenize", {"tokens": [97, 240]}, ("tokens",)),
]


def bodies(count):
    """Valid requests, each with one field set or one value replaced, at any depth."""
    rng = random.Random(0)
    for _ in range(count):
        path, body, names = rng.choice(ROUTES)
        holder = body = copy.deepcopy(body)
        key = rng.choice(names if rng.random() < 0.5 else list(body))
        value = body.get(key)
        while isinstance(value, dict | list) and value and rng.random() < 0.75:
            holder, key = value, rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
            value = holder[key]
        holder[key] = rng.choice(VALUES)
        if body.get("n") == 258 or body.get("max_tokens", 0) is None or body.get("n_predict") == -1:
            continue  # valid, and slow
        yield path, body


def test_no_mutated_request_fails_the_server(tiny_http, tiny):
    statuses, faults = [], []
    for path, body in bodies(1500):
        status, text = tiny_http.send(path, body)
        statuses.append(status)
        replies = events_in(text) if text.startswith("data: ") else [strict_json(text)]
        if status != 400 and (status != 200 or any("error" in reply for reply in replies)):
            faults.append(f"{path} {json.dumps(body)[:600]} -> {status} {text[-200:]}")
    assert not faults, "\n".join(faults)
    assert min(statuses.count(200), statuses.count(400)) > len(statuses) / 10
    wait_until_idle(tiny)


@pytest.mark.parametrize("path", sorted({path for path, *_ in ROUTES}))
def test_bodies_that_are_no_json_object_are_refused(fake_http, path):
    deep = b"[" * 900 + b"]" * 900
    nested = b'{"messages": [{"role": "user", "content": "a", "name": %b}], "prompt": %b}' % (deep, deep)
    for body in (b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', b'{"a":' + b"[" * 100_000, b'{"n": 1e999}', nested):
        assert fake_http.refusal(path, body)
