"""Keys, limits, disconnects and metrics."""

import json
import os
import signal

import openai
import pytest

from omni import Capture, Engine
from omni.testing import FakeServer
from tests.http.support import CHAT, Http, events_in, gateway_for
from tests.servers import ROOT, wait_until, wait_until_idle

COMPLETIONS = "/v1/completions"
# Far more bytes than the sockets between the server and the reader hold.
HEAVY = {"prompt": ["x" * 1990] * 16, "max_tokens": 10, "capture": {"layers": "all"}, "stream": True}


def test_only_health_and_the_lens_page_need_no_key(fake_zmq, fake_server, monkeypatch):
    monkeypatch.setenv("OMNI_API_KEY", "secret")
    fake_zmq.address = fake_server.address
    with gateway_for(fake_zmq) as stranger:
        with pytest.raises(openai.AuthenticationError):
            stranger.openai.models.list()
        for path, body in [("/metrics", None), ("/tokenize", {}), ("/lens/stream", {}), ("/nothing", None)]:
            assert "API key" in stranger.refusal(path, body, 401)
        assert [stranger.send(path)[0] for path in ("/health", "/lens")] == [200, 200]
        assert Http(stranger.url, "secre").send("/metrics")[0] == 401
        assert Http(stranger.url, "secret").post("/tokenize", prompt="a")["tokens"] == [97]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_is_refused(fake_http, chunked):
    body = json.dumps({"prompt": "x" * 2**20}).encode()
    assert "1 MB (--max-body-mb)" in fake_http.refusal("/tokenize", iter([body]) if chunked else body, 413)


def test_unknown_routes_and_methods_get_openai_errors(fake_http):
    assert "/v1/nothing" in fake_http.refusal("/v1/nothing", None, 404)
    assert "GET /v1/completions" in fake_http.refusal(COMPLETIONS, None, 405)


@pytest.mark.parametrize(
    ("path", "body", "count"),
    [
        (COMPLETIONS, {"prompt": ["x" * 1000] * 2, "n": 2}, 4),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "x" * 1000}], "stream": True}, 1),
        ("/completion", {"prompt": "x" * 1000}, 1),
        ("/v1/embeddings", {"input": [f"{number:1000}" for number in range(100)]}, 100),
    ],
)
def test_a_client_that_leaves_aborts_all_its_requests(fake_http, fake_zmq, path, body, count):
    def num_live():
        stats = fake_zmq.stats()
        return stats.running + stats.waiting

    # An unread watch holds every request back, so none can end by finishing.
    with fake_zmq.watch(Capture("all"), lossless=True):
        with fake_http.begin(path, body):
            wait_until(lambda: num_live() == count, 5)
        wait_until(lambda: num_live() == 0, 3)
    wait_until_idle(fake_zmq)


def test_a_refused_prompt_does_not_wait_for_the_others(fake_http, fake_zmq):
    with fake_zmq.watch(Capture("all"), lossless=True):  # unread, so it holds the valid prompts back
        assert "token id -1" in fake_http.refusal(COMPLETIONS, {"prompt": ["x" * 1000] * 4 + [[-1]]})
        wait_until(lambda: fake_zmq.stats().parked == 0, 3)
        assert fake_zmq.stats().watchers == 1  # it was not dropped for stalling
    wait_until_idle(fake_zmq)


def test_a_slow_reader_is_parked_and_loses_nothing(fake_http, fake_zmq):
    def all_are_parked():  # the choice that computes the shared prompt may have ended before the others began
        metrics = fake_http.metrics()
        return (
            0 < metrics["omni_requests_parked"] == metrics["omni_requests_running"] + metrics["omni_requests_waiting"]
        )

    with fake_http.begin(COMPLETIONS, HEAVY) as connection:
        response = connection.getresponse()
        wait_until(all_are_parked)
        assert fake_http.post(COMPLETIONS, prompt="a")["usage"]["completion_tokens"] == 16
        choices = [event["choices"][0] for event in events_in(response.read().decode())[:-1]]
    for index in range(16):
        parts = [choice["hidden_states"] for choice in choices if choice["index"] == index]
        assert [position for part in parts for position in part["positions"]] == list(range(1999))
    wait_until_idle(fake_zmq)


def test_metrics_count_what_was_served(fake_http):
    before = fake_http.metrics()
    fake_http.post(COMPLETIONS, prompt="abc", max_tokens=5, n=2)
    gained = {name: value - before[name] for name, value in fake_http.metrics().items()}
    assert gained["omni_generated_tokens_total"] == 10
    assert (gained["omni_time_to_first_token_seconds_count"], gained["omni_request_duration_seconds_count"]) == (2, 2)
    assert gained["omni_streamed_bytes_total"] > 0 < gained["omni_http_sent_bytes_total"]


def test_a_full_queue_is_a_429_and_a_lost_server_ends_streams_with_an_error():
    options = {
        "backend": "fake",
        "stream_window_mb": 0.05,
        "max_waiting_requests": 40,
        "max_num_seqs": 16,
        "drain_s": 0,
    }
    with Engine(**options) as engine, gateway_for(engine) as http:
        with pytest.raises(openai.RateLimitError, match="max-waiting-requests"):
            http.openai.completions.create(model="fake", prompt="a", n=100, max_tokens=1000)
        wait_until_idle(engine)
        with http.begin(COMPLETIONS, HEAVY) as connection:
            response = connection.getresponse()
            os.kill(engine.pid, signal.SIGTERM)
            wait_until(lambda: http.send("/health")[0] == 503)
            *_, failure, done = events_in(response.read().decode())
    assert (failure["error"]["type"], done) == ("server_error", "[DONE]")
    assert "shut down" in failure["error"]["message"]


def test_the_fake_server_counts_calls_and_keeps_the_counts():
    with FakeServer(max_model_len=64, api_key="secret") as server:
        http = Http(server.url, "secret")
        http.post("/v1/chat/completions", messages=CHAT)
        http.post(COMPLETIONS, prompt="a", stream=True)
        assert "maximum context length is 64" in http.refusal(COMPLETIONS, {"prompt": "x" * 64})
        assert server.calls[COMPLETIONS] == 2
    assert server.calls == {COMPLETIONS: 2, "/v1/chat/completions": 1}
    with pytest.raises(ConnectionRefusedError):
        http.send("/health")


def test_the_docs_fake_server_example_runs():
    exec((ROOT / "docs/http.md").read_text().split("```python\n")[-1].split("```")[0], {})
