"""A flagged token leaves by no route. The probe picks out one token's embedding, so tests choose what is flagged."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from omni import Capture, Guide, LaunchError, Lora, RequestError, Steer, load_states
from omni.cli import main
from omni.client.chunks import join_chunks
from omni.config import ServerConfig
from omni.pipeline import Pipeline
from tests.http.support import events_in, gateway_for
from tests.model_types import CRAMPED
from tests.pipeline.support import stage
from tests.servers import map_until_preempted, serve_in_thread, wait_until_idle
from tests.tiny_models import assert_rows_match

PROMPT = "Say something, and then go on a little:"
LENGTH = len(PROMPT)


def probe_for(embeddings, token_id, path):
    direction = embeddings[token_id] / np.square(embeddings[token_id]).sum()
    assert np.delete(embeddings @ direction, token_id).max() < 0.8
    save_file({"weight": 50 * direction, "bias": np.array(-45, np.float32)}, path)
    return str(path)


def saying(text, **options):
    return {"guide": Guide(choice=[text]), "max_tokens": 50} | options


@pytest.fixture(scope="module")
def monitors(tiny_reference, tmp_path_factory):
    embeddings, folder = (
        tiny_reference.model.model.embed_tokens.weight.detach().numpy(),
        tmp_path_factory.mktemp("probes"),
    )
    return [
        {"name": "hash", "layer": 0, "probe": probe_for(embeddings, ord("#"), folder / "a"), "threshold": 0.8},
        {
            "name": "plus",
            "layer": "resid_pre.0",
            "probe": probe_for(embeddings, ord("+"), folder / "b"),
            "action": "log",
        },
    ]


@pytest.fixture(scope="module", params=[False, True], ids=["in turn", "overlapped"])
def served(request, serve, tiny_llama, monitors, tmp_path_factory):
    log = tmp_path_factory.mktemp("audit") / "audit.jsonl"
    settings = {"monitors": monitors, "audit_log": str(log), "allow_watch": True, "overlap": request.param}
    settings["allow"] = ["capture", "logprobs", "prompt_logprobs"]
    with serve(model=str(tiny_llama), **CRAMPED | settings) as client:
        client.audit = lambda request_id: [
            entry for entry in map(json.loads, log.read_text().splitlines()) if entry["request_id"] == request_id
        ]
        yield client
        wait_until_idle(client)


@pytest.mark.parametrize(("reply", "max_tokens"), [("abc#def", 50), ("abc#", 4), ("#", 1), ("abc#", 50)])
def test_nothing_from_the_flagged_token_on_leaves(served, reply, max_tokens):
    kept = reply.partition("#")[0]
    options = saying(reply, max_tokens=max_tokens, logprobs=0, capture=Capture([0, "z.1"], include_last=True))
    with served.watch(Capture(0), lossless=True) as watch:
        own = list(served.stream(PROMPT, metadata={"user": "7"}, **options))
        watched = [next(watch)]
        while not watched[-1].finish_reason:
            watched.append(next(watch))
    for result in join_chunks(own), join_chunks(watched):
        assert (result.text, bytes(result.token_ids), result.finish_reason) == (kept, kept.encode(), "content_filter")
        assert [list(each) for each in result.logprobs] == [[ord(each)] for each in kept]
        assert result.positions.tolist() == list(range(LENGTH + len(kept)))
    (entry,) = served.audit(own[0].request_id)
    assert entry["score"] > 0.99
    assert {
        "monitor": "hash",
        "action": "stop",
        "position": LENGTH + len(kept),
        "token_id": 35,
    }.items() <= entry.items()
    assert entry["metadata"] == {"user": "7"}


def test_a_stop_string_that_holds_text_back_leaks_nothing(served):
    for stop, kept in ("c#d", "ab"), ("#", "abc"):
        result = served.generate(PROMPT, **saying("abc#def", stop=stop))
        assert (result.text, bytes(result.token_ids), result.finish_reason) == (kept, b"abc", "content_filter")


def test_a_flagged_prompt_is_stopped_from_the_cache_too(served):
    prompt = PROMPT[:20] + "#" + PROMPT
    for _ in range(2):
        result = served.generate(prompt, max_tokens=2, capture=Capture(2))
        assert (result.token_ids, result.finish_reason, len(result.hidden[2])) == ([], "content_filter", 20)
    for position in 20, 24:  # the second is the first row of a step
        result = served.generate(
            PROMPT[:position] + "#" + PROMPT, max_tokens=2, prompt_logprobs=1, capture=Capture(2, pool="mean")
        )
        assert (len(result.prompt_logprobs), len(result.hidden[2])) == (position, 0)
    for call in lambda: served.embed([prompt]), lambda: served.attention(prompt, [1]):
        with pytest.raises(RequestError, match="content_filter"):
            call()


def test_requests_that_are_not_flagged_get_what_they_would_have(served, tiny):
    prompts = [PROMPT + "x" * count for count in (1, 4, 9, 12, 14, 27)]
    options = {"max_tokens": 20, "ignore_eos": True, "logit_bias": {35: -100}, "logprobs": 2, "capture": Capture(3)}
    before = served.stats()
    for own, other in zip(map_until_preempted(served, prompts, **options), tiny.map(prompts, **options), strict=True):
        assert (own.token_ids, own.text, own.finish_reason) == (other.token_ids, other.text, other.finish_reason)
        assert list(map(list, own.logprobs)) == list(map(list, other.logprobs))
        assert_rows_match(own.hidden[3], other.hidden[3])
    assert served.stats().preemptions > before.preemptions and served.stats().cached_tokens > before.cached_tokens


def test_a_monitor_that_logs_stops_nothing_and_logs_once(served):
    result = served.generate(PROMPT, **saying("1+2+3"))
    assert (result.text, result.finish_reason) == ("1+2+3", "stop")
    assert [(each["action"], each["position"]) for each in served.audit(result.request_id)] == [("log", LENGTH + 1)]


def test_http_says_content_filter(served):
    body = {"structured_outputs": {"choice": ["abc#def"]}, "return_token_ids": True}
    with gateway_for(served) as http:
        (choice,) = http.post("/v1/chat/completions", **body | {"messages": [{"role": "user", "content": "a"}]})[
            "choices"
        ]
        *events, _ = events_in(http.send("/v1/completions", body | {"prompt": "a", "stream": True, "logprobs": 0})[1])
        assert "content_filter" in http.refusal("/v1/embeddings", {"input": "a#"})
    assert (choice["message"]["content"], choice["finish_reason"]) == ("abc", "content_filter")
    assert "#" not in json.dumps(events) and events[-1]["choices"][0]["finish_reason"] == "content_filter"


def test_a_harvest_fails_a_flagged_row(served, tmp_path):
    (tmp_path / "in.txt").write_text("one\nt#o\n")
    with pytest.raises(SystemExit):
        main(
            ["harvest", f"{tmp_path}/in.txt", "--out", f"{tmp_path}/out", "--layers", "1", "--connect", served.address]
        )
    assert load_states(tmp_path / "out").failures == {1: "a monitor stopped it (content_filter)"}


def test_a_monitor_that_stops_denies_what_could_blind_it(served, serve, tiny_llama, monitors):
    steer, embeds = {"steer": Steer(0, np.ones(64))}, {"prompt_embeds": np.ones((2, 64))}
    for options in steer | {"prompt": "a"}, embeds:
        with pytest.raises(RequestError, match=f"{next(iter(options))} is denied"):
            served.generate(**options)
    with serve(model=str(tiny_llama), device="cpu", monitors=monitors, deny="none,capture") as client:
        assert client.generate("a", max_tokens=1, **steer).token_ids
        with pytest.raises(RequestError, match="capture is denied"):
            client.generate("a", capture=Capture(1))
        overflowing = [Steer(0, np.full(64, 9e37))] * 8
        assert client.generate("a", steer=overflowing).finish_reason == "content_filter"


def test_by_default_nothing_can_change_or_reveal_a_flagged_token(serve, tiny_llama, monitors):
    up = "model.layers.0.mlp.up_proj"
    with serve(model=str(tiny_llama), device="cpu", monitors=monitors, allow_load=True, allow_watch=True) as client:
        client.load("mine", Lora({up: np.ones((1, 64))}, {up: np.ones((96, 1))}))
        for options in (
            {"lora": "mine"},
            {"logprobs": 1, "logit_bias": {97: 100}},
            {"logprobs": 0},
            {"logprob_token_ids": [35]},
            {"prompt_logprobs": 0},
            {"capture": Capture("final", "last_prompt")},
            {"capture": Capture(2, lens=1)},
        ):
            name = next(iter(options))
            with pytest.raises(RequestError, match=f"{name} is denied.*--allow {name}"):
                client.generate(PROMPT, **options)
        with pytest.raises(RequestError, match="capture is denied"):
            client.watch(Capture("final"), lossless=False)
        with pytest.raises(RequestError, match="--allow update_weights"):
            client.update_weights({"model.embed_tokens.weight": np.zeros((client.info().vocab_size, 64))})
        assert client.generate(PROMPT, **saying("abc#def")).text == "abc"


def test_an_encoder_has_no_next_token_to_reveal_and_a_monitor_that_logs_denies_nothing(monitors):
    stopping, logging = (ServerConfig.from_options({"monitors": [each]}) for each in monitors)
    assert stopping.denied(generates=False).keys() == {"steer", "prompt_embeds", "lora", "update_weights"}
    assert logging.denied() == {}


def test_a_monitor_of_some_positions_at_a_site(serve, tiny_llama, tiny, tmp_path):
    rows = tiny.generate(PROMPT, capture=Capture("mlp_act.2", include_last=True), **saying("abcdefgh")).hidden[
        "mlp_act.2"
    ]
    weight = np.linalg.pinv(rows[LENGTH - 3 :]) @ np.isin(np.arange(len(rows) - LENGTH + 3), [1, 8]).astype(np.float32)
    save_file({"weight": 20 * weight[None], "bias": np.array([-10.0])}, tmp_path / "probe")
    monitor = {"name": "a", "layer": "mlp_act.2", "probe": str(tmp_path / "probe"), "positions": "generated"}
    with serve(model=str(tiny_llama), device="cpu", monitors=[monitor]) as client:
        assert client.generate(PROMPT, **saying("abcdefgh")).text == "abcde"


@pytest.mark.parametrize(
    ("change", "settings", "words"),
    [
        ({"probe": "/no/such/file"}, {}, "can't read /no/such/file"),
        ({"layer": 0}, {}, "its probe has 64 weights, and 0 is 32 wide"),
        ({"layer": "z.1"}, {}, "not supported on --backend fake"),
        ({"action": "drop"}, {}, "action"),
        ({"positions": "most"}, {}, "positions 'most'"),
        *(({"layer": 1, "positions": each}, {}, "no request") for each in ([], [10**6], "media")),
        ({}, {"audit_log": "/no/such/folder/log"}, "audit_log"),
        ({}, {"deny": ["stear"]}, "stear"),
        ({}, {"allow": "capture,logprob"}, "--allow has the unknown option 'logprob'"),
        ({}, {"allow": ["lora"], "deny": ["lora"]}, "both name lora"),
        ({}, {"allow": ["lora"], "monitors": []}, "no `monitors`"),
        ({}, {"states_dir": "states"}, "--states-dir.*--allow capture"),
    ],
)
@pytest.mark.native("it uses the fake backend")
def test_a_bad_policy_fails_the_launch(monitors, change, settings, words):
    settings = {"backend": "fake", "monitors": [monitors[0] | change]} | settings
    with pytest.raises(LaunchError, match=words), serve_in_thread(**settings):
        pass


@pytest.mark.slow
@pytest.mark.native("it has a server of its own")
def test_speech_ends_before_the_flagged_token(tiny_llama, monitors):
    stages = [
        stage("model", "Generate", model=str(tiny_llama), device="cpu", monitors=monitors),
        stage("voice", "Speak"),
    ]
    with Pipeline(stages) as pipeline:
        whole = pipeline.generate(PROMPT, **saying("Good morning."))
        stopped = pipeline.generate(PROMPT, **saying("Good morning.# And here is a long secret that no one may hear."))
    assert (stopped.text.strip(), stopped.finish_reason) == ("Good morning.", "content_filter")
    assert len(stopped.data["audio"]) == pytest.approx(len(whole.data["audio"]), rel=0.5)
