"""Keys, weights and limits hold through a pipeline's stages."""

import asyncio
import json
import secrets
from collections import Counter
from contextlib import ExitStack

import pytest

from omni import Capture, Client, ForbiddenError, Program, RequestError, ServerError
from omni.pipeline import Batcher, Pipeline
from omni.runtime.scopes import setting
from omni.transport.caller import Caller, current_caller
from tests.http.support import Http, gateway_for
from tests.pipeline.support import stage
from tests.servers import serve_in_thread, wait_until, wait_until_idle
from tests.teams.support import OWN_KEY, Keys, key_of, team_of
from tests.teams.test_isolation import double, realtime
from tests.teams.test_shares import flood


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("team")


@pytest.fixture(scope="module")
def team(tiny_llama, folder):
    keys = Keys(folder, heavy={"weight": 3}, meek={"deny": ["capture"], "max_running": 1})
    own = {"zmq": f"ipc://{folder}/model", "allow_watch": True, "allow_load": True, "capture": {"layers": [2]}}
    stages = [stage("model", "Generate", model=str(tiny_llama), device="cpu", max_num_seqs=4, **own)]
    with team_of(keys, Pipeline([*stages, stage("norms", "Norms")], **keys.settings)) as team:
        yield team


@pytest.fixture(scope="module")
def model(team, folder):
    """The stage's own server."""
    with Client(f"ipc://{folder}/model", api_key=OWN_KEY) as client:
        yield client


@pytest.fixture
def clients(team, model):
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(team.client(name))
    model.resume()
    wait_until_idle(team.own)


def test_the_model_inside_shares_by_weight_and_orders_by_priority(team, model, clients):
    with model.watch(None, lossless=True) as watch:
        model.pause("keep")
        alice, heavy = clients("alice"), clients("heavy")
        streams = flood(alice, "a", 100, 8, metadata={"of": "alice"}) + flood(
            heavy, "h", 200, 8, metadata={"of": "heavy"}
        )
        streams += flood(alice, "u", 1, 8, priority=-1, metadata={"of": "urgent"})
        wait_until(lambda: model.stats().waiting == len(streams))
        model.resume()
        order = (chunk.metadata["of"] for chunk in watch if chunk.prompt_token_ids)
        started = [next(order) for _ in range(200)]
    assert "urgent" in started[:4] and Counter(started)["heavy"] == pytest.approx(150, abs=4)


def test_the_model_inside_keeps_keys_apart(team, model, clients, folder):
    text, hits = secrets.token_hex(30), []
    with Client(f"ipc://{folder}/model", api_key=key_of("bob")) as bob, bob.watch(None, lossless=True) as watch:
        for name in "alice", "alice", "bob":
            before = model.stats().cached_tokens
            team.http(name).post("/v1/completions", prompt=text, max_tokens=1, metadata={"of": name})
            hits.append(model.stats().cached_tokens > before)
        assert hits == [False, True, False] and next(watch).metadata == {"of": "bob"}
    with pytest.raises(ForbiddenError):
        clients("bob").unload("anything")
    assert clients("bob").stats().computed_tokens == 0 < clients("boss").stats().computed_tokens


def test_denials_and_limits_are_the_callers_and_not_the_stages(team, model, clients):
    meek = clients("meek")
    assert len(meek.generate("Hi", max_tokens=2, ignore_eos=True).data["norm"]) == 3
    for options in {"capture": Capture([1])}, {"stage_options": {"model": {"capture": {"layers": [1]}}}}:
        with pytest.raises(RequestError, match="capture is denied to the key"):
            meek.generate("Hi", **options)
    model.pause("keep")
    with meek.stream("Hi"):
        wait_until(lambda: model.stats().waiting)
        assert "max_running" in team.http("meek").refusal("/v1/completions", {"prompt": "Hi"}, 429)


def test_revoking_a_key_ends_its_requests_in_every_stage(team, model, clients):
    team.add("doomed")
    model.pause("keep")
    stream = clients("doomed").stream("Hi")
    wait_until(lambda: model.stats().waiting)
    team.revoke("doomed")
    with pytest.raises(ServerError, match="was revoked"):
        next(stream)
    wait_until(lambda: not model.stats().waiting)


def test_may_use_holds_through_another_servers_key_and_spares_the_stages_own_defaults(tiny_llama, tmp_path):
    for name in "own", "hidden":
        Program(double).save(tmp_path / f"{name}.safetensors")
    programs = {name: str(tmp_path / f"{name}.safetensors") for name in ("own", "hidden")}
    keys = Keys(tmp_path, narrow={"may_use": ["probe-*"]})
    with serve_in_thread(model=str(tiny_llama), device="cpu", programs=programs, **keys.settings) as model:
        stages = [stage("model", "Generate", address=model.address, api_key=key_of("bob"), program="own")]
        with team_of(keys, Pipeline(stages, **keys.settings)) as team, team.client("narrow") as narrow:
            narrow.generate("Hi", max_tokens=1)
            with pytest.raises(RequestError, match=r"no program named 'hidden' is loaded: this server has \['own'\]"):
                narrow.generate("Hi", program="hidden")
            with realtime(team, "narrow") as socket:
                session = {"type": "realtime", "program": "x", "capture": {"layers": [1]}}
                socket.send(json.dumps({"type": "session.update", "session": session}))
                assert "hidden" not in next(event for event in socket if "no program named" in event)


def test_a_batcher_takes_turns_by_weight():
    batches = []

    async def run():
        batcher, waiting = Batcher(lambda items: batches.append(items) or items, 4), []
        for caller in Caller(name="light"), Caller(name="heavy", weight=3):
            with setting(current_caller, caller):
                waiting += [asyncio.create_task(batcher.submit(caller.name)) for _ in range(40)]
        await asyncio.gather(*waiting)

    asyncio.run(run())
    assert Counter(name for batch in batches[:10] for name in batch) == {"light": 10, "heavy": 30}


def test_without_named_keys_http_clients_are_told_apart_by_the_keys_that_they_send(tiny_llama):
    server = serve_in_thread(model=str(tiny_llama), device="cpu", max_num_seqs=2)
    body = {"prompt": "Hi", "n": 199, "max_tokens": 500, "ignore_eos": True}
    with server as own, gateway_for(own) as http, http.begin("/v1/completions", body):
        wait_until(lambda: own.stats().waiting > 190)
        Http(http.url, "another").post("/v1/completions", prompt="Hi", max_tokens=1)
        assert own.stats().waiting > 180
