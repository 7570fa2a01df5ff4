"""`max_running`, `tokens_per_minute`, and what a key's requests add to the metrics and the access log."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import InvalidStatus

from omni import RequestError
from omni.http.core.errors import HttpError
from omni.http.core.store import ResponseStore
from omni.runtime.scopes import setting
from omni.transport.caller import Caller, current_caller
from omni.transport.messages import Options, Submit
from omni.transport.quotas import Quotas
from omni.transport.usage import Usage
from tests.http.support import gateway_for
from tests.servers import serve_in_thread, wait_until, wait_until_idle
from tests.teams.support import Keys, Team, team_of
from tests.teams.test_isolation import realtime

ENDLESS = {"max_tokens": 4000, "ignore_eos": True}
COMPLETIONS = "/v1/completions"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "access.jsonl"


@pytest.fixture(scope="module")
def team(tmp_path_factory, log):
    others = {"pair": {"max_running": 2}, "thrifty": {"tokens_per_minute": 60}, "counted": {}, "logged": {}}
    keys = Keys(tmp_path_factory.mktemp("team"), **others)
    settings = {"max_model_len": 4096, "stream_window_mb": 0.001, "max_num_seqs": 4, "access_log": str(log)}
    with team_of(keys, serve_in_thread(backend="fake", **keys.settings, **settings), access_log=str(log)) as team:
        yield team


def test_max_running_counts_a_keys_requests_over_zmq_and_http_together(team):
    with team.client("pair") as one, team.client("pair") as two:
        streams = [client.stream("Hi", **ENDLESS) for client in (one, two)]
        wait_until(lambda: one.stats().running == 2)
        with pytest.raises(RequestError, match="max_running") as refusal:
            one.generate("Hi")
        assert refusal.value.retryable
        for path, body in (COMPLETIONS, {"prompt": "Hi"}), ("/v1/embeddings", {"input": ["a", "b"]}):
            reply = team.http("pair").respond(path, body)
            assert (reply.status, reply.headers["retry-after"]) == (429, "1")
        team.http("bob").post(COMPLETIONS, prompt="Hi", max_tokens=1)
        streams.pop().close()
        wait_until(lambda: one.stats().running == 1)
        team.http("pair").post(COMPLETIONS, prompt="Hi", max_tokens=1)


def test_a_batch_larger_than_max_running_is_served_a_few_at_a_time(team):
    wait_until_idle(team.own)
    with team.client("pair") as client:
        assert len(list(client.map(["Hi"] * 40, max_tokens=2))) == 40
    assert len(team.http("pair").post(COMPLETIONS, prompt="Hi", n=9, max_tokens=2)["choices"]) == 9
    assert len(team.http("pair").post("/v1/embeddings", input=["Hi"] * 40)["data"]) == 40


def test_a_key_past_its_tokens_is_told_how_long_to_wait(team):
    team.http("thrifty").post(COMPLETIONS, prompt="x" * 100, max_tokens=80, ignore_eos=True)
    with pytest.raises(openai.RateLimitError, match="tokens_per_minute") as refusal:
        team.http("thrifty").openai.completions.create(model="fake", prompt="Hi")
    assert 60 < int(refusal.value.response.headers["retry-after"]) <= 120
    with team.client("thrifty") as client, pytest.raises(RequestError) as refusal:
        client.generate("Hi")
    assert 60 < refusal.value.retry_after_s <= 120


def test_the_allowance_refills_as_told_and_a_burst_does_not_get_past_it():
    now, caller = [0.0], Caller(name="a", tokens_per_minute=600)
    quotas = Quotas(lambda: now[0])

    def admitted():
        quotas.admit(Submit("r", [1] * 60, Options(max_tokens=40), caller=caller), usage := Usage(caller))
        return usage

    running = [admitted() for _ in range(6)]
    with pytest.raises(RequestError):
        admitted()
    for usage in running:
        usage.prompt_tokens, usage.generated_tokens = 60, 90
        quotas.settle(usage)
    with pytest.raises(RequestError) as refusal:
        admitted()
    assert refusal.value.retry_after_s == 30
    now[0] = 29.9
    with pytest.raises(RequestError):
        admitted()
    now[0] = 30.1
    admitted()


def test_one_keys_full_queue_does_not_shut_another_out(tiny_llama, tmp_path):
    keys = Keys(tmp_path)
    settings = {"model": str(tiny_llama), "device": "cpu", "allow_load": True, "max_waiting_requests": 4}
    with team_of(keys, serve_in_thread(**keys.settings, **settings)) as team, team.client("alice") as alice:
        team.own.pause("keep")
        streams = [alice.stream("Hi") for _ in range(5)]
        with pytest.raises(RequestError, match="max-waiting-requests"):
            next(streams[-1])
        with ThreadPoolExecutor() as threads:
            reply = threads.submit(team.http("bob").send, COMPLETIONS, {"prompt": "Hi", "max_tokens": 1})
            wait_until(lambda: team.own.stats().waiting == 5)
            team.own.resume()
            assert reply.result()[0] == 200


def test_one_keys_sessions_do_not_shut_another_out(team):
    with gateway_for(team.own, **team.keys.settings, max_sessions=2) as http:
        team = Team(team.keys, team.own, http.url)
        with realtime(team, "alice"), realtime(team, "alice"), realtime(team, "bob"):
            for name in "alice", "bob":
                with pytest.raises(InvalidStatus, match="429"):
                    realtime(team, name)


def test_one_keys_responses_do_not_push_anothers_out():
    store = ResponseStore(0.01)

    def put(name, response_id):
        with setting(current_caller, Caller(name=name)):
            assert store.put({"id": response_id}, [{"content": "x" * 500}])

    put("bob", "kept")
    for index in range(50):
        put("alice", str(index))
    with setting(current_caller, Caller(name="bob")):
        assert b"kept" in store.get("kept").response
    with setting(current_caller, Caller(name="alice")), pytest.raises(HttpError):
        store.get("30")


def test_metrics_count_a_keys_tokens_and_time_its_zmq_requests_too(team):
    with team.client("counted") as client:
        client.generate("Hello", max_tokens=7, ignore_eos=True)
        with pytest.raises(RequestError):
            client.generate("Hello", temperature=-1)
    team.http("counted").post(COMPLETIONS, prompt="Hi", max_tokens=3, n=2, ignore_eos=True)
    families = text_string_to_metric_families(team.http("counted").send("/metrics")[1])
    samples = {(each.name, each.labels.get("key")): each.value for family in families for each in family.samples}
    counts = {"requests": 4, "failed_requests": 1, "prompt_tokens": 9, "generated_tokens": 13}
    assert {name: samples[f"omni_key_{name}_total", "counted"] for name in counts} == counts
    for name in "queue_time", "time_to_first_token", "request_duration":
        assert samples[f"omni_{name}_seconds_count", None] == 3 and samples[f"omni_{name}_seconds_sum", None] > 0


def test_the_access_log_has_one_line_a_request_and_no_prompt(team, log):
    http, given = team.http("logged"), {"X-Request-Id": 'mine "1"'}
    body = {"prompt": "private", "max_tokens": 3, "n": 2, "ignore_eos": True}
    assert [http.respond(COMPLETIONS, body, given).headers["x-request-id"] for _ in range(2)] == ['mine "1"'] * 2
    assert http.respond("/v1/responses/private?private").status == 404
    assert http.respond(COMPLETIONS, body, {"X-Request-Id": "x" * 300}).status == 400
    with team.client("logged") as client:
        client.generate("private", max_tokens=4, ignore_eos=True, request_id="zmq-1", metadata={"a": "private"})
        with pytest.raises(RequestError):
            client.generate("private", lora="private", request_id="zmq-2")
        with closing(client.stream("private", request_id="zmq-3", **ENDLESS)) as stream:
            next(stream)

    def lines():
        return [line for line in map(json.loads, log.read_text().splitlines()) if line["key"] == "logged"]

    wait_until(lambda: len(lines()) >= 6)
    fields = "protocol", "request_id", "route", "status", "outcome", "prompt_tokens", "generated_tokens"
    found = sorted(lines(), key=lambda line: line["time"])
    assert [tuple(map(line.get, fields)) for line in found] == [
        *[("http", 'mine "1"', COMPLETIONS, 200, "ok", 14, 6)] * 2,
        ("http", found[2]["reply_id"], "/v1/responses/{response_id}", 404, "error", 0, 0),
        ("zmq", "zmq-1", None, None, "length", 7, 4),
        ("zmq", "zmq-2", None, None, "invalid", 0, 0),
        ("zmq", "zmq-3", None, None, "abort", 7, found[5]["generated_tokens"]),
    ]
    assert 0 < found[0]["first_token_s"] < found[0]["duration_s"] and "private" not in log.read_text()
