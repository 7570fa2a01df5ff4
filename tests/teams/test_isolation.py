"""For every message and route: one key can't read, abort, resume, watch or time another's work."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import get_args

import anthropic
import numpy as np
import openai
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from omni import Capture, Clamp, Features, ForbiddenError, Guide, Lora, Program, RequestError, ServerError, Steer
from omni.guided.pool import GrammarPool
from omni.http import app
from omni.http.core.access import needs_no_key
from omni.transport import messages
from tests.servers import serve_in_thread, wait_until, wait_until_idle
from tests.teams.support import Keys, key_of, team_of
from tests.transport.test_wire import RawClient
from tests.weights.test_adapters import save_adapter

LONG = {"max_tokens": 1500, "ignore_eos": True}


def chat(text):
    return [{"role": "user", "content": text}]


def ids(text):
    return list(text.encode())


# Each route that runs a language model, and a body for a text.
RUNS = {
    "/v1/chat/completions": lambda text: {"messages": chat(text), "max_tokens": 2},
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 2},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 2},
    "/v1/embeddings": lambda text: {"input": text},
    "/v1/messages": lambda text: {"messages": chat(text), "max_tokens": 2},
    "/completion": lambda text: {"prompt": text, "n_predict": 2},
    "/inference/v1/generate": lambda text: {"token_ids": ids(text), "sampling_params": {"max_tokens": 2}},
    "/lens/stream": lambda text: {"prompt": text, "max_tokens": 1},
    "/lens/attention": lambda text: {"token_ids": ids(text), "block": 1},
    "/lens/attribution": lambda text: {"token_ids": ids(text)},
}
FOR_ADMINS = {
    "/pause": {},
    "/resume": {},
    "/reset_prefix_cache": {},
    "/reset_encoder_cache": {},
    "/v1/load_lora_adapter": {"lora_name": "mine", "lora_path": "no such folder"},
    "/v1/unload_lora_adapter": {"lora_name": "no such adapter"},
    "/update_weights_from_disk": {"model_path": "no such folder"},
}
STATELESS = (
    "/tokenize",
    "/detokenize",
    "/v1/messages/count_tokens",
    "/server_info",
    "/get_world_size",
    "/is_paused",
    "/lens/model",
    "/talk/check",
)
OPEN_PATHS = ("/", "/docs", "/health", "/lens", "/openapi.json", "/talk", "/static/{name}")
BY_TESTS_BELOW = ("/v1/responses/{response_id}", "/v1/models", "/v1/models/{name:path}", "/metrics", "/v1/realtime")
JUDGING = {
    "/classify": lambda text: {"input": text},
    **dict.fromkeys(("/score", "/v1/score"), lambda text: {"queries": text, "documents": "a"}),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), lambda text: {"query": text, "documents": ["a"]}),
}
ON_OTHER_MODELS = (  # in test_other_models.py
    *JUDGING,
    *("/v1/audio/transcriptions", "/v1/audio/translations", "/v1/audio/speech"),
    *("/v1/audio/voices", "/v1/audio/voices/{name}"),
)
ROUTES = [route for module in app._MODULES for route in module.router]
CALLS_FOR_ADMINS = {
    "load": {"name": "mine"},
    "unload": {"name": "common"},
    "getweight": {"name": "model.norm.weight"},
    "updateweights": {"update_id": "u", "index": 0},
    "pause": {"mode": "abort"},
    "resume": {},
    "resetprefixcache": {},
}


def test_every_route_and_message_has_its_test():
    paths = {*RUNS, *FOR_ADMINS, *STATELESS, *BY_TESTS_BELOW, *ON_OTHER_MODELS, *OPEN_PATHS}
    assert {route.path for route in ROUTES} == paths
    assert set(filter(needs_no_key, paths)) == set(OPEN_PATHS)
    tested = {"hello", "goodbye", "submit", "input", "abort", "ack", "watch", "listadapters", "getstats", "gettotals"}
    stateless = {"tokenize", "detokenize", "tokenbytes"}
    assert {kind.__name__.lower() for kind in get_args(messages.ClientMessage)} == {
        *tested,
        *stateless,
        *CALLS_FOR_ADMINS,
    }


@pytest.fixture(scope="module")
def adapter(tiny_llama, tmp_path_factory):
    return save_adapter(tiny_llama, tmp_path_factory.mktemp("adapter"), r=2, target_modules=["q_proj"])


@pytest.fixture(scope="module")
def shared_team(tiny_llama, adapter, tmp_path_factory):
    others = {"lawyer": {"may_use": ["legal-*"]}, "meek": {"deny": "steer,logprobs"}}
    keys = Keys(folder := tmp_path_factory.mktemp("team"), **others, tuner={"admin": True, "deny": ["update_weights"]})
    settings = {"allow_load": True, "allow_watch": True, "lora": {"common": str(adapter)}, "stream_window_mb": 0.01}
    server = serve_in_thread(model=str(tiny_llama), served_model_name="tiny", device="cpu", **keys.settings, **settings)
    with team_of(keys, server, allow_load=True, load_dir=str(folder)) as team:
        yield team


@pytest.fixture
def team(shared_team):
    yield shared_team
    shared_team.own.resume()
    wait_until_idle(shared_team.own)


@pytest.fixture
def clients(team):
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(team.client(name))


@pytest.fixture
def raw(team):
    with ExitStack() as stack:

        def connected():
            stack.callback((client := RawClient(team.own.address)).socket.close, 1000)
            stack.callback(client.send, "goodbye")
            return client

        yield connected


def cached_by(team, action):
    before = team.own.stats().cached_tokens
    action()
    return team.own.stats().cached_tokens - before


def test_every_route_but_the_pages_needs_a_key(team):
    for route in (route for route in ROUTES if route.path not in OPEN_PATHS and hasattr(route, "method")):
        assert team.http("nobody").respond(route.path_format.replace("{", "x"), method=route.method).status == 401


@pytest.mark.parametrize("path", RUNS)
def test_a_prefix_is_cached_only_for_the_key_that_sent_it(team, path):
    body = RUNS[path](secrets.token_hex(30))

    def cached_for(name):
        return cached_by(team, lambda: team.http(name).send(path, body)[0] == 200 or pytest.fail("it was refused"))

    assert [cached_for(name) > 0 for name in ("alice", "alice", "bob", "boss", "bob")] == [
        False,
        True,
        False,
        False,
        True,
    ]


def test_a_key_has_one_cache_over_zmq_and_http_which_no_salt_reaches(team, clients):
    text = secrets.token_hex(30)
    team.http("alice").post("/v1/completions", prompt=text, max_tokens=1)
    for salt in None, "alice", repr(("alice", "")), repr((None, repr(("alice", "")), None)):
        assert not cached_by(team, lambda salt=salt: clients("bob").generate(text, max_tokens=1, cache_salt=salt))
    assert cached_by(team, lambda: clients("alice").generate(text, max_tokens=1))


def test_a_guide_is_compiled_once_for_each_key(clients, monkeypatch):
    compiled, compile_guide = [], GrammarPool._compile
    monkeypatch.setattr(GrammarPool, "_compile", lambda *given: (compiled.append(1), compile_guide(*given))[1])
    for name in "alice", "bob", "alice":
        assert clients(name).generate("Hi", guide=Guide(choice=["yes"])).text == "yes"
    assert len(compiled) == 2


def test_a_key_that_names_another_caller_stays_itself(team, clients, raw):
    text, bob = secrets.token_hex(30), raw()
    clients("alice").generate(text, max_tokens=1)
    bob.hello(api_key=key_of("bob"))

    def as_alice():
        bob.send("submit", request_id="r", prompt=text, options={"max_tokens": 1}, caller={"name": "alice"})
        bob.receive("chunks")

    assert not cached_by(team, as_alice)
    for caller in {"admin": True}, {"name": "boss", "admin": True}, {"admin": True, "client": "x"}:
        bob.send("pause", request_id="p", mode="abort", caller=caller)
        assert bob.receive("reply", "failure")["code"] == "forbidden"


def test_no_key_can_abort_acknowledge_feed_end_or_resume_anothers_stream_even_with_its_session(team, raw):
    alice, bob = raw(), raw()
    alice.hello(api_key=key_of("alice"))
    alice.send("submit", request_id="r", prompt="Hi", options=LONG)
    wait_until(lambda: team.own.stats().parked)
    before, bob.session = team.own.stats().buffered_bytes, alice.session
    welcome = bob.hello(api_key=key_of("bob"), attempt=9, received={"r": 0})
    assert (welcome["resumed"], welcome["streams"]) == (False, [])
    bob.send("ack", consumed={"r": 5})
    bob.send("input", request_id="r", seq=0, chunk={})
    bob.send("abort", request_id="r")
    bob.send("goodbye")
    bob.send("getstats", request_id="s")
    bob.receive("goodbye")
    assert (team.own.stats().parked, team.own.stats().buffered_bytes) == (1, before)
    again = raw()
    again.session = alice.session
    assert again.hello(api_key=key_of("alice"), attempt=1, received={"r": 0})["streams"] == ["r"]


def test_a_watch_sees_its_own_keys_requests_and_an_admins_sees_all(team, clients):
    watches = {name: clients(name).watch(None, lossless=True) for name in ("bob", "boss")}
    team.http("alice").post("/v1/completions", prompt="a", max_tokens=1)
    clients("alice").generate("b", max_tokens=1)
    clients("boss").generate("c", max_tokens=1)
    team.http("bob").post("/v1/completions", prompt="d", max_tokens=1)
    for name, prompts in ("bob", "d"), ("boss", "abcd"):
        assert [next(watches[name]).prompt_token_ids for _ in prompts] == [ids(each) for each in prompts]


@pytest.mark.parametrize("kind", CALLS_FOR_ADMINS)
def test_only_an_admin_may_make_a_call_that_changes_the_server(raw, kind):
    (bob := raw()).hello(api_key=key_of("bob"))
    bob.send(kind, request_id="c", **CALLS_FOR_ADMINS[kind])
    assert bob.receive("reply", "failure")["code"] == "forbidden"


@pytest.mark.parametrize("path", FOR_ADMINS)
def test_only_an_admin_may_use_a_route_that_changes_the_server(team, path):
    assert "admin: true" in team.http("bob").refusal(path, FOR_ADMINS[path], 403)
    assert team.http("boss").send(path, FOR_ADMINS[path])[0] in (200, 400, 404)


def test_an_admin_may_be_left_adapters_and_denied_the_weights(clients, adapter):
    tuner = clients("tuner")
    tuner.load("tuned", Lora.from_peft(adapter))
    with pytest.raises(RequestError, match="update_weights is denied to the key 'tuner'"):
        tuner.update_weights({"model.norm.weight": np.ones(64, np.float32)})
    with pytest.raises(ForbiddenError):
        clients("bob").unload("tuned")
    tuner.unload("tuned")


def test_what_is_loaded_later_is_seen_only_by_admins_and_by_keys_that_list_it(team, clients, adapter):
    bob, lawyer, boss = map(clients, ("bob", "lawyer", "boss"))
    things = {
        "legal-adapter": (Lora.from_peft(adapter), lambda name: {"lora": name}),
        "legal-program": (Program(double), lambda name: {"program": name}),
        "legal-features": (features(), lambda name: {"capture": Capture([1], features=name, top_k=2)}),
        "legal-clamps": (features(), lambda name: {"steer": Clamp(1, name, {0: 1.0})}),
    }
    for name, (thing, options) in things.items():
        boss.load(name, thing)
        lawyer.generate("Hi", max_tokens=1, **options(name))
        with pytest.raises(RequestError) as hidden:
            bob.generate("Hi", **options(name))
        with pytest.raises(RequestError) as absent:
            bob.generate("Hi", **options("nothing"))
        assert str(hidden.value).replace(name, "nothing") == str(absent.value) and "legal" not in str(absent.value)
    with pytest.raises(RequestError, match="no features named"):
        bob.watch(Capture([1], features="legal-features"), lossless=False)
    assert "legal" not in repr((bob.info(), clients("bob").info())) and "common" not in repr(lawyer.info())
    for name, seen in ("bob", ["common"]), ("lawyer", ["legal-adapter"]), ("boss", ["common", "legal-adapter"]):
        assert clients(name).adapters() == list(clients(name).info().adapter_ids) == seen
        assert [model.id for model in team.http(name).openai.models.list()] == ["tiny", *seen]
    assert "legal" not in team.http("bob").refusal("/v1/models/nothing", None, 404)
    team.http("bob").refusal("/v1/models/legal-adapter", None, 404)
    team.http("bob").refusal("/v1/completions", {"model": "legal-adapter", "prompt": "Hi"}, 404)
    for name in things:
        boss.unload(name)


def double(sites):
    sites[1] = 2 * sites[1]


def features():
    weights = np.ones((64, 4), np.float32)
    return Features(encoder=weights, decoder=weights.T.copy())


def test_a_keys_denied_options_are_refused_to_it_alone(team, clients):
    for options in {"steer": Steer(1, np.ones(64))}, {"program": Program(double)}, {"logprobs": 0}:
        with pytest.raises(RequestError, match="denied to the key 'meek'"):
            clients("meek").generate("Hi", **options)
        clients("bob").generate("Hi", max_tokens=1, **options)
    assert "denied to the key" in team.http("meek").refusal("/v1/completions", {"prompt": "Hi", "logprobs": 1})


def test_a_stored_response_is_its_own_keys(team):
    alice = team.http("alice").openai.responses
    stored = alice.create(model="tiny", input="Hi", max_output_tokens=2)
    reference = [{"type": "item_reference", "id": stored.output[0].id}]
    for name in "bob", "boss":
        other = team.http(name).openai.responses
        for attempt in (
            lambda other=other: other.retrieve(stored.id),
            lambda other=other: other.delete(stored.id),
            lambda other=other: other.create(model="tiny", input="And?", previous_response_id=stored.id),
            lambda other=other: other.create(model="tiny", input=reference),
        ):
            with pytest.raises(openai.NotFoundError):
                attempt()
    assert alice.retrieve(stored.id).id == stored.id


def test_counts_and_metrics_tell_a_key_nothing_of_others_work(team, clients, raw):
    bob, beats = clients("bob"), raw()
    beats.hello(api_key=key_of("bob"))

    def seen():
        return bob.stats(), team.http("bob").send("/metrics"), team.http("bob").send("/is_paused")

    before = seen()
    clients("alice").generate("Hi", max_tokens=3)
    with closing(clients("alice").stream("Hi", **LONG)):
        wait_until(lambda: clients("boss").stats().parked)
        assert seen() == before
        assert not any(beats.receive("heartbeat").get("load") for _ in range(3))
    assert 'omni_key_generated_tokens_total{key="alice"}' in team.http("boss").send("/metrics")[1]


def realtime(team, name):
    url = team.url.replace("http", "ws") + "/v1/realtime"
    return connect(url, additional_headers={"Authorization": f"Bearer {key_of(name)}"})


def test_a_realtime_session_uses_its_keys_cache(team):
    item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": secrets.token_hex(30)}]}

    def converse(name):
        with realtime(team, name) as socket:
            response = {"input": [item], "max_output_tokens": 2, "output_modalities": ["text"]}
            socket.send(json.dumps({"type": "response.create", "response": response}))
            while (event := json.loads(socket.recv()))["type"] != "response.done":
                assert event["type"] != "error", event

    hits = [cached_by(team, lambda name=name: converse(name)) > 16 for name in ("alice", "alice", "bob")]
    assert hits == [False, True, False]


def test_revoking_a_key_ends_its_waiting_requests_on_every_route_and_no_one_elses(team, clients):
    team.add("doomed")
    team.own.pause("keep")
    with ThreadPoolExecutor(len(RUNS) + 1) as threads:
        replies = [threads.submit(team.http("doomed").send, path, body("Hi")) for path, body in RUNS.items()]
        spared = threads.submit(team.http("bob").send, "/v1/completions", {"prompt": "Hi", "max_tokens": 1})
        wait_until(lambda: team.own.stats().waiting == len(RUNS) + 1)
        team.revoke("doomed")
        assert all("was revoked" in reply.result()[1] for reply in replies)
        team.own.resume()
        assert spared.result()[0] == 200


def test_revoking_a_key_ends_its_streams_with_an_error(tmp_path):
    keys, endless = Keys(tmp_path), {"max_tokens": 10**6, "extra_body": {"ignore_eos": True}, "stream": True}
    server = serve_in_thread(backend="fake", max_model_len=2 * 10**6, allow_watch=True, **keys.settings)
    with team_of(keys, server) as team, team.client("bob") as bob, realtime(team, "bob") as socket:
        theirs = anthropic.Anthropic(base_url=team.url, api_key=key_of("bob"), max_retries=0)
        streams = [
            (ServerError, bob.watch(None, lossless=False, topic="none")),
            (ServerError, bob.stream("Hi", max_tokens=10**6, ignore_eos=True)),
            (openai.APIError, team.http("bob").openai.completions.create(model="any", prompt="Hi", **endless)),
            (anthropic.APIStatusError, theirs.messages.create(model="any", messages=chat("Hi"), **endless)),
            (ConnectionClosed, socket),
        ]
        team.revoke("bob")
        for kind, stream in streams:
            with pytest.raises(kind, match="was revoked"):
                list(stream)
        wait_until_idle(team.own)


def test_new_rights_reach_an_open_session_and_end_a_watch(team, clients):
    team.add("changing")
    watch = clients("changing").watch(Capture([1]), lossless=False, topic="none")
    create = {"type": "response.create", "response": {"max_output_tokens": 1, "output_modalities": ["text"]}}
    with realtime(team, "changing") as socket:
        socket.send(json.dumps({"type": "session.update", "session": {"type": "realtime", "instructions": "Hi"}}))
        team.add("changing", tokens_per_minute=1, deny=["capture"])
        with pytest.raises(RequestError, match="has changed: watch again"):
            next(watch)
        wait_until(
            lambda: team.http("changing").send("/v1/completions", {"prompt": "Hello", "max_tokens": 1})[0] == 429
        )
        socket.send(json.dumps(create))
        done = next(event for event in socket if '"response.done"' in event or '"type":"error"' in event)
        assert "tokens_per_minute" in done


def test_an_admin_that_is_demoted_loses_its_watch(team, clients):
    team.add("deputy", admin=True)
    watch = clients("deputy").watch(None, lossless=False)
    team.add("deputy")
    with pytest.raises(ServerError, match="taken off the admins"):
        next(watch)
