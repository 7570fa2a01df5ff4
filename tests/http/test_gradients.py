"""Gradients beside the states, on every route that takes `capture`."""

import json

import ml_dtypes
import msgspec
import numpy as np
import pytest

from tests.gradients.support import asking, expected_for
from tests.hooked_sites import is_like_autograd
from tests.http.support import CHAT, arrays_in
from tests.realtime.support import talk_to
from tests.servers import wait_until
from tests.tiny_models import assert_rows_match

TOKEN_IDS = list(range(40, 50))
ROUTES = {
    "/v1/completions": (TOKEN_IDS, {"prompt": TOKEN_IDS, "max_tokens": 3}),
    "/inference/v1/generate": (TOKEN_IDS, {"token_ids": TOKEN_IDS, "max_tokens": 3}),
    "/completion": (TOKEN_IDS, {"prompt": TOKEN_IDS, "n_predict": 3}),
    "/v1/chat/completions": (CHAT, {"messages": CHAT, "max_tokens": 3}),
    "/v1/responses": (CHAT, {"input": CHAT, "max_output_tokens": 3}),
    "/v1/messages": (CHAT, {"messages": CHAT, "max_tokens": 3}),
}


def fields_of(asked):
    return {"program": asked["program"].to_json(), "capture": msgspec.to_builtins(asked["capture"])}


FIELDS = fields_of(asking([1, "mlp_out.2"])) | {"temperature": 0}


@pytest.fixture
def check(tiny, tiny_reference):
    def check(content, prompt):
        result = tiny.generate(prompt, max_tokens=3, **asking([1]))
        expected, gradients = expected_for(tiny_reference.model, result), arrays_in(content, "gradients")
        assert list(gradients) == ["1", "mlp_out.2"]
        assert is_like_autograd(gradients["1"], expected[1])
        assert is_like_autograd(gradients["mlp_out.2"], expected["mlp_out.2"])
        assert_rows_match(arrays_in(content, "layers")["1"], result.hidden[1])

    return check


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_a_route_gives_autograds_gradients(tiny_http, check, path, stream):
    prompt, body = ROUTES[path]
    status, text = tiny_http.send(path, body | FIELDS | {"stream": stream})
    assert status == 200, text
    events = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: {")]
    check(list(map(json.loads, events or [text])), prompt)


def test_a_realtime_response_gives_autograds_gradients(tiny_http, check):
    with talk_to(tiny_http.url, max_output_tokens=3, **FIELDS) as talk:
        talk.write(CHAT[0]["content"])
        talk.respond()
    check(talk.of("response.done"), CHAT)


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_has_its_own_gradients_in_the_captures_dtype(tiny, tiny_http, stream):
    asked, sampling = asking([1], dtype="bfloat16"), {"max_tokens": 12, "temperature": 1, "ignore_eos": True}
    reply = tiny_http.post("/v1/completions", prompt="Hi", n=2, seed=4, stream=stream, **sampling, **fields_of(asked))
    choices = [choice for each in (reply[:-1] if stream else [reply]) for choice in each["choices"]]
    for index in 0, 1:
        gradients = arrays_in([choice for choice in choices if choice["index"] == index], "gradients")
        expected = tiny.generate("Hi", seed=4 + index, **sampling, **asked).gradients[1]
        assert gradients["1"].dtype == ml_dtypes.bfloat16 and gradients["1"].tobytes() == expected.tobytes()


def test_a_plain_capture_has_no_such_field(tiny_http):
    reply = tiny_http.post("/v1/completions", prompt="Hi", max_tokens=1, capture={"layers": [1]})
    assert list(reply["choices"][0]["hidden_states"]) == ["positions", "layers"]


def test_routed_experts_refuse_gradients_by_name(tiny_http):
    body = {"prompt": "Hi", "return_routed_experts": True} | FIELDS
    assert "gradient_of doesn't go with return_routed_experts" in tiny_http.refusal("/v1/completions", body)


def test_the_memory_of_unread_gradients_is_a_metric(tiny, tiny_http):
    prompt = np.resize(TOKEN_IDS, 400).tolist()
    with tiny.stream(prompt, max_tokens=0, **asking(["logits", *tiny.info().sites])):
        wait_until(lambda: tiny_http.metrics()["omni_gradient_bytes"] > 0)
    wait_until(lambda: tiny_http.metrics()["omni_gradient_bytes"] == 0)
