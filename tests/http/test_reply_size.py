import numpy as np
import pytest

from omni import Capture
from omni.http.core.memory import least_bytes, num_bytes
from tests.gradients.support import asking

LONG = "a" * 1900


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("completions", {"prompt": LONG, "n": 1000, "capture": {"layers": "all"}}),
        ("completions", {"prompt": [LONG] * 8, "prompt_logprobs": 1000}),
        ("completions", {"prompt": "a", "n": 8, "logprobs": 1000, "max_tokens": None, "ignore_eos": True}),
        ("chat/completions", {"messages": [{"role": "user", "content": LONG}], "n": 999, "capture": {"layers": "all"}}),
    ],
)
def test_a_reply_that_must_be_too_large_is_refused_before_any_work(fake_http, fake_zmq, path, fields):
    before = fake_zmq.stats()
    assert "set stream to true" in fake_http.refusal(f"/v1/{path}", fields)
    after = fake_zmq.stats()
    assert (after.computed_tokens, after.cached_tokens) == (before.computed_tokens, before.cached_tokens)


def test_a_reply_that_only_might_be_too_large_is_served(fake_http):
    early_end = {"max_tokens": None, "ignore_eos": True, "stop": list(map(chr, range(32, 127)))}
    assert len(fake_http.post("/v1/completions", prompt="a", n=8, logprobs=1000, **early_end)["choices"]) == 8
    cut = {"truncate_prompt_tokens": 2, "max_tokens": 1}
    assert len(fake_http.post("/v1/completions", prompt=[LONG] * 8, prompt_logprobs=1000, **cut)["choices"]) == 8


@pytest.mark.parametrize(
    "options",
    [
        {"capture": Capture("all")},
        {"capture": Capture([1, 2], positions="generated", dtype="float16")},
        {"capture": Capture([1], positions=[0, -1, 500])},
        {"capture": Capture([1], pool="mean")},
        {"capture": Capture([1], project=np.ones((32, 3)))},
        {"logprobs": 0, "prompt_logprobs": 0},
    ],
)
def test_the_least_size_is_the_size_of_a_reply_that_cannot_end_early(fake_zmq, options):
    options = options | {"max_tokens": 7, "ignore_eos": True}
    assert least_bytes(fake_zmq.info(), options, 5) == num_bytes(fake_zmq.generate("Hello", **options))


def test_gradients_count_as_much_as_their_states(tiny):
    options = asking([1, 2]) | {"max_tokens": 3, "ignore_eos": True}
    assert least_bytes(tiny.info(), options, 5) == num_bytes(tiny.generate("Hello", **options)) == 2 * (2 * 7 * 64 * 4)
